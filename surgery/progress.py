"""Says what a wait is for: in the log named `surgery`, and after a second on standard error too."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE = 1.0  # seconds
_TICK = 0.25

log = logging.getLogger("surgery")
_running: dict[object, str] = {}
_display = threading.Lock()  # held by the thread that shows the line


@contextmanager
def logged(label: str) -> Iterator[None]:
    """For work that shows its own progress, or that nobody waits for."""
    start = time.monotonic()
    yield
    seconds = time.monotonic() - start
    log.log(logging.INFO if seconds >= PATIENCE else logging.DEBUG, "%s took %.2f s", label, seconds)


@contextmanager
def task(label: str) -> Iterator[None]:
    """Tasks that follow each other closely share one line, so many short waits show as one long one."""
    token = object()
    try:
        _running[token] = label
        if not _display.locked() and threading.main_thread().is_alive():
            threading.Thread(target=_show, name="surgery-progress", daemon=False).start()
        with logged(label):
            yield
    finally:
        _running.pop(token, None)


def _show() -> None:
    from tqdm import tqdm

    if not _display.acquire(blocking=False):
        return
    interval = _TICK if sys.stderr and sys.stderr.isatty() else 5  # a log needs few lines
    main, line, start = threading.main_thread(), None, time.monotonic()
    busy_at = shown_at = start
    try:
        while main.is_alive() and time.monotonic() - busy_at < 2 * _TICK:
            main.join(_TICK / 5)
            if labels := list(_running.values()):
                busy_at = time.monotonic()
                if busy_at - start >= PATIENCE and (line is None or busy_at - shown_at >= interval):
                    text, shown_at = f"{labels[-1]} [{busy_at - start:.0f} s]", busy_at
                    if line is None:
                        line = tqdm(desc=text, bar_format="{desc}", leave=False)
                    else:
                        line.set_description_str(text)
    finally:
        _display.release()
        if line is not None:
            line.close()
