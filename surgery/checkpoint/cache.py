"""Converts a source once, into the user's cache, so that it can be loaded as it is."""

import os
import shutil
import warnings
from pathlib import Path

from surgery import resources
from surgery.checkpoint.convert import prepare
from surgery.checkpoint.descriptors import FORMAT_VERSION
from surgery.checkpoint.files import hashing
from surgery.checkpoint.files.folders import open_checkpoint
from surgery.checkpoint.files.hub import Resolved
from surgery.checkpoint.files.manifest import read_manifest
from surgery.checkpoint.files.staging import DestinationError, locked
from surgery.checkpoint.files.write import SHARD_BYTES
from surgery.checkpoint.findings import Findings, describe, printable
from surgery.checkpoint.source.reading import Overrides


def ensure_converted(
    local_path: str | os.PathLike[str],
    *,
    recipe: str | Path | None = None,
    config: str | Path | None = None,
    nibbles: str | None = None,
    scales: str | None = None,
    repair: bool = False,
    repo_id: str | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> Path:
    """The re-packed form of `local_path`: that folder itself, or a conversion of it in the cache.

    A changed source is converted again and replaces its older conversion. Processes that ask at
    the same time wait for one conversion. The source's warnings are issued on every call.
    """
    path, findings = Path(local_path), Findings()
    config = None if config is None else Path(config)
    checkpoint = open_checkpoint(path, config, findings)
    findings.raise_faults()
    if checkpoint.repacked:
        return path if path.is_dir() else path.parent
    overrides = Overrides.parse(recipe, nibbles, scales, repair)
    job = prepare(Resolved(path, path, repo_id, revision), config, overrides)
    request = [os.path.realpath(path), config and os.path.realpath(config), repr(overrides)]
    stats = [(os.path.realpath(file), file.stat()) for file in job.inputs()]
    state = [
        FORMAT_VERSION,
        [source.model.family for source in job.sources.values()],  # a class may have gained a recipe
        [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats],
    ]
    home = resources.cache_folder("converted") / hashing.of_json(request)
    out = home / hashing.of_json(state)
    try:
        if not _is_whole(out):
            home.mkdir(parents=True, exist_ok=True)
            with locked(home.with_suffix(".lock"), wait=True):
                if not _is_whole(out):
                    shutil.rmtree(home)
                    job.write(out, force=False, shard_bytes=SHARD_BYTES, progress=progress, link=True)
    except OSError as error:
        message = f"Cannot write the cache {home}: {error.strerror}. Set SURGERY_CACHE to another folder."
        raise DestinationError(message) from error
    if lines := describe(finding for finding in job.findings if finding.severity == "warning"):
        warnings.warn("\n".join([f"{printable(path)} runs, but:", *lines]), stacklevel=2)
    return out


def _is_whole(out: Path) -> bool:
    manifest = read_manifest(out)
    return manifest is not None and all((out / name).exists() for name in manifest.files)
