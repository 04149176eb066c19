"""Shrinks the user's caches. Whatever is removed is made again when it is next needed."""

import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from surgery import resources
from surgery.checkpoint.files.staging import locked, remove

SECTIONS = ("converted", "verified", "kernels", "gemm")


@dataclass
class Pruned:
    removed_bytes: int = 0
    kept_bytes: int = 0
    busy: list[str] = field(default_factory=list)  # conversions that are being written


def prune(keep_bytes: float = 0) -> Pruned:
    """Keeps the most recent entries that fit into `keep_bytes` together, and removes the others."""
    entries = []
    for section in SECTIONS:
        # Entries are named by a checksum. Anything else in these folders is not ours to remove.
        for path in resources.cache_folder(section).glob("[0-9a-f]" * 16 + "*"):
            with suppress(FileNotFoundError):
                if path.name.isalnum():
                    entries.append((path.lstat().st_mtime_ns, _size(path), path))
    result = Pruned()
    for _, size, path in sorted(entries, reverse=True):
        if keep_bytes and result.kept_bytes + size <= keep_bytes:
            result.kept_bytes += size
            continue
        try:
            with locked(path.with_suffix(".lock"), wait=False) if path.is_dir() else nullcontext():
                remove(path)
            result.removed_bytes += size
        except BlockingIOError:
            result.kept_bytes += size
            result.busy.append(str(path))
    return result


def _size(path: Path) -> int:
    """Links, which point to a source's other components, count as themselves."""
    if path.is_symlink() or not path.is_dir():
        return path.lstat().st_size
    return sum(Path(folder, name).lstat().st_size for folder, _, names in os.walk(path) for name in names)
