"""QK-norm and RoPE, stored at a token offset as 16-bit values or E4M3 (kernels/qk.cu)."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery import formats
from surgery.cuda.launch import Launched
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import FLOAT, POINTER, Rows, rows, structure
from surgery.errors import KernelError
from surgery.ops.checks import aligned, is_half, require
from surgery.ops.registry import Op

_Params = structure(
    "Params",
    x=Rows,
    value=Rows,
    out=Rows,
    value_out=Rows,
    cos=Rows,
    sin=Rows,
    weight=POINTER,
    scale=POINTER,
    eps=FLOAT,
)


class QKNorm(NamedTuple):
    """RMSNorm over groups as wide as `weight`, then RoPE on adjacent pairs within each head.

    The tables are `[S, head_dim]`, or `[B or 1, S, 1, head_dim]`. With `scales`, the result is E4M3 at
    `scales[scale_index]`, as uint8.
    """

    weight: Tensor
    eps: float
    head_dim: int
    cos: Tensor | None = None
    sin: Tensor | None = None
    scales: Tensor | None = None
    scale_index: int = 0

    def applied_to(self, x: Tensor, first: int = 0) -> Tensor:
        """`x` is `[B, S, H x head_dim]`, and holds the tokens from `first` on."""
        groups = x.unflatten(-1, (-1, self.weight.numel()))
        y = torch.rms_norm(groups, groups.shape[-1:], self.weight.to(x.dtype), self.eps).flatten(-2)
        if self.cos is not None and self.sin is not None:
            shape = (_samples(self.cos, x, self.head_dim, first), -1, 1, self.head_dim)
            cos, sin = (table.reshape(shape)[:, first : first + x.shape[1]] for table in (self.cos, self.sin))
            heads = y.unflatten(-1, (-1, self.head_dim)).float()
            turned = torch.stack([-heads[..., 1::2], heads[..., 0::2]], -1).flatten(-2)
            y = (heads * cos + turned * sin).flatten(-2).to(x.dtype)
        if self.scales is None:
            return y
        scale = formats.from_bits(self.scales)[self.scale_index : self.scale_index + 1]
        return formats.encode_e4m3(y.float() / scale)


def qk_norm(
    x: Tensor,
    how: QKNorm,
    out: Tensor,
    first: int = 0,
    value: Tensor | None = None,
    value_out: Tensor | None = None,
) -> None:
    """Writes `out` from token `first` on. `value` is copied to the same tokens of `value_out`."""
    _op.on(x)(x, how, out, first, value, value_out)


def _samples(table: Tensor, x: Tensor, head_dim: int, first: int) -> int:
    """How many samples have a table of their own: one, or all."""
    shape, (batch, tokens, _) = table.shape, x.shape
    samples, positions, heads, width = (
        (1, shape[0], 1, shape[1]) if len(shape) == 2 else (1, 1, 1, *shape)[-4:]
    )
    if (samples != 1 and samples != batch) or positions < first + tokens or heads != 1 or width != head_dim:
        raise KernelError(
            f"RoPE needs {first + tokens} positions of {head_dim} for 1 or {batch} samples, "
            f"but has {list(shape)}"
        )
    return samples


def _reference(
    x: Tensor, how: QKNorm, out: Tensor, first: int, value: Tensor | None, value_out: Tensor | None
) -> None:
    out[:, first : first + x.shape[1]] = how.applied_to(x, first)
    if value is not None and value_out is not None:
        value_out[:, first : first + x.shape[1]] = value


@functools.cache
def _kernel(
    dtype: torch.dtype, width: int, group: int, head_dim: int, rope: bool, quantize: bool, value: bool
) -> Kernel:
    whole_heads = head_dim % 8 == 0 and width % head_dim == 0
    if not whole_heads or (group != width and (group != head_dim or 256 % group)):
        raise KernelError(
            f"Cannot normalize groups of {group} in {width} columns with heads of {head_dim}: heads must be "
            "a multiple of 8 wide, and a power of two up to 256 if each has its own norm"
        )
    threads = formats.round_up(-(-width // 32), math.lcm(32, head_dim // 8))
    return Kernel(
        "qk.cu",
        "qk_norm",
        _Params,
        threads=threads,
        THREADS=threads,
        WIDTH=width,
        GROUP=group,
        HEAD_DIM=head_dim,
        HALF=is_half(dtype),
        ROPE=rope,
        QUANTIZE=quantize,
        VALUE=value,
    )


def _launch(
    x: Tensor, how: QKNorm, out: Tensor, first: int, value: Tensor | None, value_out: Tensor | None
) -> Launched | None:
    weight, eps, head_dim, cos, sin, scales, scale_index = how
    (batch, tokens, width), dtype, group = x.shape, x.dtype, weight.numel()
    x, weight = aligned(x), aligned(weight if weight.dtype == dtype else weight.to(dtype))
    require(x, "The norm's weight", weight, (group,), dtype)
    optional: dict[str, Any] = {}
    if cos is not None and sin is not None:
        if sin.shape != cos.shape:
            raise KernelError(f"RoPE's tables are {list(cos.shape)} and {list(sin.shape)}")
        samples, cos, sin = _samples(cos, x, head_dim, first), _readable(cos, x), _readable(sin, x)
        start, step = 4 * first * head_dim, cos.numel() // samples if samples > 1 else 0
        optional["cos"] = Rows(cos.data_ptr() + start, step, head_dim)
        optional["sin"] = Rows(sin.data_ptr() + start, step, head_dim)
    if scales is not None:
        require(x, "The scales", scales, (max(len(scales), scale_index + 1),), torch.int32)
        optional["scale"] = scales.data_ptr() + 4 * scale_index
    if value is not None and value_out is not None:
        require(x, "V", value, x.shape, dtype)
        value = aligned(value)
        optional["value"], optional["value_out"] = rows(value), _bytes_from(x, value_out, first, dtype)
    kernel = _kernel(
        dtype, width, group, head_dim, "cos" in optional, "scale" in optional, "value" in optional
    )
    result = _bytes_from(x, out, first, dtype if scales is None else torch.uint8)
    return kernel.on(x.get_device())(
        (tokens, batch, 1), x=rows(x), out=result, weight=weight.data_ptr(), eps=eps, **optional
    )


def _readable(table: Tensor, x: Tensor) -> Tensor:
    if table.dtype != torch.float32 or table.get_device() != x.get_device():
        table = table.to(x.device, torch.float32)
    if table.is_contiguous() and not table.data_ptr() & 15:
        return table
    return table.clone(memory_format=torch.contiguous_format)


def _bytes_from(x: Tensor, out: Tensor, first: int, dtype: torch.dtype) -> Any:
    """`Rows` of `out` from token `first` on, with strides in bytes."""
    (batch, tokens, width), length = x.shape, out.shape[1]
    require(x, "The result", out, (batch, max(length, first + tokens), width), dtype)
    if first < 0 or not out.is_contiguous():
        raise KernelError(f"The result must be contiguous, and its first token {first} not negative")
    size = width * dtype.itemsize
    return Rows(out.data_ptr() + first * size, length * size, size)


_op = Op("qk_norm", _reference, _launch, ("out", "value_out"))


def variants() -> Iterator[Kernel]:
    yield _kernel(torch.bfloat16, 5120, 5120, 128, True, True, False)
    yield _kernel(torch.bfloat16, 3072, 128, 128, True, False, True)
    yield _kernel(torch.float16, 1536, 1536, 128, False, False, False)
