"""How far two tensors differ, and how much of an activation a layer clips."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from surgery import formats
from surgery.engine.precision import resolve
from surgery.engine.weights import PackedWeights
from surgery.runtime.loaded import execution_device, loaded, model_dtype

# The calibrated maximum comes back from its scale with a rounding error, and is not itself clipped.
_SLACK = 1 + 2**-10


def relative_error(values: Tensor, reference: Tensor) -> float:
    """The L2 norm of the difference over that of `reference`. NaN if either is not finite."""
    difference = (values.float() - reference.float()).norm()
    return 0.0 if difference == 0 else (difference / reference.float().norm()).item()


def worst(errors: Iterable[float]) -> float:
    """The largest, or NaN if there is one."""
    return max(errors, key=lambda error: (math.isnan(error), error))


def cosine(a: Tensor, b: Tensor) -> float:
    a, b = a.double().flatten(), b.double().flatten()
    return 1.0 if a.equal(b) and a.isfinite().all() else (a @ b / (a.norm() * b.norm())).item()


def activation_mode(model: Any) -> str:
    """The model's `activations` option, with "auto" resolved."""
    return resolve(execution_device(model), model_dtype(model), loaded(model).options.activations)


def calibrated_range(weights: PackedWeights) -> Tensor | None:
    """The largest smoothed input that calibration saw; None if the layer was not calibrated."""
    bits = weights.tensors["input_scale_bits"]
    largest = formats.E4M3_MAX * (formats.E2M1_MAX if weights.format == "nvfp4" else 1)
    return None if bits is None else formats.from_bits(bits) * largest


def clipped_share(weights: PackedWeights, x: Tensor, activations: str) -> float | None:
    """The share of `x` beyond the layer's calibrated range; None if it does not quantize its input."""
    limit = calibrated_range(weights)
    if limit is None or weights.input_format(activations)[0] is None:
        return None
    values = (
        x.float() * formats.from_bits(weights.tensors["smoothing_bits"]) if weights.smoothing else x.float()
    )
    return (values.abs() > limit * _SLACK).float().mean().item()
