"""RoPE's tables as the stock models hand them to their blocks."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from surgery.engine.guard import is_patched

Rope = tuple[Tensor, Tensor]  # cos and sin, for neighbouring columns of whole heads


class Rotation(NamedTuple):
    """Any other layout. The fields are those of `QKNorm`."""

    cos: Tensor | None
    sin: Tensor | None
    rope: str = "pairs"
    turned: int = 0
    origin: int = 0


class TwoStreams(NamedTuple):
    """For a joint attention whose streams each have tables of their own."""

    first: Rotation
    second: Rotation


AnyRope = Rope | Rotation | TwoStreams | None


def of_complex(turns: Tensor) -> Rotation:
    """`turns` is `[S, head_dim / 2]`, or has one such table for each sample."""
    table = torch.view_as_real(turns).flatten(-2)
    return Rotation(table if table.ndim == 2 else table.unsqueeze(2), None, "complex")


def in_halves(cos: Tensor, sin: Tensor) -> Rotation:
    """The tables may be narrower than a head, whose other columns then stay."""
    return Rotation(cos, sin, "halves", cos.shape[-1])


def rotation_of(rope: AnyRope, first: int) -> tuple:
    """The fields of `Rotation`, for the part that starts at token `first`."""
    if rope is None or type(rope) is Rotation:
        return rope or (None, None, "pairs", 0, 0)
    if type(rope) is TwoStreams:
        return (*(rope.second if first else rope.first)[:4], first)
    cos, sin = rope  # type: ignore[misc]
    return cos, sin, "pairs", 0, 0


class RopeTables(nn.Module):
    """A mixin for tables over several axes: 7 operations for the stock 45, while the GPU waits."""

    theta: float
    axes_dim: list[int]

    def forward(self, ids: Tensor) -> Rope:
        if torch.compiler.is_compiling() or ids.shape[1:] != (len(self.axes_dim),) or is_patched(type(self)):
            return super().forward(ids)
        axes, frequencies = _rope_columns(self.theta, tuple(self.axes_dim), ids.device)
        angles = ids.float().index_select(1, axes) * frequencies
        return angles.cos().float(), angles.sin().float()


@functools.cache  # never freed, so a graph may keep their addresses
def _rope_columns(theta: float, widths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each column's axis and frequency."""
    axes = torch.tensor([axis for axis, width in enumerate(widths) for _ in range(width)], device=device)
    frequencies = [1 / theta ** (column // 2 * 2 / width) for width in widths for column in range(width)]
    return axes, torch.tensor(frequencies, dtype=torch.float64, device=device)
