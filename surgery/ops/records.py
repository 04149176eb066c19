"""What flows between the ops. B counts samples, S tokens, K a layer's inputs and N its outputs.

A tensor of scales is int32 and holds FP32 bits. Kp is K padded with zeros to a multiple of 64.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats


class Operand(NamedTuple):
    """An activation `[B, S, K]`: unquantized, quantized, or both.

    Its codes have a static tensor scale, `factor` x `scale`, or else `token_scales` that were computed.
    """

    dense: Tensor | None = None  # [B, S, K] in the model's dtype
    codes: Tensor | None = None  # uint8: [B, S, Kp] of E4M3, or [B, S, Kp/2] of E2M1 pairs
    block_scales: Tensor | None = None  # uint8, swizzled, over B x S rows; NVFP4 only
    scale: Tensor | None = None  # [1]
    factor: float = 1.0
    token_scales: Tensor | None = None  # [B, S]

    @property
    def values(self) -> Tensor:
        """The unquantized form, for a reader that has asked for it."""
        assert self.dense is not None
        return self.dense

    @property
    def data(self) -> Tensor:
        """What a GEMM reads: the codes, if there are any."""
        return self.values if self.codes is None else self.codes

    def scales(self) -> Tensor:
        """The codes' tensor scale in FP32, in a shape that broadcasts against them."""
        if self.token_scales is not None:
            return formats.from_bits(self.token_scales)[..., None]
        assert self.scale is not None
        return formats.from_bits(self.scale) * self.factor


class Destination(NamedTuple):
    """An operand's fields, and the column from which a kernel writes it."""

    dense: Tensor | None = None
    codes: Tensor | None = None
    block_scales: Tensor | None = None
    scale: Tensor | None = None
    factor: float = 1.0
    token_scales: Tensor | None = None
    column: int = 0

    @property
    def operand(self) -> Operand:
        return Operand(*self[:6])

    @property
    def format(self) -> str | None:
        return None if self.codes is None else "e4m3" if self.block_scales is None else "nvfp4"


class Store(NamedTuple):
    """The forms in which a producer is asked to write its result.

    An NVFP4 layer in `fp8` mode has factor 6, which maps the calibrated range to E4M3's. With `into`, the
    result fills the columns from `column` on of an operand that several producers share. The producer of
    its last columns writes the padding. Codes without a `scale` get token scales, which only a producer
    that sees whole rows can compute.
    """

    format: str | None = None  # "nvfp4", "e4m3", or None for no codes
    scale: Tensor | None = None
    factor: float = 1.0
    dense: bool = True
    into: Operand | None = None
    column: int = 0

    def allocate(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Destination:
        """Room for a result of `shape` = `(B, S, K)` on `like`'s device."""
        if self.into is not None:
            return Destination(*self.into, self.column)
        batch, tokens, width = shape
        dense = like.new_empty(batch, tokens, width, dtype=dtype) if self.dense else None
        if self.format is None:
            return Destination(dense)
        padded, scales = formats.padded_width(width), None
        if self.format == "nvfp4":
            padded //= 2
            scales = like.new_empty(formats.block_scale_shape(batch * tokens, width), dtype=torch.uint8)
        codes = like.new_empty(batch, tokens, padded, dtype=torch.uint8)
        if self.scale is None:
            return Destination(
                dense, codes, scales, None, 1.0, like.new_empty(batch, tokens, dtype=torch.int32)
            )
        return Destination(dense, codes, scales, self.scale, self.factor)


DENSE = Store()


# What a gate may go through, numbered as in common.cuh.
SQUASHES = (None, "tanh", "sigmoid", "silu")


def squashed(squash: str | None, gate: Tensor) -> Tensor:
    return gate if squash is None else getattr(F, squash)(gate)


class Modulation(NamedTuple):
    """AdaLN's rows: `values + table`, added in FP32."""

    values: Tensor  # [B, R, D], or [B, S, R, D] per token; FP32 or the model's dtype
    table: Tensor | None = None  # int32 [R, D]
    picks: Tensor | None = None  # integers [B or 1, S]: for each token, one of `values` [B or 1, C, R, D]

    def picked(self, picks: Tensor, choices: int) -> "Modulation":
        """From `values` `[choices x B, R, D]`."""
        return Modulation(torch.unflatten(self.values, 0, (choices, -1)).transpose(0, 1), self.table, picks)

    def row(self, number: int) -> Tensor:
        """FP32 `[B, 1 or S, D]`."""
        row = self.values[..., number, :].float()
        if self.table is not None:
            row = row + formats.from_bits(self.table)[number]
        if self.picks is not None:
            shape = max(len(row), len(self.picks)), -1, row.shape[2]
            return row.expand(shape).gather(1, self.picks.long()[..., None].expand(shape))
        return row if row.ndim == 3 else row.unsqueeze(1)


class Residual(NamedTuple):
    """Adds a result `y` to the stream: `stream + y x squash(modulation.row(gate))`, or a plain sum."""

    stream: Tensor
    modulation: Modulation | None = None
    gate: int = 0
    squash: str | None = None

    def added_to(self, y: Tensor) -> Tensor:
        gated = y if self.modulation is None else y * squashed(self.squash, self.modulation.row(self.gate))
        return (self.stream + gated).to(self.stream.dtype)


class LowRank(NamedTuple):
    """A term `low @ up.T` beside a layer's product. Each of P equal parts of N has its own R of `low`."""

    low: Tensor  # [B, S, P x R], contiguous, in the model's dtype
    up: Tensor  # [N, R], likewise

    @property
    def rank(self) -> int:
        return self.up.shape[1]

    @property
    def parts(self) -> int:
        return self.low.shape[2] // self.rank

    def add_to(self, y: Tensor) -> None:
        """In place, on a contiguous `[B, S, N]`."""
        lows = self.low.flatten(0, 1).to(y.dtype).split(self.rank, 1)
        parts = (y.view(-1, y.shape[2]).chunk(len(lows), 1), lows, self.up.to(y.dtype).chunk(len(lows)))
        for target, low, up in zip(*parts, strict=True):
            target.addmm_(low, up.t())


class Epilogue(NamedTuple):
    """What follows a product, before the store. Each step rounds to the model's dtype."""

    activation: str | None = None  # "gelu" in its tanh form, or "swiglu" on halves that take turns
    residual: Residual | None = None

    def width(self, columns: int) -> int:
        """Of the result, for a product with that many."""
        return columns // 2 if self.activation == "swiglu" else columns


PLAIN = Epilogue()


class Weight(NamedTuple):
    """A packed layer's tensors, as `checkpoint.descriptors.Layer` lists them."""

    codes: Tensor
    block_scales: Tensor | None  # None: the codes are E4M3
    scale: Tensor  # one for each equal segment of the rows, or for each row
    bias: Tensor | None = None
    uniform: bool = True  # the first scale serves all rows
    expanded: Tensor | None = None  # uint8 [N, Kp]: a resident E4M3 expansion of NVFP4 codes

    @property
    def has_row_scales(self) -> bool:
        return not self.uniform and self.scale.shape[0] == self.codes.shape[0]

    @property
    def scales_in_use(self) -> int:
        return 1 if self.uniform else self.scale.shape[0]

    @property
    def segments(self) -> int:
        """The parts that a library has to multiply one by one."""
        return 1 if self.has_row_scales else self.scales_in_use

    @property
    def depth(self) -> int:
        """Kp."""
        return self.codes.shape[1] * (1 if self.block_scales is None else 2)

    def decode(self) -> Tensor:
        """FP32 `[N, Kp]`, without `scale`."""
        if self.block_scales is None:
            return formats.decode_e4m3(self.codes)
        return formats.decode_nvfp4(self.codes, self.block_scales)

    def row_scales(self) -> Tensor:
        """FP32 `[N]`."""
        scales = formats.from_bits(self.scale)[: self.scales_in_use]
        return scales.repeat_interleave(self.codes.shape[0] // self.scales_in_use)
