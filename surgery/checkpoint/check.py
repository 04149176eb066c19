"""Checks a source or a re-packed checkpoint, and reports every finding in one run."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from surgery.checkpoint.base import Location, locate, open_with_base
from surgery.checkpoint.choice import Patterns
from surgery.checkpoint.files import hashing
from surgery.checkpoint.files.documents import check_json, require_plain_utf8
from surgery.checkpoint.files.folders import CONFIG, Checkpoint, Transformer, carried_files
from surgery.checkpoint.files.index import index_file
from surgery.checkpoint.files.manifest import MANIFEST, read_manifest
from surgery.checkpoint.files.progress import progress_bar
from surgery.checkpoint.files.tensors import Weights
from surgery.checkpoint.files.write import as_bytes
from surgery.checkpoint.findings import CONVERT_AGAIN, Finding, Findings, UnsoundCheckpoint, fault
from surgery.checkpoint.format import validate
from surgery.checkpoint.format.config import read_config
from surgery.checkpoint.model.config_values import check_bookkeeping
from surgery.checkpoint.model.recipe import recipe_for_class
from surgery.checkpoint.model.settings import read_settings
from surgery.checkpoint.pack import pack
from surgery.checkpoint.plan import make_plan
from surgery.checkpoint.report import Report, Summary, measure
from surgery.checkpoint.source.layout import Layout
from surgery.checkpoint.source.reading import Overrides, read_source
from surgery.checkpoint.source.transformer import Source
from surgery.checkpoint.source.unquantized import compare_repacked, judge_request
from surgery.errors import CheckpointError
from surgery.options import HUB_OPTIONS, also_takes


@also_takes(*HUB_OPTIONS)
def check(
    src: str | os.PathLike[str],
    *,
    base: Location | None = None,
    transformer_2: Location | None = None,
    format: str | None = None,
    ignore: Patterns = None,
    recipe: str | Path | None = None,
    config: str | Path | None = None,
    nibbles: str | None = None,
    scales: str | None = None,
    repair: bool = False,
    quick: bool = False,
    progress: bool = False,
    **hub: Any,
) -> Report:
    """Reports on `src`; a fault is a finding, not an exception. The options are those of `convert`.

    `quick` reads headers and scales but not the bulk of the data, which is enough for the plan.
    """
    findings, summaries = Findings(), []
    try:
        location, rest = locate(src, base, transformer_2, transformers_only=True, **hub)
    except UnsoundCheckpoint as error:
        return Report(Path(src), error.findings, ())
    except CheckpointError as error:
        return Report(
            Path(src), (Finding("fault", os.fspath(src), None, str(error), "Nothing was checked."),), ()
        )
    with findings.collect():
        overrides = Overrides.parse(recipe, nibbles, scales, repair, format, ignore)
        request, config = overrides.request, None if config is None else Path(config)
        checkpoint = open_with_base(
            location.path, rest, config, overrides.recipe, findings, request is not None
        )
        sources: list[Source] = []
        for transformer in checkpoint.transformers:
            with findings.collect():
                if transformer.repacked:
                    summaries.append(_check_repacked(transformer, findings, quick, progress))
                    compare_repacked(transformer, request, findings)
                else:
                    before = findings.fault_count
                    sources.append(source := read_source(transformer, overrides, findings))
                    if not quick:
                        _scan(transformer.name, source, findings, progress)
                    summaries.append(_summarize(transformer.name, source, findings.fault_count == before))
        judge_request(request, sources, location.path, findings)
        if os.path.exists(
            os.path.expanduser(base or src)
        ):  # from the Hub, only the transformers were fetched
            carried = carried_files(checkpoint, findings)
            if not quick:
                _check_each_json(check_json, carried, findings)
            if checkpoint.repacked and checkpoint.index and not base:
                # A source's JSON files are recoded by its conversion, but these are loaded as they are.
                _check_each_json(require_plain_utf8, [index_file(checkpoint.path), *carried], findings)
                if not quick:
                    _check_carried(checkpoint, findings, progress)
    return Report(location.path, tuple(findings), tuple(summaries))


def _size(weights: Weights) -> int:
    return sum(tensor.nbytes for tensor in weights.tensors.values())


def _scan(name: str, source: Source, findings: Findings, progress: bool) -> None:
    with progress_bar(f"Checking {name}".strip(), _size(source.weights), progress) as advance:
        source.scan(findings, advance)


def _summarize(name: str, source: Source, sound: bool) -> Summary:
    summary = Summary(name, source.model.model_class, source.model.family, source.layout)
    if not sound:
        return summary
    plan = make_plan(source)
    return replace(summary, plan=plan, sizes=measure(pack(source, plan)))


def _check_repacked(transformer: Transformer, findings: Findings, quick: bool, progress: bool) -> Summary:
    assert transformer.config is not None and transformer.config_file is not None
    file = transformer.config_file
    config = read_config(transformer.config["quantization_config"], file)
    weights, plan = transformer.read_weights(), None
    with findings.collect():
        validate.validate(config, weights, transformer.config, file)
        check_bookkeeping(transformer.config, file, findings)
        if config.family and (recipe := recipe_for_class(config.model_class)):
            read_settings(recipe, transformer.config, file)  # for the values that shape no tensor
        plan = config.plan()
    if not quick:
        with progress_bar(f"Checking {transformer.name}".strip(), _size(weights), progress) as advance:
            validate.scan(config, weights, file, findings, advance)
    evidence = f"{CONFIG} says format version {config.format_version}"
    layout = Layout("re-packed", "low", "swizzled", (evidence,))
    sizes = measure(weights.tensors.values())
    return Summary(transformer.name, config.model_class, config.family, layout, plan, sizes, config.source)


def _check_each_json(test: Callable[[Path], None], files: list[Path], findings: Findings) -> None:
    for path in files:
        if path.suffix == ".json":
            with findings.collect():
                test(path)


def _check_carried(checkpoint: Checkpoint, findings: Findings, progress: bool) -> None:
    manifest = read_manifest(checkpoint.path)
    for name, expected in manifest.checksums.items() if manifest else ():
        path = checkpoint.path / name
        if not (checkpoint.path / name.partition("/")[0]).is_dir():
            continue  # a component that is left out has its own warning
        with findings.collect():
            remedy = f"{CONVERT_AGAIN} If you replaced it on purpose, remove its checksum from {MANIFEST}."
            if not path.is_file():
                raise fault(path, None, "The file is missing.", remedy)
            content, checksum = as_bytes(path), hashing.new()
            with progress_bar(f"Checking {path.parent.name}", content.nbytes, progress) as advance:
                for _, data in content.chunks():
                    checksum.update(data.data)
                    advance(data.size)
            if checksum.hexdigest() != expected:
                raise fault(path, None, "The file does not match its checksum.", remedy)
