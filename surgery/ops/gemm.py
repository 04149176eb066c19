"""The packed linear: `y = round(alpha x (x @ W.T) + bias)`, then GELU and a store, or gate and residual.

This file holds the signature and the PyTorch reference. On a GPU, `gemm_dispatch` picks a back end,
and `gemm_routes` brings both operands to a format that it multiplies.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.errors import OptionError
from surgery.ops import norm
from surgery.ops.activation import activation
from surgery.ops.operand import DENSE, LowRank, Modulation, Operand, Store, Weight
from surgery.ops.registry import STORE_SCHEMA, define
from surgery.ops.store import write_reference
from surgery.options import CHOICES

BACKENDS = CHOICES["gemm"]
# An NVFP4 layer on E4M3 operands: its input was divided by 6 more, and its weight by 8.
FP8_MODE_FACTOR = formats.E2M1_MAX * formats.EXPANSION_DIVISOR


def product_reference(x: Operand, weight: Weight) -> Tensor:
    """`alpha x (x @ W.T) + bias` as FP32 `[B, S, N]`, unrounded."""
    if weight.block_scales is None:
        matrix = formats.decode_e4m3(weight.codes)
    else:
        matrix = formats.decode_nvfp4(weight.codes, weight.block_scales)

    if x.codes is None:
        assert x.dense is not None
        values, alpha = x.dense.float(), formats.from_bits(weight.weight_scale)
        matrix = matrix[:, : values.shape[-1]]
    else:
        assert weight.alpha is not None
        alpha = formats.from_bits(weight.alpha)
        if x.block_scales is not None:
            values = formats.decode_nvfp4(x.codes.flatten(0, 1), x.block_scales)
            values = values.unflatten(0, x.codes.shape[:2])
        else:
            values = formats.decode_e4m3(x.codes)
            if weight.block_scales is not None:
                matrix = formats.decode_e4m3(formats.encode_e4m3(matrix / formats.EXPANSION_DIVISOR))
                alpha = alpha * FP8_MODE_FACTOR

    product = F.linear(values, matrix) * alpha.repeat_interleave(matrix.shape[0] // alpha.numel())
    return product if weight.bias is None else product + weight.bias.float()


def _reference(
    x: Tensor,
    x_scales: Tensor | None,
    codes: Tensor,
    weight_scales: Tensor | None,
    weight_scale: Tensor,
    input_scale: Tensor | None,
    alpha: Tensor | None,
    bias: Tensor | None,
    uniform: bool,
    expanded: Tensor | None,
    dtype: torch.dtype,
    backend: str,
    gelu: bool,
    residual: Tensor | None,
    modulation: Tensor | None,
    table: Tensor | None,
    gate: int | None,
    low: Tensor | None,
    up: Tensor | None,
    *store: Any,
) -> None:
    operand = Operand(None, x, x_scales) if x.dtype == torch.uint8 else Operand(x)
    weight = Weight(codes, weight_scales, weight_scale, input_scale, alpha, bias)
    check(x, x_scales, weight, backend)
    y = product_reference(operand, weight)
    if low is not None and up is not None:
        LowRank(low, up).add_to(y)
    y = y.to(dtype)
    if gelu:
        y = F.gelu(y.float(), approximate="tanh").to(dtype)
    if residual is not None:
        rows = None if modulation is None else Modulation(modulation, table)
        y = norm.residual_reference(residual, y, rows, gate)
    write_reference(y, *store)


@functools.cache
def _dispatcher() -> Callable[..., None]:
    from surgery.ops.gemm_dispatch import run  # imports Triton, which a CPU-only torch lacks

    return run


_gemm = define(
    "gemm(Tensor x, Tensor? x_scales, Tensor weight, Tensor? weight_scales, Tensor weight_scale, "
    "Tensor? input_scale, Tensor? alpha, Tensor? bias, bool uniform, Tensor? expanded, ScalarType dtype, "
    "str backend, bool gelu, Tensor? residual, Tensor? modulation, Tensor? table, int? gate, "
    f"Tensor? low, Tensor? up, {STORE_SCHEMA}) -> ()",
    cpu=_reference,
    cuda=lambda *arguments: _dispatcher()(*arguments),
)


def linear(
    x: Operand,
    weight: Weight,
    dtype: torch.dtype,
    *,
    backend: str = "auto",
    gelu: bool = False,
    store: Store = DENSE,
    fuse_epilogue: bool = True,
    residual: Tensor | None = None,
    modulation: Modulation | None = None,
    gate: int | None = None,
    low_rank: LowRank | None = None,
) -> Operand:
    """`[B, S, K]` to `[B, S, N]`. Reads `x.codes` if there are any, else `x.dense`.

    The product is rounded to `dtype` after the bias and `low_rank`. Then either GELU-tanh, rounded again, and
    `store`; or `residual + y x modulation.row(gate)` (without `gate`, a plain sum), rounded.
    `fuse_epilogue=False` runs that second part as a kernel of its own.
    """
    data = x.dense if x.codes is None else x.codes
    assert data is not None
    if residual is not None and (gelu or store.format is not None or store.into is not None):
        raise ValueError("a linear with a residual has no GELU and a dense result of its own")

    if not fuse_epilogue and (gelu or residual is not None or store.format is not None):
        y = linear(x, weight, dtype, backend=backend, low_rank=low_rank).dense
        assert y is not None
        if residual is not None:
            return Operand(norm.residual(residual, y, modulation, gate))
        return activation(y, store, gelu=gelu)

    batch, tokens, _ = data.shape
    out = store.allocate(data, (batch, tokens, weight.codes.shape[0]), dtype)
    rows = (None, None) if modulation is None or gate is None else modulation
    _gemm(
        data, x.block_scales, *weight, dtype, backend, gelu, residual, *rows, gate,
        *(low_rank or (None, None)), *out, store.scale, store.factor, store.column,
    )  # fmt: skip
    return out


def check(x: Tensor, x_scales: Tensor | None, weight: Weight, backend: str) -> None:
    """Whether the input fits the layer."""
    if backend not in BACKENDS:
        raise OptionError(f"gemm={backend!r} is not one of {', '.join(BACKENDS)}")
    if x.dtype == torch.uint8 and weight.alpha is None:
        raise ValueError("a layer without an input scale cannot read quantized input")
    if x_scales is not None and weight.block_scales is None:
        raise ValueError("an FP8 layer cannot read NVFP4 input")
    width = x.shape[2] * (1 if x_scales is None else 2)
    expected = weight.codes.shape[1] * (1 if weight.block_scales is None else 2)
    if formats.padded_width(width) != expected:
        raise ValueError(f"the input has {width} features, and the weight {expected} with its padding")
