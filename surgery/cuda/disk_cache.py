"""Keeps compiled kernels and tuning results between processes."""

import hashlib
import os
import tempfile
import warnings
from pathlib import Path

from surgery import resources
from surgery.progress import log


def path(section: str, key: object) -> Path:
    return resources.cache_folder(section) / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _checksum(file: Path, content: bytes) -> bytes:
    """It covers the name too, so an entry that was copied over another counts as damaged."""
    return hashlib.sha256(file.name.encode() + content).digest()


def read(section: str, key: object) -> bytes | None:
    """None unless the entry is there and whole."""
    file = path(section, key)
    try:
        stored = file.read_bytes()
    except OSError:
        return None
    if stored[:32] == _checksum(file, stored[32:]):
        return stored[32:]
    log.warning("The cache entry %s is damaged, and is made again", file)
    return None


def write(section: str, key: object, content: bytes) -> None:
    """The entry is renamed into place, so processes can share one cache."""
    file = path(section, key)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder, file.name)
            draft.write_bytes(_checksum(file, content) + content)
            os.replace(draft, file)
    except OSError as error:
        warnings.warn(f"Cannot cache in {file.parent} ({error.strerror}); set SURGERY_CACHE", stacklevel=1)
