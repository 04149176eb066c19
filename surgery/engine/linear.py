"""A linear bound to its kernels for one precision: packed, exact, or some module that has to be called."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.engine.precision import Precision
from surgery.engine.weights import PackedWeights
from surgery.ops import gemm
from surgery.ops.activation import activation
from surgery.ops.gemv import gemv
from surgery.ops.quantize_tokens import quantize_tokens
from surgery.ops.records import DENSE, PLAIN, Epilogue, LowRank, Operand, Store, Weight


class Linear:
    widths: tuple[int, ...] = ()  # of its outputs, if it is several linears merged
    shared: tuple[str, float] | None = None  # the format and factor of its site's codes, if it reads those
    needs_dense = True  # it reads its input unquantized, too
    activation_in_gemm = False

    def __call__(self, x: Operand, epilogue: Epilogue = PLAIN, to: Store = DENSE) -> Operand:
        """`[B, S, K]` to `[B, S, N]`."""
        raise NotImplementedError

    def modulate(self, x: Tensor, table: Tensor | None, silu: bool) -> Tensor:
        """AdaLN's `linear(silu(x)) + table`, from `[B, K]` to FP32 `[B, N]`."""
        return _plus_table(self(Operand((F.silu(x) if silu else x)[None])).values[0], table)

    def describe(self) -> str:
        raise NotImplementedError


def finish(y: Tensor, epilogue: Epilogue, to: Store) -> Operand:
    """Runs an epilogue and a store on a result that is in memory already."""
    plain = epilogue.activation is None and epilogue.residual is None
    if to.format is not None and to.scale is None:
        return quantize_tokens(y if plain else activation(y, DENSE, epilogue).values, to.format)
    if not plain or to.into is not None:
        return activation(y, to, epilogue)
    if to.format is None:
        return Operand(y)
    return Operand(y, *activation(y, Store(to.format, to.scale, to.factor, dense=False))[1:])


def _plus_table(y: Tensor, table: Tensor | None) -> Tensor:
    return y.float() if table is None else y + formats.from_bits(table).flatten()


class Called(Linear):
    """A linear that computes itself: an unquantized one, or whatever has been put in a packed one's place."""

    def __init__(
        self, module: Callable[[Tensor], Tensor], description: str, widths: tuple[int, ...] = ()
    ) -> None:
        self.module, self.description, self.widths = module, description, widths

    def __call__(self, x: Operand, epilogue: Epilogue = PLAIN, to: Store = DENSE) -> Operand:
        return finish(self.module(x.values).to(x.values.dtype), epilogue, to)

    def modulate(self, x: Tensor, table: Tensor | None, silu: bool) -> Tensor:
        return _plus_table(self.module(F.silu(x) if silu else x), table)

    def describe(self) -> str:
        return self.description


class Exact(Linear):
    """A packed layer that no kernel takes. It is decoded for each call, and its input is not quantized."""

    def __init__(self, weights: PackedWeights, segment: int | None) -> None:
        self.weights, self.widths, self.segment = weights, weights.widths, segment

    def __call__(self, x: Operand, epilogue: Epilogue = PLAIN, to: Store = DENSE) -> Operand:
        bias = self.weights.tensors["bias"]
        with torch.autocast(x.values.device.type, enabled=False):
            y = F.linear(x.values.float(), self.weights.decode(), None if bias is None else bias.float())
        if self.segment is not None:
            y = self.weights.part(y, self.segment)
        return finish(y.to(x.values.dtype), epilogue, to)

    def describe(self) -> str:
        return f"decoded and multiplied in FP32: {self.weights.exact}"


class Packed(Linear):
    """A packed layer on our GEMM. With `segment`, only that one of the linears that were merged."""

    def __init__(
        self, weights: PackedWeights, precision: Precision, shares: bool, segment: int | None
    ) -> None:
        self.weights, self.segment = weights, segment
        self.widths, self.activation_in_gemm = weights.widths, precision.activation_in_gemm
        self.format, self.factor = weights.input_format(precision.activations)
        widths = weights.widths if segment is None else (weights.widths[segment],)
        self.gemm = gemm.bind(precision.device, precision.dtype, precision.gemm, self.format, widths)
        if shares and self.format is not None:
            self.shared, self.needs_dense = (self.format, self.factor), weights.rank > 0

    def __call__(
        self, x: Operand, epilogue: Epilogue = PLAIN, to: Store = DENSE, low_rank: LowRank | None = None
    ) -> Operand:
        weights = self.weights
        if self.shared is None or x.codes is None:
            x = self.quantize(x.values)
        if weights.rank:
            low = F.linear(x.values[..., : weights.in_features], weights.tensors["low_rank_down"])
            low_rank = LowRank(low, weights.tensors["low_rank_up"])
        weight = (
            weights.current() if self.segment is None else self._segment_of(weights.current(), self.segment)
        )
        if epilogue.activation is None or self.activation_in_gemm:
            return self.gemm(x, weight, epilogue, to, low_rank)
        return activation(self.gemm(x, weight, PLAIN, DENSE, low_rank).values, to, epilogue)

    def quantize(self, x: Tensor) -> Operand:
        """Smooths and quantizes `[B, S, K]` for this layer alone."""
        own, smoothing = self.weights.tensors, self.weights.tensors["smoothing_bits"]
        if padding := -x.shape[2] % formats.BLOCK:
            x, smoothing = (
                F.pad(x, (0, padding)),
                None if smoothing is None else F.pad(smoothing, (0, padding)),
            )
        if self.format is not None and self.weights.calibrated:
            to = Store(self.format, own["input_scale_bits"], self.factor, dense=self.weights.rank > 0)
            return activation(x, to, PLAIN, smoothing)
        if smoothing is not None:
            x = activation(x, DENSE, PLAIN, smoothing).values
        return Operand(x) if self.format is None else quantize_tokens(x, self.format)

    def _segment_of(self, weight: Weight, index: int) -> Weight:
        rows = slice(sum(self.widths[:index]), sum(self.widths[: index + 1]))
        block_scales = weight.block_scales
        if block_scales is not None:  # a tile of them has 128 rows
            whole_tiles = (rows.start | rows.stop) % formats.TILE_ROWS == 0
            block_scales = (
                block_scales[rows] if whole_tiles else formats.swizzle(formats.unswizzle(block_scales)[rows])
            )
        bias, expanded = (None if part is None else part[rows] for part in (weight.bias, weight.expanded))
        scale = weight.scale[rows] if self.weights.row_scales else weight.scale[index : index + 1]
        return Weight(weight.codes[rows], block_scales, scale, bias, not self.weights.row_scales, expanded)

    def describe(self) -> str:
        text = self._precision_and(
            "GEMM" if self.gemm.kernel == "reference" else f"GEMM ({self.gemm.kernel})"
        ) + " after its own quantize kernel" * bool(self.format and not self.shared)
        return text + " + low rank" * bool(self.weights.rank) + self._scale()

    def _scale(self) -> str:
        if self.format is None:
            return ""
        return ", static scale" if self.weights.calibrated else ", run-time scales"

    def _precision_and(self, kernel: str) -> str:
        bits = {"nvfp4": 4, "e4m3": 8, "fp8": 8, None: 16}
        return f"W{bits[self.weights.format]}A{bits[self.format]} {kernel}"


class PackedRows(Packed):
    """An AdaLN linear. The GEMV reads its weights as they are, without expanding them."""

    def __call__(
        self, x: Operand, epilogue: Epilogue = PLAIN, to: Store = DENSE, low_rank: LowRank | None = None
    ) -> Operand:
        y = self.modulate(x.values.flatten(0, 1), None, False)
        return finish(y.to(x.values.dtype).unflatten(0, x.values.shape[:2]), epilogue, to)

    def modulate(self, x: Tensor, table: Tensor | None, silu: bool) -> Tensor:
        weights, own = self.weights, self.weights.tensors
        if silu and (weights.smoothing or weights.rank):
            x, silu = F.silu(x), False
        if weights.smoothing:
            x = (x * formats.from_bits(own["smoothing_bits"])).to(x.dtype)
        input_scale = None if self.format is None else own["input_scale_bits"]
        y = gemv(x, weights.current(), silu=silu, input_scale=input_scale, offset=table)
        return y + F.linear(F.linear(x, own["low_rank_down"]), own["low_rank_up"]) if weights.rank else y

    def describe(self) -> str:
        return self._precision_and("GEMV") + " + low rank" * bool(self.weights.rank) + self._scale()


def bind(
    weights: PackedWeights, precision: Precision, shares: bool = False, segment: int | None = None
) -> Linear:
    """`shares`: its site quantizes for it."""
    if weights.exact:
        return Exact(weights, segment)
    fits_gemv = weights.modulates and weights.input_format(precision.activations)[0] != "e4m3"
    kind = PackedRows if fits_gemv else Packed
    return kind(weights, precision, shares, segment)
