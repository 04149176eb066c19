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
from surgery.ops.records import Destination, Modulation, Operand, Store
from surgery.ops.registry import Op

MAX_WIDTH = 16384  # a block of 1,024 threads holds a row
_RING_BYTES = 48 * 1024
_Params = structure(
    "Params",
    x=Rows,
    weight=POINTER,
    bias=POINTER,
    shift=modulation.Row,
    scale=modulation.Row,
    tokens=INTEGER,
    eps=FLOAT,
    store=store.Fields,
)


class Norm(NamedTuple):
    """`(normalize(x) x weight + bias) x modulation.row(scale) + modulation.row(shift)`, rounded once."""

    kind: str  # "layer_norm" or "rms_norm"
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None  # only beside a weight
    modulation: Modulation | None = None
    shift: int = 0
    scale: int = 0

    def applied_to(self, x: Tensor) -> Tensor:
        normalize = F.layer_norm if self.kind == "layer_norm" else F.rms_norm
        y = normalize(x.float(), x.shape[-1:], eps=self.eps)
        if self.weight is not None:
            weight = self.weight.float()
            y = y * weight if self.bias is None else torch.addcmul(self.bias.float(), y, weight)
        if self.modulation is not None:
            y = torch.addcmul(self.modulation.row(self.shift), y, self.modulation.row(self.scale))
        return y.to(x.dtype)


def norm(x: Tensor, how: Norm, to: Store) -> Operand:
    """`x` is `[B, S, D]`."""
    out = to.allocate(x, x.shape, x.dtype)
    _op.on(x)(x, how, out)
    return out.operand


def _reference(x: Tensor, how: Norm, out: Destination) -> None:
    store.write_reference(how.applied_to(x), out)


@functools.cache
def _kernel(
    form: store.Form, width: int, kind: str, affine: bool, modulated: torch.dtype | None, per_token: bool
) -> Kernel:
    if width > MAX_WIDTH:
        raise KernelError(f"The norm kernel takes widths up to {MAX_WIDTH}, not {width}")
    threads = formats.round_up(width // formats.BLOCK, 32)
    stages = 2 if 2 * 32 * threads <= _RING_BYTES else 1  # more rows in flight measured slower
    return Kernel(
        "norm.cu",
        "norm_rows",
        _Params,
        threads=threads,
        shared_bytes=stages * 32 * threads,
        **form.macros(),
        WIDTH=width,
        CENTRE=kind == "layer_norm",
        AFFINE=affine,
        MODULATE=modulated is not None,
        FLOAT_MODULATION=modulated == torch.float32,
        PER_TOKEN=per_token,
        STAGES=stages,
        MIN_BLOCKS=max(640 // threads, 1),
    )


def _launch(x: Tensor, how: Norm, out: Destination) -> Launched | None:
    shape, dtype = x.shape, x.dtype
    batch, tokens, width = shape
    store.check(x, out, shape, dtype, sees_rows=True)
    x, weight, bias = aligned(x), _vector(x, "weight", how.weight), _vector(x, "bias", how.bias)
    adaln = how.modulation and modulation.readable(x, how.modulation, max(how.shift, how.scale), shape, dtype)
    shift, scale = modulation.row(adaln, how.shift), modulation.row(adaln, how.scale)
    features = (how.kind, weight is not None, modulation.dtype_of(adaln), shift.values.token_stride != 0)
    function = _kernel(store.form_of(out, dtype), width, *features).on(x.get_device())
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
    )


def _vector(x: Tensor, name: str, vector: Tensor | None) -> Tensor | None:
    if vector is None:
        return None
    vector = aligned(vector.float())
    require(x, f"The norm's {name}", vector, x.shape[2:], torch.float32)
    return vector


_op = Op("norm", _reference, _launch, store.WRITTEN)


def variants() -> Iterator[Kernel]:
    """Specializations that between them take every branch of the source."""
    yield _kernel(store.Form(torch.bfloat16, False, "e4m3"), 5120, "layer_norm", False, torch.bfloat16, False)
    yield _kernel(store.Form(torch.bfloat16, True, "nvfp4"), 3072, "layer_norm", False, torch.float32, False)
    yield _kernel(store.Form(torch.float16, True, "nvfp4"), 1536, "layer_norm", True, torch.float16, True)
    yield _kernel(
        store.Form(torch.bfloat16, False, "e4m3", True), 3072, "layer_norm", False, torch.float32, False
    )
    yield _kernel(store.Form(torch.float16), 336, "rms_norm", True, None, False)
