"""Add, GELU, smoothing and store, each optional (kernels/activation.cu)."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.ops import launch
from surgery.ops import store as stores
from surgery.ops.jit import Kernel
from surgery.ops.operand import Operand, Store
from surgery.ops.registry import STORE_SCHEMA, define

_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 512


def _reference(x: Tensor, addend: Tensor | None, gelu: bool, smoothing: Tensor | None, *store: Any) -> None:
    if addend is not None:
        x = x + addend
    if gelu:
        x = F.gelu(x.float(), approximate="tanh").to(x.dtype)
    if smoothing is not None:
        x = (x * formats.from_bits(smoothing)).to(x.dtype)
    stores.write_reference(x, *store)


@functools.cache
def _kernel(dtype: torch.dtype, form: stores.Form, add: bool, gelu: bool, smooth: bool) -> Kernel:
    return Kernel(
        "activation.cu",
        "activation",
        threads=256,
        layout=f"{launch.ROWS * 2}P3q{stores.LAYOUT}",
        HALF=launch.is_half(dtype),
        DENSE=form[0],
        FORMAT=form[1],
        ADD=add,
        GELU=gelu,
        SMOOTH=smooth,
    )


def _launch(x: Tensor, addend: Tensor | None, gelu: bool, smoothing: Tensor | None, *store: Any) -> None:
    batch, tokens, width = x.shape
    form, fields = stores.arguments(x, x.shape, x.dtype, *store)
    x = launch.aligned(x)
    if addend is not None:
        launch.require(x, "The addend", addend, x.shape, x.dtype)
        addend = launch.aligned(addend)
    if smoothing is not None:
        launch.require(x, "The smoothing scale", smoothing, (width,), torch.int32)
    strips = -(-formats.padded_width(width + store[-1] % formats.TILE_COLUMNS) // _BLOCK_COLUMNS)
    kernel = _kernel(x.dtype, form, addend is not None, gelu, smoothing is not None)
    launch.load(kernel, x.get_device())(
        -(-tokens // _BLOCK_ROWS) * strips,
        batch,
        *launch.rows(x),
        *(launch.NO_ROWS if addend is None else launch.rows(addend)),
        launch.address(smoothing),
        tokens,
        width,
        strips,
        *fields,
    )


_op = define(
    f"activation(Tensor x, Tensor? addend, bool gelu, Tensor? smoothing, {STORE_SCHEMA}) -> ()",
    cpu=_reference,
    cuda=_launch,
)


def activation(
    x: Tensor,
    store: Store,
    *,
    gelu: bool = False,
    addend: Tensor | None = None,
    smoothing: Tensor | None = None,
) -> Operand:
    """Stores `gelu(x + addend) * smoothing`, rounded after each step. `x` is `[B, S, K]`."""
    out = store.allocate(x, x.shape, x.dtype)
    _op(x, addend, gelu, smoothing, *out, store.scale, store.factor, store.column)
    return out


def variants() -> Iterator[Kernel]:
    dense, e4m3, nvfp4 = stores.forms()
    yield _kernel(torch.bfloat16, e4m3, False, False, False)
    yield _kernel(torch.bfloat16, nvfp4, False, True, False)
    yield _kernel(torch.float16, dense, True, True, True)
