"""Compiles each kernel once: on the thread that needs it, unless the cache or another thread has it."""

import threading
from collections.abc import Callable
from pathlib import Path

from surgery import progress
from surgery.cuda import background, disk_cache


class Build:
    """`key` holds all that decides what `compile` returns."""

    def __init__(self, name: str, key: object, compile: Callable[[], bytes]) -> None:
        self._label, self._key, self._compile = f"Compiling {name}", key, compile
        self._content: bytes | None = None
        self._lock = threading.Lock()

    def result(self) -> bytes:
        """No failure is kept. So one in the background happens again here, where it can be raised."""
        with progress.task("Preparing kernels"):
            return self._make()

    def start(self, spare: bool) -> None:
        if self._content is None:
            background.submit(self._make, spare)

    def _make(self) -> bytes:
        with self._lock:
            if self._content is None:
                self._content = disk_cache.read("kernels", self._key)
            if self._content is None:
                with progress.logged(self._label):
                    content = self._compile()
                disk_cache.write("kernels", self._key, content)
                self._content = content
            return self._content


_builds: dict[Path, Build] = {}


def build(name: str, key: object, compile: Callable[[], bytes]) -> Build:
    """All who ask for one key get the same object."""
    return _builds.setdefault(disk_cache.path("kernels", key), Build(name, key, compile))
