"""RoPE's tables as the stock models hand them to their blocks."""

from typing import NamedTuple

import torch
from torch import Tensor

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
