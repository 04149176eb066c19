"""The store that ends every producer (kernels/store.cuh): its reference, its inverse, and its fields."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.cuda.parameters import FLOAT, INTEGER, POINTER, address, structure
from surgery.errors import KernelError
from surgery.ops.checks import is_half, require
from surgery.ops.records import Destination, Operand

# For an op whose `Destination` is called `out`.
WRITTEN = ("out_dense", "out_codes", "out_block_scales", "out_token_scales")
Fields = structure(
    "Store",
    dense=POINTER,
    codes=POINTER,
    block_scales=POINTER,
    scale=POINTER,
    factor=FLOAT,
    rows=INTEGER,
    dense_width=INTEGER,
    padded_width=INTEGER,
    columns=INTEGER,
    first_block=INTEGER,
)


class Form(NamedTuple):
    """What a kernel has to know about its store when it is compiled."""

    dtype: torch.dtype
    dense: bool = True
    format: str | None = None
    token_scales: bool = False

    def macros(self) -> dict[str, Any]:
        format = (None, "e4m3", "nvfp4").index(self.format)
        return {
            "HALF": is_half(self.dtype),
            "DENSE": self.dense,
            "FORMAT": format,
            "TOKEN_SCALES": self.token_scales,
        }


def form_of(out: Destination, dtype: torch.dtype) -> Form:
    return Form(dtype, out.dense is not None, out.format, out.token_scales is not None)


def write_reference(values: Tensor, out: Destination) -> None:
    """Writes `values` `[B, S, K]`, which are in the model's dtype already."""
    column, width = out.column, values.shape[-1]
    if out.dense is not None:
        out.dense[..., column : column + width] = values
    if out.codes is None:
        return
    if out.token_scales is not None and out.format is not None:
        out.token_scales.copy_(formats.to_bits(formats.token_scales(values, out.format)))
    tensor_scale = out.operand.scales()
    end = _last_column(column + width, out.codes.shape[-1] * (1 if out.block_scales is None else 2))
    values = F.pad(values.float(), (0, end - column - width))
    if out.block_scales is None:
        out.codes[..., column:end] = formats.encode_e4m3(values / tensor_scale)
        return
    packed, scales = formats.quantize_nvfp4(values, tensor_scale)
    out.codes[..., column // 2 : end // 2] = packed
    scales = scales.flatten(0, 1)
    linear = formats.unswizzle(out.block_scales).clone()
    blocks = slice(column // formats.BLOCK, end // formats.BLOCK)
    linear[:, blocks] = F.pad(scales, (0, 0, 0, len(linear) - len(scales)))
    out.block_scales.copy_(formats.swizzle(linear))


def decode(x: Operand) -> Tensor:
    """The codes' FP32 values `[B, S, Kp]`, without the tensor scale."""
    assert x.codes is not None
    if x.block_scales is None:
        return formats.decode_e4m3(x.codes)
    return formats.decode_nvfp4(x.codes.flatten(0, 1), x.block_scales).unflatten(0, x.codes.shape[:2])


def dequantize(x: Operand, width: int) -> Tensor:
    """The FP32 `[B, S, width]` that a GEMM would read."""
    if x.codes is None:
        return x.values.float()
    return decode(x)[..., :width] * x.scales()


def check(
    like: Tensor, out: Destination, shape: tuple[int, ...], dtype: torch.dtype, sees_rows: bool = False
) -> None:
    """Whether `out` has room for a result of `shape` and `dtype`, on `like`'s device."""
    batch, tokens, width = shape
    dense, codes, block_scales, scale, _, token_scales, column = out
    end = column + width
    if dense is not None:
        _require_room(like, dense, (batch, tokens, end), dtype)
    if codes is None:
        return
    _require_room(like, codes, (batch, tokens, end if block_scales is None else end // 2), torch.uint8)
    if token_scales is not None:
        if not sees_rows or column:
            raise KernelError("Only a kernel that sees whole rows can compute their scales")
        require_token_scales(like, token_scales, batch, tokens)
    elif scale is None or scale.get_device() != like.get_device():
        raise KernelError(f"Quantizing on {like.device} needs the layer's input scale on that device")
    if block_scales is not None:
        needed = formats.block_scale_shape(batch * tokens, 2 * codes.shape[2])
        require(like, "The result's block scales", block_scales, needed, torch.uint8)


def require_token_scales(like: Tensor, scales: Tensor, batch: int, tokens: int) -> None:
    require(like, "The token scales", scales, (batch, tokens), torch.int32)
    if not scales.is_contiguous():
        raise KernelError("The token scales must be contiguous")


def fields(out: Destination, rows: int, width: int) -> Any:
    """For a checked `out`, and a result of `rows` = B x S rows."""
    dense, codes, block_scales, scale, factor, token_scales, column = out
    if (width | column) % formats.BLOCK:
        raise KernelError(f"Width {width} and column {column} must be multiples of {formats.BLOCK}")
    store = Fields(factor=factor, rows=rows, columns=width, first_block=column // formats.BLOCK)
    if dense is not None:
        store.dense, store.dense_width = dense.data_ptr() + 2 * column, dense.shape[2]
    if codes is not None:
        per_byte = 1
        if block_scales is not None:
            per_byte, store.block_scales = 2, block_scales.data_ptr()
        store.codes, store.scale = (
            codes.data_ptr() + column // per_byte,
            address(scale if token_scales is None else token_scales),
        )
        store.padded_width = padded_width = per_byte * codes.shape[2]
        store.columns = _last_column(column + width, padded_width) - column
    return store


def owes_padding(out: Destination, width: int) -> bool:
    """Whether the producer of these `width` columns also has to write zeros after them."""
    if out.codes is None:
        return False
    end = out.column + width
    return _last_column(end, out.codes.shape[-1] * (1 if out.block_scales is None else 2)) != end


def _last_column(end: int, padded_width: int) -> int:
    return padded_width if padded_width - end < formats.TILE_COLUMNS else end


def _require_room(like: Tensor, part: Tensor, shape: tuple[int, int, int], dtype: torch.dtype) -> None:
    batch, tokens, width = shape
    require(like, "The result", part, (batch, tokens, max(width, part.shape[-1])), dtype)
    if not part.is_contiguous():
        raise KernelError("The result must be contiguous")
