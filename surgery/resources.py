"""Finds the kernel sources, the recipes, the caches and the paths that a user names."""

import os
from pathlib import Path


def folder(name: str) -> Path:
    """`kernels` or `recipes`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name


def user_path(path: str | os.PathLike[str]) -> Path:
    """`path` with a leading `~` expanded, as a shell would have done."""
    return Path(os.path.expanduser(path))


def cache_folder(name: str) -> Path:
    """The per-user cache for `name`. The caller creates it."""
    if root := os.environ.get("SURGERY_CACHE"):
        return user_path(root) / name
    return user_path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dit-surgery" / name
