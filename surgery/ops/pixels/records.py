"""What the decoders' ops take. Pictures and videos alike are contiguous `[B, T, H, W, C]`."""

from typing import NamedTuple

import torch
from torch import Tensor

HISTORY = 2  # the earlier frames that a causal convolution reads


class Sum(NamedTuple):
    """`values + bias + residual`, which is added up by whichever kernel reads it.

    folded: `values` is `[B, T, H/2 + 1, W/2 + 1, 4 C]`, the result of a folded upsampling. Pixel
        `(2i + a, 2j + b)` lies at `(i + a, j + b)`, in the quarter `2a + b` of its channels.
    spread: Unless it is 0, `residual` has half the height and width, and each of its frames serves this many.
        Its channels are repeated until there are enough, and dealt out in turn to those frames, rows and
        columns. Frames that are left over are the first ones.
    padding: Unless it is folded, `values` may have this many channels more, which are not read.
    """

    values: Tensor
    bias: Tensor | None = None  # FP32 [C]
    residual: Tensor | None = None
    folded: bool = False
    spread: int = 0
    padding: int = 0

    @property
    def shape(self) -> torch.Size:
        batch, frames, height, width, channels = self.values.shape
        if self.folded:
            return torch.Size((batch, frames, 2 * height - 2, 2 * width - 2, channels // 4))
        return torch.Size((batch, frames, height, width, channels - self.padding))


class Transform(NamedTuple):
    """What happens to each pixel, in the order of the fields."""

    rms: bool = False  # it is divided by its RMS over the channels
    scale: Tensor | None = None  # FP32 [C], or [B, C]
    shift: Tensor | None = None  # likewise
    silu: bool = False


class GroupNorm(NamedTuple):
    groups: int
    eps: float
    weight: Tensor  # FP32 [C]
    bias: Tensor


class History(NamedTuple):
    """With this, a result starts with `HISTORY` earlier frames."""

    past: Tensor | None  # the latest of them; those before are zeros
    kept: Tensor  # receives the result's last `HISTORY` frames
