"""The convolutions, linears and attention of one decode, on `[B, T, H, W, C]`.

cuDNN reads and writes that layout as it lies, provided that the filters are channels-last too. It pads
symmetrically for free. PyTorch would add a convolution's bias in a pass of its own, so none is given one.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.decoders.activation import Activation
from surgery.ops.checks import aligned

CHANNEL_MULTIPLE = 8  # with fewer, cuDNN pads a copy of the tensor or leaves the tensor cores
# Wider 3D convolutions get a multiple of this many filters. For 96, cuDNN picks tiles that are only 32 wide.
WIDE_MULTIPLE = 64


class Run:
    """It reads the stock weights afresh, so they may change between decodes, and rest anywhere."""

    def __init__(self, dtype: torch.dtype, chunks: int) -> None:
        self.dtype, self.chunks = dtype, chunks  # how often the decoder is called for one video or tile
        self._filters: dict[tuple, Tensor] = {}
        self._room = self._taken = 0

    def enter(self, z: Tensor) -> Tensor:
        """From `[B, C, T, H, W]`."""
        return z.permute(0, 2, 3, 4, 1).to(self.dtype, memory_format=torch.contiguous_format, copy=True)

    def leave(self, x: Activation, conv: Any) -> Tensor:
        """The last convolution's result as `[B, C, T, H, W]`, in the VAE's dtype."""
        values = x.terms.values[..., : conv.out_channels].permute(0, 4, 1, 2, 3)
        return torch.add(values, conv.bias.view(-1, 1, 1, 1), out=conv.bias.new_empty(values.shape))

    def convolve(self, x: Tensor, conv: Any, last: bool = False) -> Activation:
        """Of a causal convolution, `x` holds the earlier frames too, or else it is a video's first frame."""
        padding = [size // 2 for size in conv.kernel_size[-2:]]
        multiple = CHANNEL_MULTIPLE if last else 1
        if conv.weight.ndim == 5 and x.shape[1] > 1:
            multiple = WIDE_MULTIPLE if conv.out_channels > WIDE_MULTIPLE else multiple
            filters = self._prepared(conv, x, _all_taps, multiple).permute(0, 4, 1, 2, 3)
            y = F.conv3d(x.permute(0, 4, 1, 2, 3), filters, padding=[0, *padding]).permute(0, 2, 3, 4, 1)
        else:
            y = _each_frame(x, self._prepared(conv, x, _last_tap, multiple), padding)
        return Activation(y.contiguous(), vector(conv.bias), padding=y.shape[4] - conv.out_channels)

    def upsample(self, x: Tensor, conv: Any) -> Activation:
        """Doubling the pixels and a 3x3 convolution, as four 2x2 ones without doubling: 4/9 of the work."""
        y = _each_frame(x, self._prepared(conv, x, _folded), [1, 1])
        return Activation(y.contiguous(), vector(conv.bias), folded=True)

    def linear(self, x: Tensor, layer: Any) -> Tensor:
        """A linear or a 1x1 convolution. cuBLAS adds the bias on the way."""
        return F.linear(x, layer.weight.flatten(1).to(self.dtype), layer.bias.to(self.dtype))

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """With one head, among the pixels of each frame."""
        query, key, value = (each.flatten(2, 3).flatten(0, 1).unsqueeze(1) for each in (q, k, v))
        return F.scaled_dot_product_attention(query, key, value).reshape(q.shape)

    def _prepared(
        self, conv: Any, x: Tensor, arrange: Callable[[Tensor], Tensor], multiple: int = 1
    ) -> Tensor:
        """Kept for later chunks, up to the largest input's size: that is memory which fusing has saved."""
        if (filters := self._filters.get((conv, arrange))) is None:
            filters = arrange(conv.weight).to(self.dtype, memory_format=torch.contiguous_format, copy=True)
            if missing := -len(filters) % multiple:
                filters = F.pad(filters, (0, 0) * (filters.ndim - 1) + (0, missing))
            self._room = max(self._room, x.numel())
            recurs = self.chunks > 1 and arrange is not _last_tap
            if recurs and self._taken + filters.numel() <= self._room:
                self._filters[conv, arrange] = filters
                self._taken += filters.numel()
        return filters


def vector(parameter: Tensor) -> Tensor:
    """A bias or a gain, as the kernels take it."""
    return aligned(parameter.flatten().float())


def _each_frame(x: Tensor, filters: Tensor, padding: list[int]) -> Tensor:
    y = F.conv2d(x.flatten(0, 1).permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2), padding=padding)
    return y.permute(0, 2, 3, 1).unflatten(0, x.shape[:2])


def _all_taps(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1)


def _last_tap(weight: Tensor) -> Tensor:
    """In time, if there are several. Before a first frame, the others would meet only zeros."""
    return (weight[:, :, -1] if weight.ndim == 5 else weight).movedim(1, -1)


def _folded(weight: Tensor) -> Tensor:
    """`[4 out, 2, 2, in]`: a quarter for each parity of the row and the column that a filter computes.

    Along an axis, the taps (u, v, w) meet a doubled signal as (u, v + w) or as (u + v, w). Those are the even
    and the odd entries of the sums of neighbours, (u, u + v, v + w, w).
    """
    sums = F.avg_pool2d(weight.float(), 2, stride=1, padding=1, divisor_override=1)
    return sums.unflatten(3, (2, 2)).unflatten(2, (2, 2)).permute(3, 5, 0, 2, 4, 1).flatten(0, 2)
