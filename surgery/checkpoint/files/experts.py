"""Checks that a pipeline would use both of its experts, each in its own place."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, Protocol

from surgery.checkpoint.files import signatures
from surgery.checkpoint.files.components import TRANSFORMERS, listed_components
from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.files.pipeline_index import CORRECT
from surgery.checkpoint.files.tensors import Weights
from surgery.checkpoint.findings import Findings, UnsoundCheckpoint

BOUNDARY = "boundary_ratio"  # the second expert takes the timesteps below this share of their range
SAMPLE_BYTES = 4096
_SHARED_SIZES = ("in_channels", "out_channels", "text_dim", "patch_size")  # both get the same inputs


class Expert(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def config(self) -> dict[str, Any] | None: ...
    def read_weights(self) -> Weights: ...


def check_experts(
    index: dict[str, Any], file: Path, experts: Mapping[str, Expert], findings: Findings
) -> None:
    """`experts` has the transformers that the index lists."""
    configs = {name: expert.config or {} for name, expert in experts.items()}
    listed, (first, second) = listed_components(index), TRANSFORMERS
    for name, other in ((first, second), (second, first)):
        if name not in listed and os.path.lexists(file.parent / name / "config.json"):
            cause = f"The folder `{name}` holds a model, but it is not listed and goes unused."
            findings.add("warning", file, None, cause, CORRECT)
        origin = configs.get(name, {}).get("_name_or_path")
        if second in listed and isinstance(origin, str) and PureWindowsPath(origin).name == other:
            cause = f"Its config says that it came from {brief(origin)}, the other expert's folder."
            findings.add("warning", experts[name].path, None, cause, "Put each expert in its own folder.")
    if BOUNDARY in (signatures.constructor(index["_class_name"]) or ()):
        _check_boundary(index.get(BOUNDARY), first in listed, second in listed, file, findings)
    if first not in configs or second not in configs:
        return
    for key in _SHARED_SIZES:
        sizes = [configs[name].get(key) for name in TRANSFORMERS]
        if None not in sizes and sizes[0] != sizes[1]:
            cause = f"The experts differ in `{key}`: {brief(sizes[0])} and {brief(sizes[1])}."
            findings.add("warning", file, None, cause, "Take both experts from one pipeline.")
    if _same_weights(experts[first], experts[second]):
        cause = f"It seems to be a copy of `{first}`: every tensor starts with the same values."
        findings.add("warning", experts[second].path, None, cause, "Put each expert in its own place.")
    if (_noise_levels(experts[first].path), _noise_levels(experts[second].path)) == ({"low"}, {"high"}):
        cause = "By their names, the experts are the wrong way round."
        findings.add("warning", experts[first].path, None, cause, f"The low-noise one is `{second}`.")


def _noise_levels(path: Path) -> set[str]:
    """The words by which publishers tell the experts' files apart."""
    return {"high", "low"}.intersection(re.split(r"noise|[^a-z]+", path.name.lower()))


def _check_boundary(ratio: Any, has_first: bool, has_second: bool, file: Path, findings: Findings) -> None:
    first, second = TRANSFORMERS
    if ratio is not None and type(ratio) not in (int, float):
        return  # a fault of its type
    if ratio is not None and not 0 <= ratio <= 1:
        findings.add(
            "fault", file, None, f"`{BOUNDARY}` should be from 0 to 1, found {brief(ratio)}.", CORRECT
        )
        return
    for name, present, used in ((first, has_first, ratio != 1), (second, has_second, bool(ratio))):
        if present != used:
            effect = "goes unused" if present else "is needed, but it is not listed"
            state = "is not set" if ratio is None else f"is {ratio}"
            findings.add("warning", file, None, f"`{BOUNDARY}` {state}, so `{name}` {effect}.", CORRECT)


def _same_weights(first: Expert, second: Expert) -> bool:
    try:
        ours, theirs = first.read_weights().tensors, second.read_weights().tensors
        return ours.keys() == theirs.keys() and all(
            tensor.read(0, SAMPLE_BYTES).tobytes() == theirs[name].read(0, SAMPLE_BYTES).tobytes()
            for name, tensor in ours.items()
        )
    except UnsoundCheckpoint:
        return False  # reported when the expert itself is read
