"""Finds the kernel sources, the recipes and the caches."""

import os
from pathlib import Path


def folder(name: str) -> Path:
    """`kernels` or `recipes`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder(name: str) -> Path:
    """The per-user cache for `name`. The caller creates it."""
    if root := os.environ.get("SURGERY_CACHE"):
        return Path(root).expanduser() / name
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dit-surgery" / name
