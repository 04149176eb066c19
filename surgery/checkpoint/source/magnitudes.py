"""Warns of scales that are valid numbers, but stand for values that no model has.

A reciprocal, or a range stored where range / 2688 belongs, moves a value by a factor of thousands or more.
The bounds are wide, since the layers of a sound model differ a thousandfold.
"""

import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from surgery.checkpoint.files.recoding import E4M3, FP8_VALUES, Widened, as_stored
from surgery.checkpoint.files.tensors import Stored, to_float32
from surgery.checkpoint.findings import Findings
from surgery.checkpoint.format import tiles
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.names import block_of, role_of
from surgery.checkpoint.source.linears import NVFP4_RANGE, Packed
from surgery.checkpoint.source.spelling import FP8_SCALED, Spelling, module_of
from surgery.checkpoint.source.transformer import Source

WEIGHT_SIZES = (1e-3, 16.0)  # of the median layer: the largest of 16 neighbouring weights, on average
INPUT_RANGES = (0.05, 2000.0)  # of the median layer
OUT_OF_LINE = 2500.0  # a factor: the 1,000 of a sound model, and room for the usual spread on top
SUSPECT = 700.0  # from this factor on, a scale's digits may show that it is off by 2,688
LEAST_NORMALIZED = 1 / 32  # the range of an input that a norm has brought to a mean square near 1
SAMPLE_BYTES = 8 << 10
_SELF_ATTENTION = re.compile(r"\.(to_q|add_q_proj|to_qkv\w*|(attn1?|attention)\.to_[kv])$")
_REMEDY = (
    "Scales must multiply: range / 2688 for NVFP4, range / 448 for FP8. "
    "Export the model again, or compare it with its original by `surgery verify`."
)


@dataclass(frozen=True)
class _Measure:
    value: float
    tensor: Stored | None  # the scale to blame; a layer without one is only a yardstick
    scale: float | None = None  # its value, for NVFP4


def report_magnitudes(source: Source, tensors: dict[str, Stored], findings: Findings) -> None:
    """`tensors` are the source's, under ModelOpt's leaves."""
    weights, inputs, attention = {}, {}, {}
    for name, linear in source.quantized.items():
        leaves: tuple[str, ...] = ("weight_scale_2", "weight_global_scale", "alpha", "weight_scale")
        scale = float(linear.weight_scale[0]) if linear.matrix else None
        weights[name] = _Measure(_weight_size(linear), _scale_tensor(tensors, linear, leaves), scale)
        if linear.input_scale is not None:
            limit = float(linear.input_scale) * float(NVFP4_RANGE if linear.matrix else 448)
            leaves = ("input_scale", "input_global_scale", "input_absmax")
            scale = float(linear.input_scale) if linear.matrix else None
            inputs[name] = _Measure(limit, _scale_tensor(tensors, linear, leaves), scale)
    for name in source.model.linears:
        if rows := source.dense.get(f"{name}.weight"):
            values = to_float32(rows.tensor.read(0, SAMPLE_BYTES), rows.tensor.dtype)
            weights[name] = _Measure(_mean_block_range(values), None)
    stored = {key: t for key, t in source.weights.tensors.items() if key.endswith("_bmm_quantizer._amax")}
    for module, ranges in source.amax.items():
        for part, amax in zip("qkv", ranges, strict=False):
            key = f"{module}.{part}_bmm_quantizer._amax"
            attention[key] = _Measure(float(amax), stored.get(key, next(iter(stored.values()))))
    _compare(weights, "weights of about", WEIGHT_SIZES, findings)
    _compare(attention, "a range of", INPUT_RANGES, findings)
    if _compare(inputs, "inputs of up to", INPUT_RANGES, findings):
        for name in _normalized(source.model):
            if (found := inputs.get(name)) and found.tensor and found.value < LEAST_NORMALIZED:
                cause = f"It would clip a normalized input at {found.value:.3g}."
                findings.add("warning", found.tensor.file, found.tensor.name, cause, _REMEDY)


def report_lost_scales(source: Source, spelling: Spelling, findings: Findings) -> None:
    """Warns of FP8 weights that have no scale, and look as if they had one."""
    casts = {name: linear.codes.tensor for name, linear in source.quantized.items() if linear.cast}
    for name, rows in source.dense.items():
        if isinstance(rows.tensor, Widened) and name.endswith(".weight") and len(rows.shape) > 1:
            casts[name] = rows.tensor
    blocks = set(source.model.blocks)
    for name, codes in casts.items():
        if (size := _code_size(codes)) > WEIGHT_SIZES[1]:
            cause = f"It has no scale, yet weights of about {size:.3g}."
        elif spelling is FP8_SCALED and name in source.packed and block_of(name, blocks):
            # Some writers of these files keep their codes within 1, where they pass for weights.
            cause = "It has no scale, yet the file is marked as scaled FP8."
        else:
            continue
        findings.add("warning", codes.file, codes.name, cause, "Its scale may have been dropped.")


def _scale_tensor(tensors: dict[str, Stored], linear: Packed, leaves: tuple[str, ...]) -> Stored | None:
    names = (f"{module_of(linear.codes.tensor.name)}.{leaf}" for leaf in leaves)
    return next(filter(None, map(tensors.get, names)), None)


def _weight_size(linear: Packed) -> float:
    """From a sample of the data, since not every writer uses the whole range of its codes."""
    scale = float(np.median(linear.weight_scale))
    if linear.matrix is None:
        return scale * _code_size(linear.codes.tensor)
    scales = np.abs(E4M3[linear.matrix.scales.read(0, SAMPLE_BYTES)])
    return scale * 6 * _mean_of_positive(scales)


def _code_size(tensor: Stored) -> float:
    codes = as_stored(tensor)
    return _mean_block_range(FP8_VALUES[codes.dtype][codes.read(0, SAMPLE_BYTES)])


def _mean_block_range(values: np.ndarray) -> float:
    blocks = values[: values.size - values.size % tiles.BLOCK].reshape(-1, tiles.BLOCK)
    return _mean_of_positive(np.abs(blocks).max(1))


def _mean_of_positive(values: np.ndarray) -> float:
    kept = values[np.isfinite(values) & (values > 0)]
    return float(kept.mean(dtype=np.float64)) if kept.size else 0.0


def _compare(found: dict[str, _Measure], what: str, bounds: tuple[float, float], findings: Findings) -> bool:
    """Judges the median layer of each format and, if it passes, each layer against its like."""
    found = {name: measure for name, measure in found.items() if measure.value}
    leaves: dict[str, list[tuple[float, Stored]]] = defaultdict(list)
    roles: dict[str, list[float]] = defaultdict(list)
    for name, measure in found.items():
        roles[role_of(name)].append(measure.value)
        if measure.tensor:
            leaves[measure.tensor.name.rpartition(".")[2]].append((measure.value, measure.tensor))
    for scales in leaves.values():
        value, tensor = sorted(scales, key=lambda scale: scale[0])[len(scales) // 2]
        if not bounds[0] <= value <= bounds[1]:
            cause = (
                f"The {len(scales)} scales like this one seem to be in another convention: the median one "
                f"stands for {what} {value:.3g}, where {bounds[0]:g} to {bounds[1]:g} is expected."
            )
            findings.add("warning", tensor.file, tensor.name, cause, _REMEDY)
            return False
    overall = statistics.median([measure.value for measure in found.values()] or [0.0])
    medians = {role: statistics.median(values) for role, values in roles.items() if len(values) > 2}
    # If every layer of one role is off, only the rest of the model shows it.
    medians = {role: value for role, value in medians.items() if _factor(value, overall) < SUSPECT}
    for name, measure in found.items():
        usual = medians.get(role_of(name), overall)
        limit = SUSPECT if _misplaced_range(measure, usual) else OUT_OF_LINE
        if measure.tensor and _factor(measure.value, usual) >= limit:
            cause = f"It stands for {what} {measure.value:.3g}, where similar layers have {usual:.3g}."
            findings.add("warning", measure.tensor.file, measure.tensor.name, cause, _REMEDY)
    return True


def _factor(value: float, usual: float) -> float:
    return max(value / usual, usual / value)


def _misplaced_range(measure: _Measure, usual: float) -> bool:
    """Ranges are 16-bit values. Whether one turns up where a scale that is off by 2,688 would put it."""
    if measure.scale is None:
        return False
    found = measure.scale if measure.value > usual else measure.scale * float(NVFP4_RANGE) ** 2
    digits = math.frexp(found)[0] * 2**11  # FP16 has 11 significant bits, and BF16 fewer
    return abs(digits - round(digits)) < 2**-11


def _normalized(model: Architecture) -> list[str]:
    """The linears that read a norm's output. Without a recipe: self-attention's, and those that widen."""
    if model.recipe:
        return [name for site in model.sites if "norm" in site.producer.kind for name in site.linears]
    blocks = set(model.blocks)
    return [
        name
        for name, (rows, columns) in model.linears.items()
        if block_of(name, blocks)
        and (_SELF_ATTENTION.search(name) or (rows >= 2 * columns and re.search(r"ff|mlp|feed", name)))
    ]
