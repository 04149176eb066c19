"""Everything between two convolutions of a decoder, as two ops (`triton_kernels`).

Both read a `Sum`, compute in FP32, and round once. Given a `total`, they also store the sum itself there.
That may be the sum's own `values`, if they have its shape.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.cuda.launch import Launched
from surgery.ops.pixels.records import HISTORY, GroupNorm, History, Sum, Transform
from surgery.ops.registry import Op


def transform(x: Sum, how: Transform, total: Tensor | None = None) -> Tensor:
    """In FP16, a pixel whose RMS is needed and is subnormal becomes NaN, like one that has overflowed."""
    out = x.values.new_empty(x.shape)
    _transform.on(out)(x, how, total, None, out)
    return out


def transform_after(
    past: Tensor | None, x: Sum, how: Transform, total: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`transform`, behind the frames that came before: a causal convolution's input, and the next `past`."""
    batch, frames, *frame = x.shape
    out, kept = (x.values.new_empty((batch, count, *frame)) for count in (HISTORY + frames, HISTORY))
    _transform.on(out)(x, how, total, History(past, kept), out)
    return out, kept


def group_statistics(x: Sum, norm: GroupNorm, total: Tensor | None = None) -> Transform:
    """The scale and shift to which `norm` amounts for `x`, whose samples are single frames."""
    scale, shift = (norm.weight.new_empty((x.shape[0], x.shape[4])) for _ in range(2))
    _group_statistics.on(scale)(x, norm, total, scale, shift)
    return Transform(scale=scale, shift=shift)


def _added(x: Sum, total: Tensor | None) -> Tensor:
    values = _unfolded(x) if x.folded else x.values[..., : x.shape[4]].to(torch.float32, copy=True)
    if x.bias is not None:
        values += x.bias
    if x.residual is not None:
        values += _spread(x.residual, x.spread, x.shape) if x.spread else x.residual
    if total is not None:
        total.copy_(values)
    return values


def _unfolded(x: Sum) -> Tensor:
    values = x.values.new_empty(x.shape, dtype=torch.float32)
    height, width = x.shape[2] // 2, x.shape[3] // 2
    for phase, quarter in enumerate(x.values.chunk(4, -1)):
        a, b = divmod(phase, 2)
        values[:, :, a::2, b::2] = quarter[:, :, a : a + height, b : b + width]
    return values


def _spread(residual: Tensor, spread: int, shape: torch.Size) -> Tensor:
    batch, frames, height, width, channels = shape
    repeated = residual.repeat_interleave(4 * spread * channels // residual.shape[4], -1)
    dealt = repeated.unflatten(4, (channels, spread, 2, 2)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return dealt.reshape(batch, -1, height, width, channels)[:, -frames:]


def _transform_reference(
    x: Sum, how: Transform, total: Tensor | None, history: History | None, out: Tensor
) -> None:
    values, channels = _added(x, total), x.shape[4]
    if how.rms:
        lost = values.square().mean(-1, keepdim=True) < torch.finfo(torch.float16).tiny ** 2
        values = F.normalize(values, dim=-1) * channels**0.5
        values.masked_fill_(lost & (out.dtype == torch.float16), torch.nan)
    if how.scale is not None:
        values *= how.scale.view(-1, 1, 1, 1, channels)
    if how.shift is not None:
        values += how.shift.view(-1, 1, 1, 1, channels)
    out[:, -x.shape[1] :] = F.silu(values) if how.silu else values
    if history is not None:
        out[:, :HISTORY] = 0
        if history.past is not None:
            out[:, HISTORY - history.past.shape[1] : HISTORY] = history.past
        history.kept.copy_(out[:, -HISTORY:])


def _group_statistics_reference(
    x: Sum, norm: GroupNorm, total: Tensor | None, scale: Tensor, shift: Tensor
) -> None:
    grouped = _added(x, total).flatten(1, 3).unflatten(2, (norm.groups, -1)).double()
    variance, mean = (
        each.repeat_interleave(grouped.shape[3], 1) for each in torch.var_mean(grouped, (1, 3), correction=0)
    )
    scale.copy_(norm.weight * torch.rsqrt(variance + norm.eps))
    shift.copy_(norm.bias - mean * scale)


def _launch_transform(*arguments: Any) -> Launched | None:
    from surgery.ops.pixels import triton  # a CPU build of torch has no Triton

    return triton.transform(*arguments)


def _launch_group_statistics(*arguments: Any) -> None:
    from surgery.ops.pixels import triton

    triton.group_statistics(*arguments)


_transform = Op("transform_pixels", _transform_reference, _launch_transform, ("total", "history_kept", "out"))
_group_statistics = Op(
    "group_statistics", _group_statistics_reference, _launch_group_statistics, ("total", "scale", "shift")
)
