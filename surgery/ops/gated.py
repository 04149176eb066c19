"""One tensor gates another, as in SwiGLU, and the store (kernels/gated.cu)."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from surgery.checkpoint.descriptors import SWIGLU_RUN
from surgery.cuda.launch import Launched
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import INTEGER, Rows, rows, structure
from surgery.errors import KernelError
from surgery.ops import store
from surgery.ops.checks import aligned, require
from surgery.ops.quantize_tokens import row_in_one_block
from surgery.ops.records import SQUASHES, Destination, Operand, Store, squashed
from surgery.ops.registry import Op

_Params = structure(
    "Params", gate=Rows, x=Rows, tokens=INTEGER, width=INTEGER, run_stride=INTEGER, store=store.Fields
)


def gated(squash: str, gate: Tensor, x: Tensor | None, to: Store) -> Operand:
    """Stores `squash(gate) x x`, both `[B, S, K]`. Without `x`, the two take turns in `gate`'s columns."""
    batch, tokens, width = gate.shape
    out = to.allocate(gate, (batch, tokens, width // 2 if x is None else width), gate.dtype)
    _op.on(gate)(squash, gate, x, out)
    return out.operand


def gated_reference(squash: str, gate: Tensor, x: Tensor | None) -> Tensor:
    if x is None:
        gate, x = (half.flatten(2) for half in gate.unflatten(2, (-1, 2, SWIGLU_RUN)).unbind(3))
    return squashed(squash, gate) * x


def _reference(squash: str, gate: Tensor, x: Tensor | None, out: Destination) -> None:
    store.write_reference(gated_reference(squash, gate, x), out)


@functools.cache
def _kernel(form: store.Form, squash: str, width: int) -> Kernel:
    threads, chunks = row_in_one_block(width)
    macros = {"THREADS": threads, "CHUNKS": chunks, "SQUASH": SQUASHES.index(squash), **form.macros()}
    return Kernel("gated.cu", "gated", _Params, threads=threads, **macros)


def _launch(squash: str, gate: Tensor, x: Tensor | None, out: Destination) -> Launched | None:
    (batch, tokens, width), gate, run_stride = gate.shape, aligned(gate), SWIGLU_RUN
    if x is None:
        if width % (2 * SWIGLU_RUN):
            raise KernelError(f"{width} columns cannot take turns in runs of {SWIGLU_RUN}")
        x, width, run_stride = gate[..., SWIGLU_RUN:], width // 2, 2 * SWIGLU_RUN
    else:
        require(gate, "The gated tensor", x, gate.shape, gate.dtype)
    store.check(gate, out, (batch, tokens, width), gate.dtype, sees_rows=True)
    x, fields = aligned(x), store.fields(out, batch * tokens, width)
    return _kernel(store.form_of(out, gate.dtype), squash, fields.columns).on(gate.get_device())(
        (tokens, batch, 1),
        gate=rows(gate),
        x=rows(x),
        tokens=tokens,
        width=width,
        run_stride=run_stride,
        store=fields,
    )


_op = Op("gated", _reference, _launch, store.WRITTEN)


def variants() -> Iterator[Kernel]:
    yield _kernel(store.Form(torch.bfloat16, False, "e4m3", True), "sigmoid", 6144)
    yield _kernel(store.Form(torch.float16, True, "nvfp4"), "silu", 18432)
