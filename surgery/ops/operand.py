"""What flows between the ops: a GEMM's input, how a producer stores it, and AdaLN's rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from surgery import formats


class Operand(NamedTuple):
    """An activation `[B, S, K]`: unquantized, quantized, or both. Kp is K padded with zeros to 64."""

    dense: Tensor | None = None  # [B, S, K] in the model's dtype
    codes: Tensor | None = None  # uint8: [B, S, Kp] of E4M3, or [B, S, Kp/2] of E2M1 pairs
    block_scales: Tensor | None = None  # uint8, swizzled, over B x S rows; NVFP4 only


class Store(NamedTuple):
    """The forms in which a producer writes its result.

    The tensor scale is `factor` x `scale`. An NVFP4 layer in `fp8` mode has factor 6, which maps
    the calibrated range to E4M3's. With `into`, the result fills the columns from `column` on of
    an operand made by `allocate`; the producer of the last columns writes the padding.
    """

    format: str | None = None  # "nvfp4", "e4m3", or None for no codes
    scale: Tensor | None = None  # int32 [1]
    factor: float = 1.0
    dense: bool = True
    into: Operand | None = None
    column: int = 0

    def allocate(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Operand:
        """An unwritten operand of `shape` = `(B, S, K)` on `like`'s device; `into`, if there is one."""
        if self.into is not None:
            return self.into
        dense = like.new_empty(shape, dtype=dtype) if self.dense else None
        if self.format is None:
            return Operand(dense)
        batch, tokens, width = shape
        padded = formats.padded_width(width)
        if self.format == "e4m3":
            return Operand(dense, like.new_empty((batch, tokens, padded), dtype=torch.uint8))
        codes = like.new_empty((batch, tokens, padded // 2), dtype=torch.uint8)
        scales = like.new_empty(formats.block_scale_shape(batch * tokens, width), dtype=torch.uint8)
        return Operand(dense, codes, scales)


DENSE = Store()


class Modulation(NamedTuple):
    """AdaLN's rows: `values + table`, added in FP32. Scale rows already hold their `1 +`."""

    values: Tensor  # [B, R, D], or [B, S, R, D] per token; FP32 or the model's dtype
    table: Tensor | None = None  # int32 [R, D]

    def row(self, index: int) -> Tensor:
        """FP32 `[B, 1 or S, D]`."""
        row = self.values[..., index, :].float()
        if self.table is not None:
            row = row + formats.from_bits(self.table)[index]
        return row if row.ndim == 3 else row.unsqueeze(1)


class LowRank(NamedTuple):
    """A term `low @ up.T` beside a layer's product. Each of P equal parts of N has its own R of `low`."""

    low: Tensor  # [B, S, P x R], contiguous, in the model's dtype
    up: Tensor  # [N, R], likewise

    def add_to(self, y: Tensor) -> None:
        """In place, on a contiguous `[B, S, N]`."""
        lows = self.low.flatten(0, 1).to(y.dtype).split(self.up.shape[1], 1)
        parts = (y.view(-1, y.shape[2]).chunk(len(lows), 1), lows, self.up.to(y.dtype).chunk(len(lows)))
        for target, low, up in zip(*parts, strict=True):
            target.addmm_(low, up.t())


class Weight(NamedTuple):
    """A packed layer's tensors, as `checkpoint.descriptors.Layer` lists them."""

    codes: Tensor
    block_scales: Tensor | None  # None: the codes are E4M3
    weight_scale: Tensor
    input_scale: Tensor | None
    alpha: Tensor | None
    bias: Tensor | None
    uniform: bool = True
    expanded: Tensor | None = None  # uint8 [N, Kp]: a resident E4M3 expansion of NVFP4 codes
