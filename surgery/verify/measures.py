"""How far two tensors differ, and how much of an activation a layer clips."""

from torch import Tensor

from surgery import formats
from surgery.runtime.linear import PackedLinear

# The calibrated maximum comes back from its scale with a rounding error, and is not itself clipped.
_SLACK = 1 + 2**-10


def relative_error(values: Tensor, reference: Tensor) -> float:
    """The L2 norm of the difference over that of `reference`. NaN if either is not finite."""
    difference = (values.float() - reference.float()).norm()
    return 0.0 if difference == 0 else (difference / reference.float().norm()).item()


def cosine(a: Tensor, b: Tensor) -> float:
    a, b = a.double().flatten(), b.double().flatten()
    return 1.0 if a.equal(b) and a.isfinite().all() else (a @ b / (a.norm() * b.norm())).item()


def clipped_share(linear: PackedLinear, x: Tensor, activations: str) -> float | None:
    """The share of `x` beyond the layer's calibrated range; None if it does not quantize its input."""
    store = linear.input_store(activations)
    if store.format is None or store.scale is None:
        return None
    largest = formats.E4M3_MAX * (formats.E2M1_MAX if store.format == "nvfp4" else store.factor)
    values = x.float() * formats.from_bits(linear.smoothing_bits) if linear.layer.smoothing else x.float()
    return (values.abs() > formats.from_bits(store.scale) * largest * _SLACK).float().mean().item()
