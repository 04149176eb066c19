"""LayerNorm or RMSNorm, affine, AdaLN and store in one pass (kernels/norm.cu)."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.cuda.launch import Launched
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import FLOAT, INTEGER, POINTER, Rows, address, rows, structure
from surgery.errors import KernelError
from surgery.ops import modulation, store
from surgery.ops.checks import aligned, require
from surgery.ops.records import SQUASHES, Destination, Modulation, Operand, Store, squashed
from surgery.ops.registry import Op

MAX_WIDTH = 16384  # a block of 1,024 threads holds a row
_RING_BYTES = 48 * 1024


class Norm(NamedTuple):
    """`(normalize(x) x weight + bias) x modulation.row(scale) + modulation.row(shift) + stream`.

    It is rounded once. With a `stream` it ends a residual branch, whose gate is the row `scale`.
    """

    kind: str  # "layer_norm" or "rms_norm"
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None  # only beside a weight
    modulation: Modulation | None = None
    shift: int | None = 0
    scale: int = 0
    weight_offset: int = 0  # is added to the weight
    scale_offset: int = 0  # is added to the scale row
    squash: str | None = None  # what that row then goes through
    stream: Tensor | None = None

    def applied_to(self, x: Tensor) -> Tensor:
        normalize = F.layer_norm if self.kind == "layer_norm" else F.rms_norm
        y = normalize(x.float(), x.shape[-1:], eps=self.eps)
        if self.weight is not None:
            weight = _plus(self.weight.float(), self.weight_offset)
            y = y * weight if self.bias is None else torch.addcmul(self.bias.float(), y, weight)
        if (rows := self.modulation) is not None:
            scale = squashed(self.squash, _plus(rows.row(self.scale), self.scale_offset))
            y = y * scale if self.shift is None else torch.addcmul(rows.row(self.shift), y, scale)
        return (y if self.stream is None else y + self.stream).to(x.dtype)


def _plus(x: Tensor, offset: int) -> Tensor:
    return x + offset if offset else x


def norm(x: Tensor, how: Norm, to: Store) -> Operand:
    """`x` is `[B, S, D]`."""
    out = to.allocate(x, x.shape, x.dtype)
    _op.on(x)(x, how, out)
    return out.operand


def _reference(x: Tensor, how: Norm, out: Destination) -> None:
    store.write_reference(how.applied_to(x), out)


class _Steps(NamedTuple):
    """The kernel's switches."""

    kind: str
    weight: torch.dtype | None = None
    rows: modulation.Form = modulation.NONE
    per_token: bool = False
    shift: bool = True
    weight_offset: int = 0
    scale_offset: int = 0
    squash: str | None = None
    stream: bool = False


@functools.cache
def _kernel(form: store.Form, width: int, steps: _Steps) -> Kernel:
    if width > MAX_WIDTH:
        raise KernelError(f"The norm kernel takes widths up to {MAX_WIDTH}, not {width}")
    threads = formats.round_up(width // formats.BLOCK, 32)
    stages = 2 if 2 * 32 * threads <= _RING_BYTES else 1  # more rows in flight measured slower
    modulates, row = steps.rows.dtype is not None, steps.rows.fields
    inputs = {"x": Rows, "weight": POINTER, "bias": POINTER, "shift": row, "scale": row}
    return Kernel(
        "norm.cu",
        "norm_rows",
        structure("Params", **inputs, tokens=INTEGER, eps=FLOAT, store=store.Fields, stream=Rows),
        threads=threads,
        shared_bytes=stages * 32 * threads,
        **form.macros(),
        **steps.rows.macros(),
        WIDTH=width,
        CENTRE=steps.kind == "layer_norm",
        AFFINE=steps.weight is not None,
        FLOAT_WEIGHT=steps.weight == torch.float32,
        WEIGHT_OFFSET=steps.weight_offset,
        MODULATE=modulates,
        SHIFT=modulates and steps.shift,
        SCALE_OFFSET=steps.scale_offset,
        SQUASH=SQUASHES.index(steps.squash),
        PER_TOKEN=steps.per_token or steps.rows.indexed,
        STREAM=steps.stream,
        STAGES=stages,
        MIN_BLOCKS=max(640 // threads, 1),
    )


def _launch(x: Tensor, how: Norm, out: Destination) -> Launched | None:
    shape, dtype = x.shape, x.dtype
    batch, tokens, width = shape
    store.check(x, out, shape, dtype, sees_rows=True)
    x, stream, (weight, bias) = aligned(x), how.stream, _affine(x, how)
    if stream is not None:
        require(x, "The residual", stream, shape, dtype)
        stream = aligned(stream)
    last = max(how.shift or 0, how.scale)
    adaln = how.modulation and modulation.readable(x, how.modulation, last, shape, dtype)
    shift, scale = modulation.row(adaln, how.shift or 0), modulation.row(adaln, how.scale)
    steps = _Steps(
        how.kind,
        None if weight is None else weight.dtype,
        modulation.form_of(adaln),
        scale.values.token_stride != 0,
        how.shift is not None,
        how.weight_offset,
        how.scale_offset,
        how.squash,
        stream is not None,
    )
    function = _kernel(store.form_of(out, dtype), width, steps).on(x.get_device())
    return function(
        (min(tokens, max(function.resident_blocks // max(batch, 1), 1)), batch, 1),
        x=rows(x),
        weight=address(weight),
        bias=address(bias),
        shift=shift,
        scale=scale,
        tokens=tokens,
        eps=how.eps,
        store=store.fields(out, batch * tokens, width),
        stream=rows(stream),
    )


def _affine(x: Tensor, how: Norm) -> list[Tensor | None]:
    """The weight and the bias, both in the model's dtype or both in FP32."""
    vectors = {"weight": how.weight, "bias": how.bias}
    narrow = all(vector is None or vector.dtype == x.dtype for vector in vectors.values())
    dtype = x.dtype if narrow else torch.float32
    for name, vector in vectors.items():
        if vector is not None:
            vectors[name] = vector = aligned(vector.to(dtype))
            require(x, f"The norm's {name}", vector, x.shape[2:], dtype)
    return list(vectors.values())


_op = Op("norm", _reference, _launch, store.WRITTEN)


def variants() -> Iterator[Kernel]:
    """Specializations that between them take every branch of the source."""
    bf16, fp16, fp32, form = torch.bfloat16, torch.float16, torch.float32, modulation.Form
    yield _kernel(store.Form(bf16, False, "e4m3"), 5120, _Steps("layer_norm", None, form(bf16)))
    yield _kernel(store.Form(bf16, True, "nvfp4"), 3072, _Steps("layer_norm", None, form(fp32)))
    yield _kernel(store.Form(fp16, True, "nvfp4"), 1536, _Steps("layer_norm", fp32, form(fp16), True))
    yield _kernel(store.Form(bf16, False, "e4m3", True), 3072, _Steps("layer_norm", None, form(fp32)))
    picked = _Steps("rms_norm", bf16, form(fp32, True), weight_offset=1, scale_offset=1)
    yield _kernel(store.Form(bf16, False, "e4m3", True), 5376, picked)
    yield _kernel(
        store.Form(bf16), 3840, _Steps("rms_norm", bf16, form(fp32), False, False, 0, 0, "tanh", True)
    )
    yield _kernel(store.Form(fp16), 336, _Steps("rms_norm", fp32))
