"""An epilogue as a kernel of its own, then smoothing and the store (kernels/activation.cu)."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.cuda.launch import Launched
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import INTEGER, POINTER, Rows, address, rows, structure
from surgery.ops import modulation, store
from surgery.ops.checks import aligned, require
from surgery.ops.gated import gated, gated_reference
from surgery.ops.records import PLAIN, SQUASHES, Destination, Epilogue, Operand, Store
from surgery.ops.registry import Op

_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 512


def activation(x: Tensor, to: Store, epilogue: Epilogue = PLAIN, smoothing: Tensor | None = None) -> Operand:
    """Stores `epilogue(x) x smoothing`, for `x` `[B, S, K]`. With neither, this is the plain quantizer."""
    if epilogue.activation == "swiglu":
        assert epilogue.residual is None and smoothing is None
        return gated("silu", x, None, to)
    out = to.allocate(x, x.shape, x.dtype)
    _op.on(x)(x, epilogue, smoothing, out)
    return out.operand


def epilogue_reference(y: Tensor, epilogue: Epilogue) -> Tensor:
    if epilogue.activation == "swiglu":
        y = gated_reference("silu", y, None)
    elif epilogue.activation is not None:
        y = F.gelu(y.float(), approximate="tanh").to(y.dtype)
    return y if epilogue.residual is None else epilogue.residual.added_to(y)


def _reference(x: Tensor, epilogue: Epilogue, smoothing: Tensor | None, out: Destination) -> None:
    x = epilogue_reference(x, epilogue)
    if smoothing is not None:
        x = (x * formats.from_bits(smoothing)).to(x.dtype)
    store.write_reference(x, out)


@functools.cache
def _kernel(
    form: store.Form, gelu: bool, residual: bool, gate: modulation.Form, squash: str | None, smooth: bool
) -> Kernel:
    inputs = {"x": Rows, "residual": Rows, "gate": gate.fields, "smoothing": POINTER}
    return Kernel(
        "activation.cu",
        "activation",
        structure("Params", **inputs, tokens=INTEGER, width=INTEGER, strips=INTEGER, store=store.Fields),
        threads=256,
        **form.macros(),
        **gate.macros(),
        GELU=gelu,
        RESIDUAL=residual,
        GATE=gate.dtype is not None,
        SQUASH=SQUASHES.index(squash),
        SMOOTH=smooth,
    )


def _launch(x: Tensor, epilogue: Epilogue, smoothing: Tensor | None, out: Destination) -> Launched | None:
    shape, dtype = x.shape, x.dtype
    batch, tokens, width = shape
    store.check(x, out, shape, dtype)
    x, stream, gates, gate, squash = aligned(x), None, None, 0, None
    if epilogue.residual is not None:
        stream, gates, gate, squash = modulation.readable_residual(x, epilogue.residual, shape, dtype)
    if smoothing is not None:
        require(x, "The smoothing scale", smoothing, (width,), torch.int32)
        smoothing = aligned(smoothing)
    strips = -(-formats.padded_width(width + out.column % formats.TILE_COLUMNS) // _BLOCK_COLUMNS)
    features = (epilogue.activation is not None, stream is not None, modulation.form_of(gates), squash)
    return _kernel(store.form_of(out, dtype), *features, smoothing is not None).on(x.get_device())(
        (-(-tokens // _BLOCK_ROWS) * strips, batch, 1),
        x=rows(x),
        residual=rows(stream),
        gate=modulation.row(gates, gate),
        smoothing=address(smoothing),
        tokens=tokens,
        width=width,
        strips=strips,
        store=store.fields(out, batch * tokens, width),
    )


_op = Op("activation", _reference, _launch, store.WRITTEN)


def variants() -> Iterator[Kernel]:
    yield _kernel(store.Form(torch.bfloat16, False, "e4m3"), False, False, modulation.NONE, None, False)
    yield _kernel(store.Form(torch.bfloat16, True, "nvfp4"), True, False, modulation.NONE, None, False)
    yield _kernel(store.Form(torch.float16), True, True, modulation.Form(torch.float32), None, True)
    yield _kernel(
        store.Form(torch.bfloat16), False, True, modulation.Form(torch.bfloat16, True), "tanh", False
    )
