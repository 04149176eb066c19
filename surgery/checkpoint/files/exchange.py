"""Swaps two folders in one step, which Python's own library cannot do."""

import ctypes
import errno
import os
import sys
from pathlib import Path

AT_FDCWD = -100
SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def exchange(first: Path, second: Path) -> bool:
    """Returns False, with nothing changed, on a system or file system that has no such step."""
    if sys.platform == "win32":
        return False
    library, one, other = ctypes.CDLL(None, use_errno=True), os.fsencode(first), os.fsencode(second)
    if hasattr(library, "renameat2"):
        failed = library.renameat2(AT_FDCWD, one, AT_FDCWD, other, SWAP)
    elif hasattr(library, "renamex_np"):
        failed = library.renamex_np(one, other, SWAP)
    else:
        return False
    if failed and (number := ctypes.get_errno()) not in UNSUPPORTED:
        raise OSError(number, os.strerror(number), str(second))
    return not failed
