"""Converts a source once, into the user's cache, so that it can be loaded as it is."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from surgery import resources
from surgery.checkpoint.base import Base
from surgery.checkpoint.choice import Patterns
from surgery.checkpoint.convert import prepare
from surgery.checkpoint.descriptors import FORMAT_VERSION
from surgery.checkpoint.files import hashing
from surgery.checkpoint.files.folders import open_checkpoint
from surgery.checkpoint.files.hub import SNAPSHOT, Resolved
from surgery.checkpoint.files.manifest import list_files
from surgery.checkpoint.files.staging import DestinationError, locked, remove
from surgery.checkpoint.files.write import SHARD_BYTES
from surgery.checkpoint.findings import Finding, Findings, describe, printable
from surgery.checkpoint.source.reading import Overrides
from surgery.checkpoint.source.unquantized import compare_repacked, judge_request

LATE_WARNINGS = "warnings.txt"  # what only reading all the data showed, which later loads skip


def ensure_converted(
    local_path: str | os.PathLike[str],
    *,
    base: Base | None = None,
    without: Sequence[str] = (),
    format: str | None = None,
    ignore: Patterns = None,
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

    A changed source, or one whose conversion was changed, is converted again. Processes that ask at
    the same time wait for one conversion, which replaces that of an earlier Hub commit.
    The source's warnings are issued on every call. With `base`, the result is a pipeline.
    `without` names transformers of a pipeline that are left out.
    """
    path, findings = resources.user_path(local_path), Findings()
    config = None if config is None else resources.user_path(config)
    overrides = Overrides.parse(recipe, nibbles, scales, repair, format, ignore)
    checkpoint = open_checkpoint(path, config, findings, given=dict.fromkeys(without))
    findings.raise_faults()
    if checkpoint.repacked and base is None:
        for transformer in checkpoint.transformers:
            compare_repacked(transformer, overrides.request, findings)
        judge_request(overrides.request, [], path, findings)
        findings.raise_faults()
        return path if path.is_dir() else path.parent
    job = prepare(Resolved(path, path, repo_id, revision), config, overrides, base, without)
    request = [_place(path), config and _place(config), repr(overrides), *without]
    if base:
        request += [_place(base.pipeline.path), _place(base.second.path) if base.second else None]
    stats = [((_place(file), os.path.realpath(file)), file.stat()) for file in job.inputs()]
    state = [
        FORMAT_VERSION,
        [source.model.family for source in job.sources.values()],  # a class may have gained a recipe
        [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats],
    ]
    home = resources.cache_folder("converted") / hashing.of_json(request)
    out, early = home / hashing.of_json(state), _warnings(job.findings)
    try:
        if not _is_whole(out):
            home.parent.mkdir(parents=True, exist_ok=True)
            with locked(home.with_suffix(".lock"), wait=True):
                if not _is_whole(out):
                    remove(home)
                    job.write(out, force=False, shard_bytes=SHARD_BYTES, progress=progress, link=True)
                    if late := describe(f for f in _warnings(job.findings) if f not in early):
                        (out / LATE_WARNINGS).write_text("\n".join(late), encoding="utf-8")
                    _receipt(out).touch()
    except OSError as error:
        message = f"Cannot write the cache {home}: {error.strerror}. Set SURGERY_CACHE to another folder."
        raise DestinationError(message) from error
    with suppress(OSError):  # a read-only cache serves too
        os.utime(home)  # `prune` keeps what was used last
    lines = describe(early)
    with suppress(FileNotFoundError):
        lines += (out / LATE_WARNINGS).read_text(encoding="utf-8").splitlines()
    if lines:
        warnings.warn("\n".join([f"{printable(path)} runs, but:", *lines]), stacklevel=2)
    return out


def _warnings(findings: Findings) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "warning"]


def _place(path: Path) -> str:
    """Names a file or folder, and gives one in the Hub's cache the same name in every commit."""
    if found := SNAPSHOT.fullmatch(full := Path(os.path.abspath(path)).as_posix()):
        return os.path.realpath(Path(found["root"]).parent) + full.removeprefix(found["root"])
    return os.path.realpath(path)


def discard(folder: Path) -> bool:
    """If `folder` is a conversion in the cache, has it made again on the next request, and says so."""
    if folder.parent.parent != resources.cache_folder("converted"):
        return False
    for receipt in folder.parent.glob("*.whole"):
        receipt.unlink(missing_ok=True)
    return True


def _receipt(out: Path) -> Path:
    """An empty file beside a conversion, named after the sizes and times that its files have now."""
    stats = [(name, (out / name).stat()) for name in list_files(out)]
    state = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    return out.with_name(f"{hashing.of_json([out.name, state])}.whole")


def _is_whole(out: Path) -> bool:
    with suppress(OSError):
        return _receipt(out).exists()
    return False
