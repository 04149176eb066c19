"""Makes an output folder appear whole or not at all.

Work happens in a hidden folder beside the output, under a lock that the system drops when its
holder dies, and ends in one rename or exchange. Whoever next holds the lock clears what a killed run left.
"""

import errno
import os
import shutil
import sys
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import filelock

from surgery.checkpoint.files import hashing
from surgery.checkpoint.files.exchange import exchange
from surgery.checkpoint.files.manifest import list_files, read_manifest
from surgery.checkpoint.findings import printable
from surgery.errors import SurgeryError

SPARE_BYTES = 16 << 20  # for headers, configs and the model card
# Called just before an output takes its place. From then on, the command line lets no signal stop the run.
before_commit: ContextVar[Callable[[], None]] = ContextVar("before_commit", default=lambda: None)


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
    # Each run has its own folder, so that one which cannot be removed is in nobody's way.
    suffixes = ("lock", f"{uuid.uuid4().hex[:8]}.partial", "old")
    lock, work, old = (target.parent / f"{stem}.{suffix}" for suffix in suffixes)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked(lock, wait=False):
            try:
                _clean(target, old)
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
                before_commit.get()()
                if not target.exists():
                    work.rename(target)
                elif not exchange(work, target):
                    target.rename(old)
                    work.rename(target)
                with _only_warning(f"{out} is written, but may not be on the disk yet"):
                    _sync(target.parent)
            finally:
                _clean(target, old)
    except BlockingIOError:
        raise DestinationError(
            f"Another conversion is writing {out}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the path"
        raise DestinationError(
            f"Cannot write {out}: {error.strerror or error}. {remedy} and try again."
        ) from error


def _clean(target: Path, old: Path) -> None:
    if old.exists() and not target.exists():
        old.rename(target)  # a run stopped between its two renames
    if old.exists():
        with _only_warning(f"{old} is left over, and can be deleted"):
            # So that a half-deleted folder is never put back.
            old.rename(old.with_suffix(f".{uuid.uuid4().hex[:8]}.partial"))
    for path in target.parent.glob(f"{old.stem}.*partial"):
        with _only_warning(f"{path} is left over, and can be deleted"):
            remove(path)


def remove(path: Path) -> None:
    """Deletes a file, a link or a folder, even a folder that was made read-only."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for folder, _, _ in os.walk(path):
        with suppress(OSError):
            os.chmod(folder, 0o700)
    shutil.rmtree(path)


@contextmanager
def _only_warning(consequence: str) -> Iterator[None]:
    """For a step whose failure leaves the output as it should be."""
    try:
        yield
    except OSError as error:
        warnings.warn(printable(f"{consequence}: {error.strerror or error}.", 2000), stacklevel=1)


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
