"""One GEMM as the GPU back ends see it: its checks, and its operands in a format that tensor cores take.

route      input    weight        multiplied as
fp8        E4M3     either        E4M3; an NVFP4 weight is expanded first
nvfp4      NVFP4    NVFP4         NVFP4, on Blackwell
decoded    codes    either        16 bits, which hold the codes exactly, on a GPU that cannot multiply them
dense      16 bits  either        16 bits
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.checkpoint.descriptors import SWIGLU_RUN
from surgery.errors import KernelError
from surgery.ops import modulation, store
from surgery.ops.checks import aligned, require
from surgery.ops.expand import expand
from surgery.ops.records import Destination, Epilogue, LowRank, Operand, Weight

NATIVE_NVFP4 = (100, 103, 120, 121)  # compute capabilities


class Call(NamedTuple):
    x: Operand
    weight: Weight
    low_rank: LowRank | None
    epilogue: Epilogue
    out: Destination
    dtype: torch.dtype
    most_blocks: int = 2**31  # the self-test allows few, so that each has to take many tiles


class Product(NamedTuple):
    """`w_scale[segment] x x_scale x factor x (x @ w.T) + bias`. Both matrices have 16-byte-aligned rows."""

    operands: str  # "dense" (16 bits), "e4m3" or "nvfp4"
    x: Tensor  # [M, K]; NVFP4 has K/2 bytes a row
    w: Tensor  # [N, K or more]
    w_scale: Tensor | None  # None if it was folded into `w`
    segments: int
    bias: Tensor | None
    x_scale: Tensor | None = None
    factor: float = 1.0
    x_block_scales: Tensor | None = None
    w_block_scales: Tensor | None = None
    token_scales: bool = False  # `x_scale` has a value for each row of `x`
    row_scales: bool = False  # `w_scale` has one for each row of `w`

    def segment(self, index: int) -> "Product":
        """The product for one weight scale, with N padded to a multiple of 16."""
        rows = self.w.shape[0] // self.segments
        start, stop = index * rows, (index + 1) * rows
        w, scales = self.w[start:stop], self.w_block_scales
        bias = None if self.bias is None else self.bias[start:stop]
        if padding := -rows % 16:
            w = F.pad(w, (0, 0, 0, padding))
            bias = None if bias is None else F.pad(bias, (0, padding))
        if scales is not None and rows % formats.TILE_ROWS:
            scales = formats.swizzle(formats.unswizzle(scales)[start:stop])
        elif scales is not None:
            scales = scales[start:stop]
        if self.w_scale is None:
            w_scale = None
        else:
            w_scale = (
                F.pad(self.w_scale, (0, padding)) if self.row_scales else self.w_scale[index : index + 1]
            )
        return self._replace(w=w, w_scale=w_scale, segments=1, bias=bias, w_block_scales=scales)


def route_of(x: Operand, capability: int) -> str:
    if x.block_scales is not None:
        return "nvfp4" if capability in NATIVE_NVFP4 else "decoded"
    return "dense" if x.codes is None else "fp8" if capability >= 89 else "decoded"


def product_of(call: Call, route: str, fold_scale: bool = False, packed: bool = False) -> Product:
    """`fold_scale` multiplies the weight scale into a `dense` route's weights, which rounds them.

    `packed` leaves NVFP4 weights beside E4M3 input for the kernel to expand.
    """
    operand, weight, dtype = call.x, call.weight, call.dtype
    x, w, block_scales, bias = (
        aligned(operand.data.flatten(0, 1)),
        weight.codes,
        weight.block_scales,
        weight.bias,
    )
    if bias is not None and (bias.dtype != dtype or bias.data_ptr() % 16):
        bias = bias.to(dtype, copy=True)
    per_token = operand.token_scales is not None
    x_scale = operand.token_scales if per_token else operand.scale
    product = Product("dense", x, w, weight.scale, weight.segments, bias, row_scales=weight.has_row_scales)

    if route == "dense" and fold_scale:
        w = _dense_weight(weight, dtype, weight.scale[: weight.scales_in_use])
        return Product("dense", x.to(dtype), w, None, 1, bias)
    if route == "dense":
        return product._replace(x=x.to(dtype), w=_dense_weight(weight, dtype, None))
    product = product._replace(x_scale=x_scale, factor=operand.factor, token_scales=per_token)
    if packed:
        factor = operand.factor * formats.EXPANSION_DIVISOR
        return product._replace(operands="e4m3", factor=factor, w_block_scales=block_scales)
    if block_scales is None or operand.block_scales is None:
        if block_scales is not None:
            w = expand(w, block_scales, torch.uint8) if weight.expanded is None else weight.expanded
            product = product._replace(w=w, factor=operand.factor * formats.EXPANSION_DIVISOR)
        if route == "fp8":
            return product._replace(operands="e4m3")
        return product._replace(x=_from_e4m3(x, dtype), w=_from_e4m3(w, dtype))
    if route == "nvfp4":
        return product._replace(
            operands="nvfp4", x_block_scales=operand.block_scales, w_block_scales=block_scales
        )
    return product._replace(x=expand(x, operand.block_scales, dtype), w=expand(w, block_scales, dtype))


def _from_e4m3(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.view(torch.float8_e4m3fn).to(dtype)


def _dense_weight(weight: Weight, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    if weight.block_scales is not None:
        return expand(weight.codes, weight.block_scales, dtype, scale)
    values = _from_e4m3(weight.codes, dtype)
    if scale is not None:
        values.view(scale.numel(), -1).mul_(formats.from_bits(scale)[:, None])
    return values


def check_forms(x: Operand, weight: Weight, epilogue: Epilogue, out: Destination) -> None:
    """Whether the input fits the layer and the epilogue fits the store, on any device."""
    shared = out.dense is None or out.dense.shape[2] != weight.codes.shape[0]
    if epilogue.residual is not None and (epilogue.activation or out.format or shared):
        raise ValueError("a linear with a residual has no activation, and a dense result of its own")
    if epilogue.activation == "swiglu" and weight.codes.shape[0] % (2 * SWIGLU_RUN):
        raise ValueError(f"SwiGLU's halves cannot take turns in runs of {SWIGLU_RUN} in this many rows")
    if x.codes is not None and x.scale is None and x.token_scales is None:
        raise ValueError("quantized input needs its scale")
    if x.block_scales is not None and weight.block_scales is None:
        raise ValueError("an FP8 layer cannot read NVFP4 input")
    width = x.data.shape[2] * (1 if x.block_scales is None else 2)
    if formats.padded_width(width) != weight.depth:
        raise ValueError(f"the input has {width} features, and the weight {weight.depth} with its padding")


def check_weight(weight: Weight) -> None:
    codes, block_scales, scale, bias, _, expanded = weight
    rows, depth = codes.shape[0], weight.depth
    require(codes, "A linear's `scale`", scale, scale.shape[:1], torch.int32)
    if bias is not None:
        require(codes, "A linear's `bias`", bias, (rows,), bias.dtype)
    for name, tensor, shape in (
        ("codes", codes, codes.shape),
        ("block_scales", block_scales, formats.block_scale_shape(rows, depth)),
        ("expanded", expanded, (rows, depth)),
    ):
        if tensor is not None:
            require(codes, f"A linear's `{name}`", tensor, shape, torch.uint8)
            if not tensor.is_contiguous() or tensor.data_ptr() % 16:
                raise KernelError(f"A linear's `{name}` must be contiguous, and start on 16 bytes")
    if not codes.is_cuda or rows % len(scale):
        raise KernelError(
            f"A linear of {rows} rows and {len(scale)} scales on {codes.device} cannot run on a GPU"
        )


def checked(call: Call) -> Call:
    """`call`, with whatever its epilogue reads checked and aligned."""
    x, weight, low_rank, epilogue, out, dtype, _ = call
    check_forms(x, weight, epilogue, out)
    data, columns = x.data, weight.codes.shape[0]
    batch, tokens, depth = data.shape
    if data.get_device() != weight.codes.get_device():
        raise KernelError(f"A linear's weight is on {weight.codes.device}, but its input on {data.device}")
    if depth % formats.BLOCK:
        raise KernelError(f"A linear's input must be padded to a multiple of 16 features, but has {depth}")
    if x.token_scales is not None:
        store.require_token_scales(data, x.token_scales, batch, tokens)
    elif x.codes is not None and x.scale is not None:
        require(data, "The input's scale", x.scale, (1,), torch.int32)
    if x.block_scales is not None:
        needed = formats.block_scale_shape(batch * tokens, 2 * depth)
        require(data, "The input's block scales", x.block_scales, needed, torch.uint8)
    store.check(data, out, (batch, tokens, epilogue.width(columns)), dtype)
    if low_rank is not None:
        require(
            data, "The low-rank input", low_rank.low, (batch, tokens, low_rank.parts * low_rank.rank), dtype
        )
        require(data, "The low-rank weight", low_rank.up, (columns, low_rank.rank), dtype)
        if columns % low_rank.parts or not all(factor.is_contiguous() for factor in low_rank):
            raise KernelError(f"Low-rank factors must be contiguous, and divide {columns} columns evenly")
        low_rank = LowRank(aligned(low_rank.low), aligned(low_rank.up))
    elif epilogue.residual is None:
        return call
    if epilogue.residual is not None:
        residual = modulation.readable_residual(data, epilogue.residual, (batch, tokens, columns), dtype)
        epilogue = Epilogue(epilogue.activation, residual)
    return call._replace(low_rank=low_rank, epilogue=epilogue)
