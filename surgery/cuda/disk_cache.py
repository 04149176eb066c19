"""Keeps compiled kernels and tuning results between processes."""

import hashlib
import os
import tempfile
import warnings
from pathlib import Path

from surgery import resources


def _path(section: str, key: object) -> Path:
    return resources.cache_folder(section) / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def read(section: str, key: object) -> bytes | None:
    """None unless the entry is there and whole."""
    try:
        stored = _path(section, key).read_bytes()
    except OSError:
        return None
    return stored[32:] if stored[:32] == hashlib.sha256(stored[32:]).digest() else None


def write(section: str, key: object, content: bytes) -> None:
    """The entry is renamed into place, so processes can share one cache."""
    path = _path(section, key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            os.replace(draft, path)
    except OSError as error:
        warnings.warn(f"Cannot cache in {path.parent} ({error.strerror}); set SURGERY_CACHE", stacklevel=1)
