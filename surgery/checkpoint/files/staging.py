"""Makes an output folder appear whole or not at all.

Work happens in a hidden folder beside the output, under a lock that the system drops when its
holder dies, and ends in a rename. Whoever next holds the lock clears what a killed run left.
"""

import errno
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from surgery.checkpoint.files import hashing
from surgery.checkpoint.files.manifest import list_files, read_manifest
from surgery.checkpoint.findings import printable
from surgery.errors import SurgeryError

SPARE_BYTES = 16 << 20  # for headers, configs and the model card


class DestinationError(SurgeryError):
    """The output cannot be written where it was asked for."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message, 2000))


def check_destination(out: str | Path, sources: Iterable[str | Path] = (), force: bool = False) -> None:
    """Raises unless writing `out` would harm neither `sources` nor anything that the user keeps there."""
    target = Path(os.path.realpath(out))
    for source in (Path(os.path.realpath(path)) for path in sources):
        if target.is_relative_to(source) or source.is_relative_to(target):
            raise DestinationError(
                f"{out} overlaps the source {source}, which is never changed. Choose another folder."
            )
    if not os.path.lexists(target):
        return
    if not target.is_dir():
        raise DestinationError(f"{out} is a file. Name a new folder for the output.")
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise DestinationError(
            f"{out} is a mount point or holds the current folder. Name a new folder inside it."
        )
    if not any(target.iterdir()):
        return
    if (manifest := read_manifest(target)) is None:
        raise DestinationError(
            f"{out} exists and is not an earlier output, so it is kept. Choose another folder."
        )
    if not force:
        raise DestinationError(f"{out} holds an earlier output. Pass --force to replace it.")
    if added := sorted(set(list_files(target)) - set(manifest.files)):
        raise DestinationError(f"{out} holds {added[0]}, which convert did not write. Move it away first.")


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Holds the lock file `path`, and removes it afterwards. Raises `BlockingIOError` if it is taken."""
    try:
        held = filelock.FileLock(path).acquire(blocking=wait)
    except filelock.Timeout:
        raise BlockingIOError(errno.EAGAIN, "The lock is taken", str(path)) from None
    with held:
        try:
            yield
        finally:
            # A waiter notices that its file is gone, and makes another. On Windows, filelock removes it.
            with suppress(OSError):
                path.unlink()


@contextmanager
def staged(out: Path, sources: list[Path], force: bool, size: int) -> Iterator[Path]:
    """Yields an empty folder for `size` bytes, which becomes `out` if the block succeeds."""
    check_destination(out, sources, force)
    target = Path(os.path.realpath(out))
    stem = f".surgery-{hashing.of_json(target.name)}"
    lock, work, old = (target.parent / f"{stem}.{suffix}" for suffix in ("lock", "partial", "old"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked(lock, wait=False):
            try:
                _clean(target, work, old)
                check_destination(out, sources, force)
                if (free := shutil.disk_usage(target.parent).free) < size + SPARE_BYTES:
                    need = f"needs {(size + SPARE_BYTES) / 1e9:.2f} GB, and {free / 1e9:.2f} GB are free"
                    raise DestinationError(f"{out} {need}. Free some space or choose another disk.")
                work.mkdir()
                yield work
                for path in (*work.rglob("*"), work):
                    if not path.is_symlink():
                        _sync(path)
                check_destination(out, sources, force)
                if target.exists():
                    target.rename(old)
                work.rename(target)
                _sync(target.parent)
            finally:
                _clean(target, work, old)
    except BlockingIOError:
        raise DestinationError(
            f"Another conversion is writing {out}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the path"
        raise DestinationError(
            f"Cannot write {out}: {error.strerror or error}. {remedy} and try again."
        ) from error


def _clean(target: Path, work: Path, old: Path) -> None:
    if old.exists() and not target.exists():
        old.rename(target)  # a run stopped between its two renames
    if work.exists():
        shutil.rmtree(work)
    if old.exists():
        old.rename(work)  # so that a half-deleted folder is never put back
        shutil.rmtree(work)


def _sync(path: Path) -> None:
    windows = sys.platform == "win32"  # it cannot open a folder, and syncs only what is open for writing
    if windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
