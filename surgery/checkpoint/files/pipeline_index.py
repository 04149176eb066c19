"""Compares a model_index.json with the pipeline class that it names and with the folders beside it."""

import difflib
from pathlib import Path
from typing import Any

from surgery.checkpoint.files import signatures
from surgery.checkpoint.files.components import TRANSFORMERS, convertible_components, listed_components
from surgery.checkpoint.files.documents import brief, read_json
from surgery.checkpoint.findings import Findings, UnsoundCheckpoint, fault

CORRECT = "Correct the entry, or restore the file that came with the pipeline."
_PLAIN_TYPES = ("None", "Any", "List", "Tuple", "Sequence")
_RENAMED = "Transformer2DModel"  # diffusers builds another class in its place


def check_classes(index: dict[str, Any], file: Path, findings: Findings) -> None:
    """For an index whose components are known to be plain folders and `[library, class]` pairs."""
    known, pipeline = signatures.exported_names(), index["_class_name"]
    if known and (pipeline not in known or "Pipeline" not in pipeline or pipeline == "DiffusionPipeline"):
        cause = f"{pipeline} is not one of diffusers' pipelines."
        raise fault(file, None, cause, _nearest(pipeline, known))
    takes = signatures.constructor(pipeline)
    convertible = convertible_components(index)
    for name, (library, kind) in listed_components(index).items():
        saved = _saved_class(file.parent / name)
        wanted = takes[name].types if takes and name in convertible and name in takes else frozenset()
        if not isinstance(kind, str) or (library == "diffusers" and known and kind not in known):
            kind = str(kind)
            cause = f"The pipeline cannot load `{name}`: the installed diffusers has no class {brief(kind)}."
            findings.add("fault", file, None, cause, _nearest(kind, known))
        elif saved and (library == "transformers" or not _interchangeable(kind, saved)):
            cause = f"`{name}` is listed as {library}' {kind}, but its folder holds {brief(saved)}."
            findings.add("warning", file, None, cause, CORRECT)
        elif wanted & known and not any(_interchangeable(kind, other) for other in wanted):
            cause = f"`{name}` is a {kind}, but {pipeline} takes {' or '.join(sorted(wanted & known))}."
            findings.add("warning", file, None, cause, CORRECT)
        if library == "diffusers" and kind in known and "Scheduler" in kind:
            with findings.collect():
                _check_scheduler(kind, file.parent / name, findings)
    if takes is not None:
        _check_arguments(index, takes, file, findings)


def _check_scheduler(kind: str, folder: Path, findings: Findings) -> None:
    """Warnings, since diffusers' annotations can be too narrow, and a scheduler is easily replaced."""
    if not folder.is_dir():
        return  # has its own warning
    config, remedy = read_json(file := folder / "scheduler_config.json"), "Correct it, or pass a scheduler."
    takes = dict.fromkeys(("_class_name", "_diffusers_version"), signatures.parameter("str", None))
    for key, declared in (takes | (signatures.constructor(kind) or {})).items():
        if key in config and (expected := declared.expectation(config[key])):
            cause = f"`{key}` should be {expected}, found {brief(config[key])}."
            findings.add("warning", file, None, cause, remedy)


def _interchangeable(first: str, second: str) -> bool:
    pair = (first, second)
    renamed = _RENAMED in pair and all(name.endswith(_RENAMED) for name in pair)
    return first == second or renamed or all("Scheduler" in name for name in pair)


def _nearest(name: str, known: frozenset[str]) -> str:
    close = difflib.get_close_matches(name[:120], sorted(known - {name}), 1)
    hint = f"The nearest name is {close[0]}. " if close else ""
    return f"{hint}If the class is new, upgrade diffusers."


def _saved_class(folder: Path) -> str:
    for name in ("config.json", "scheduler_config.json"):
        try:
            return str(read_json(folder / name).get("_class_name") or "")
        except UnsoundCheckpoint:
            continue  # reported when the component itself is read
    return ""


def _check_arguments(
    index: dict[str, Any], takes: dict[str, signatures.Parameter], file: Path, findings: Findings
) -> None:
    pipeline, listed = index["_class_name"], listed_components(index)
    absent = [name for name in takes if name not in index]
    for name, value in index.items():
        if name.startswith("_"):
            continue
        if name not in takes:
            close = difflib.get_close_matches(name[:120], absent, 1, 0.8)
            if close or (name in listed and name in TRANSFORMERS):
                cause = f"{pipeline} takes no {brief(name)}, so it goes unused."
                findings.add("warning", file, None, cause, f"Rename it `{close[0]}`." if close else CORRECT)
            continue
        expected = takes[name].expectation(value)
        is_component = any(kind[0].isupper() and kind not in _PLAIN_TYPES for kind in takes[name].types)
        if is_component and name not in listed and value != [None, None]:
            expected = "[library, class] or [null, null]"
        if expected:
            findings.add(
                "fault", file, None, f"`{name}` should be {expected}, found {brief(value)}.", CORRECT
            )
    for name in absent:
        if takes[name].required and name not in TRANSFORMERS:
            cause = f"{pipeline} needs `{name}`, which is not listed."
            findings.add(
                "warning", file, None, cause, f"List it, or pass `{name}` when loading the pipeline."
            )
