"""Gate + residual, LayerNorm, affine, AdaLN and store in one pass (kernels/norm.cu)."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.errors import KernelError
from surgery.ops import launch
from surgery.ops import store as stores
from surgery.ops.jit import Kernel
from surgery.ops.operand import Modulation, Operand, Store
from surgery.ops.registry import STORE_SCHEMA, define

MAX_WIDTH = 16384  # a block of 1,024 threads holds a row
_RING_BYTES = 48 * 1024


def residual_reference(
    x: Tensor, branch: Tensor, modulation: Modulation | None = None, gate: int | None = None
) -> Tensor:
    if gate is None:
        return x + branch
    assert modulation is not None
    return (x + branch * modulation.row(gate)).to(x.dtype)


def norm_reference(
    x: Tensor,
    eps: float | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    modulation: Modulation | None = None,
    shift: int | None = None,
    scale: int | None = None,
) -> Tensor:
    y = x.float()
    if eps is not None:
        y = F.layer_norm(y, y.shape[-1:], eps=eps)
    if weight is not None and bias is not None:
        y = torch.addcmul(bias.float(), y, weight.float())
    if modulation is not None and shift is not None and scale is not None:
        y = torch.addcmul(modulation.row(shift), y, modulation.row(scale))
    return y.to(x.dtype)


def _reference(
    x: Tensor,
    branch: Tensor | None,
    total: Tensor | None,
    eps: float | None,
    weight: Tensor | None,
    bias: Tensor | None,
    values: Tensor | None,
    table: Tensor | None,
    shift: int | None,
    scale: int | None,
    gate: int | None,
    *store: Any,
) -> None:
    modulation = None if values is None else Modulation(values, table)
    if branch is not None and total is not None:
        x = total.copy_(residual_reference(x, branch, modulation, gate))
    stores.write_reference(norm_reference(x, eps, weight, bias, modulation, shift, scale), *store)


@functools.cache
def _kernel(
    width: int,
    dtype: torch.dtype,
    form: stores.Form,
    branch: bool,
    gate: bool,
    normalize: bool,
    affine: bool,
    modulate: bool,
    table: bool,
    per_token: bool,
    float_values: bool,
) -> Kernel:
    if width > MAX_WIDTH:
        raise KernelError(f"The norm kernel takes widths up to {MAX_WIDTH}, not {width}")
    threads = formats.round_up(width // formats.BLOCK, 32)
    stage_bytes = threads * 32 * (2 if branch else 1)
    stages = 2 if 2 * stage_bytes <= _RING_BYTES else 1  # more rows in flight measured slower
    return Kernel(
        "norm.cu",
        "norm_rows",
        threads=threads,
        layout=f"{launch.ROWS * 2}3P{launch.ROWS}qP4qf4x{stores.LAYOUT}",
        shared_bytes=stages * stage_bytes,
        WIDTH=width,
        HALF=launch.is_half(dtype),
        DENSE=form[0],
        FORMAT=form[1],
        BRANCH=branch,
        GATE=gate,
        NORMALIZE=normalize,
        AFFINE=affine,
        MODULATE=modulate,
        TABLE=table,
        PER_TOKEN=per_token,
        FLOAT_VALUES=float_values,
        STAGES=stages,
        MIN_BLOCKS=max(640 // threads, 1),
    )


def _launch(
    x: Tensor,
    branch: Tensor | None,
    total: Tensor | None,
    eps: float | None,
    weight: Tensor | None,
    bias: Tensor | None,
    values: Tensor | None,
    table: Tensor | None,
    shift: int | None,
    scale: int | None,
    gate: int | None,
    *store: Any,
) -> None:
    batch, tokens, width = x.shape
    form, fields = stores.arguments(x, x.shape, x.dtype, *store)
    x = launch.aligned(x)
    if branch is not None and total is not None:
        launch.require(x, "The branch", branch, x.shape, x.dtype)
        launch.require(x, "The sum", total, x.shape, x.dtype)
        branch = launch.aligned(branch)
    if weight is not None and bias is not None:
        weight, bias = weight.float(), bias.float()
        launch.require(x, "The norm's weight", weight, (width,), torch.float32)
        launch.require(x, "The norm's bias", bias, (width,), torch.float32)
    per_token = float_values = False
    modulation: tuple[int, ...] = (0, 0, 0, 0)
    if values is not None:
        values = launch.aligned(values if values.dtype == x.dtype else values.float())
        float_values = values.dtype == torch.float32
        shape, strides = values.shape, values.stride()
        per_token = len(shape) == 4 and shape[1] != 1
        leading = (1 if shape[0] == 1 else batch, tokens if per_token else 1)[: len(shape) - 2]
        count = max(shape[-2], 1 + max(shift or 0, scale or 0, gate or 0))
        launch.require(x, "The modulation", values, (*leading, count, width), values.dtype)
        if table is not None:
            launch.require(x, "The modulation table", table, (count, width), torch.int32)
        modulation = (values.data_ptr(), strides[0] * (shape[0] != 1), strides[1] * per_token, strides[-2])
    parts = (branch is not None, gate is not None, eps is not None, weight is not None, scale is not None)
    kernel = _kernel(width, x.dtype, form, *parts, table is not None, per_token, float_values)
    function = launch.load(kernel, x.get_device())
    function(
        min(tokens, max(function.resident_blocks // max(batch, 1), 1)),
        batch,
        *launch.rows(x),
        *(launch.NO_ROWS if branch is None else launch.rows(branch)),
        launch.address(total),
        launch.address(weight),
        launch.address(bias),
        *modulation,
        launch.address(table),
        shift or 0,
        scale or 0,
        gate or 0,
        tokens,
        eps or 0.0,
        *fields,
    )


_op = define(
    "norm(Tensor x, Tensor? branch, Tensor(a!)? total, float? eps, Tensor? weight, Tensor? bias, "
    f"Tensor? values, Tensor? table, int? shift_row, int? scale_row, int? gate_row, {STORE_SCHEMA}) -> ()",
    cpu=_reference,
    cuda=_launch,
)


def norm(
    x: Tensor,
    store: Store,
    *,
    eps: float | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    modulation: Modulation | None = None,
    shift: int | None = None,
    scale: int | None = None,
    branch: Tensor | None = None,
    gate: int | None = None,
) -> tuple[Tensor, Operand]:
    """Returns `x + branch * row[gate]`, and its LayerNorm `* row[scale] + row[shift]`, stored.

    `x` and `branch` are `[B, S, D]`. With `eps=None` nothing is normalized.
    """
    if (weight is None) != (bias is None) or (shift is None) != (scale is None):
        raise ValueError("weight and bias, and shift and scale, come in pairs")
    if modulation is None and (scale is not None or gate is not None):
        raise ValueError("shift, scale and gate name rows of a modulation, but none was given")
    total = None if branch is None else x.new_empty(x.shape)
    out = store.allocate(x, x.shape, x.dtype)
    values, table = (None, None) if modulation is None else modulation
    rows = (shift, scale, gate)
    _op(
        x,
        branch,
        total,
        eps,
        weight,
        bias,
        values,
        table,
        *rows,
        *out,
        store.scale,
        store.factor,
        store.column,
    )
    return x if total is None else total, out


def residual(
    x: Tensor,
    branch: Tensor,
    modulation: Modulation | None = None,
    gate: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x + branch * row[gate]`, rounded once, in a new tensor or in a contiguous `out`."""
    if modulation is None and gate is not None:
        raise ValueError("gate names a row of a modulation, but none was given")
    out = x.new_empty(x.shape) if out is None else out
    values, table = (None, None) if modulation is None else modulation
    _op(x, branch, out, None, None, None, values, table, None, None, gate, *Operand(), None, 1.0, 0)
    return out


def variants() -> Iterator[Kernel]:
    """Specializations that between them take every branch of the source."""
    dense, e4m3, nvfp4 = stores.forms()
    yield _kernel(5120, torch.bfloat16, e4m3, False, False, True, False, True, True, False, False)
    yield _kernel(3072, torch.bfloat16, nvfp4, True, True, True, False, True, False, False, True)
    yield _kernel(1536, torch.float16, nvfp4, True, True, True, True, False, True, True, False)
    yield _kernel(336, torch.float16, dense, True, False, False, False, False, False, False, False)
