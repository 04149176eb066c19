"""Turns what the user named into a local path, with the Hub client loaded only if it is needed."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from surgery.errors import OptionError

HUB_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


class Location(NamedTuple):
    path: Path
    repo_id: str | None = None
    revision: str | None = None


def locate(src: str | os.PathLike[str], hub: dict[str, Any], transformers_only: bool = False) -> Location:
    if unknown := sorted(set(hub) - set(HUB_OPTIONS)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    if not os.fspath(src):
        raise OptionError("The source is empty. Name a folder, a file or a Hub id.")
    if os.path.exists(src) and not hub.get("subfolder") and not hub.get("revision"):
        return Location(Path(src))
    from surgery.checkpoint.hub import resolve

    found = resolve(src, transformers_only=transformers_only, **hub)
    return Location(found.path, found.repo_id, found.revision)
