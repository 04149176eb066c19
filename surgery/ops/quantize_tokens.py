"""Quantizing with a computed scale for each token, as a pass of its own (kernels/quantize_tokens.cu)."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from surgery import formats
from surgery.cuda.launch import Launched
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import INTEGER, Rows, rows, structure
from surgery.errors import KernelError
from surgery.ops import store
from surgery.ops.checks import aligned
from surgery.ops.records import Destination, Operand, Store
from surgery.ops.registry import Op

MAX_WIDTH = 65536  # 1,024 threads with four chunks each
_Params = structure("Params", x=Rows, tokens=INTEGER, width=INTEGER, store=store.Fields)


def quantize_tokens(x: Tensor, format: str) -> Operand:
    """`x` `[B, S, K]`, with its codes and token scales beside it."""
    out = Store(format, dense=False).allocate(x, x.shape, x.dtype)
    _op.on(x)(x, out)
    return Operand(x, out.codes, out.block_scales, None, 1.0, out.token_scales)


def _reference(x: Tensor, out: Destination) -> None:
    store.write_reference(x, out)


def row_in_one_block(width: int) -> tuple[int, int]:
    """The threads that hold a row in their registers, and the runs of 16 columns that each has."""
    if width > MAX_WIDTH:
        raise KernelError(f"A kernel holds rows of up to {MAX_WIDTH} columns, not {width}")
    runs = formats.padded_width(width) // formats.BLOCK
    chunks = 2 if runs <= 512 else 4
    return formats.round_up(-(-runs // chunks), 32), chunks


@functools.cache
def _kernel(form: store.Form, width: int) -> Kernel:
    threads, chunks = row_in_one_block(width)
    macros = {"THREADS": threads, "CHUNKS": chunks, **form.macros()}
    return Kernel("quantize_tokens.cu", "quantize_tokens", _Params, threads=threads, **macros)


def _launch(x: Tensor, out: Destination) -> Launched | None:
    batch, tokens, width = x.shape
    store.check(x, out, x.shape, x.dtype, sees_rows=True)
    x = aligned(x)
    return _kernel(store.form_of(out, x.dtype), width).on(x.get_device())(
        (tokens, batch, 1),
        x=rows(x),
        tokens=tokens,
        width=width,
        store=store.fields(out, batch * tokens, width),
    )


_op = Op("quantize_tokens", _reference, _launch, store.WRITTEN)


def variants() -> Iterator[Kernel]:
    yield _kernel(store.Form(torch.bfloat16, False, "e4m3", True), 15360)
    yield _kernel(store.Form(torch.float16, False, "nvfp4", True), 336)
