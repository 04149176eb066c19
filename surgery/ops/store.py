"""The store that ends every producer: its reference, its inverse, and its kernel arguments."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.errors import KernelError
from surgery.ops.operand import Operand, Store

LAYOUT = "4Pf4x5q"  # `Store` in store.cuh
NONE, E4M3, NVFP4 = range(3)
Form = tuple[bool, int]  # the DENSE and FORMAT macros


def write_reference(
    values: Tensor,
    dense: Tensor | None,
    codes: Tensor | None,
    block_scales: Tensor | None,
    scale: Tensor | None,
    factor: float,
    column: int,
) -> None:
    """Writes `values` `[B, S, K]`, already in the model's dtype, from `column` on."""
    width = values.shape[-1]
    if dense is not None:
        dense[..., column : column + width] = values
    if codes is None:
        return
    assert scale is not None
    tensor_scale = formats.from_bits(scale) * factor
    padded_width = codes.shape[-1] * (1 if block_scales is None else 2)
    end = _last_column(column + width, padded_width)
    values = F.pad(values.float(), (0, end - column - width))
    if block_scales is None:
        codes[..., column:end] = formats.encode_e4m3(values / tensor_scale)
        return
    packed, scales = formats.quantize_nvfp4(values.flatten(0, 1), tensor_scale)
    codes[..., column // 2 : end // 2] = packed.unflatten(0, codes.shape[:2])
    linear = formats.unswizzle(block_scales).clone()
    blocks = slice(column // formats.BLOCK, end // formats.BLOCK)
    linear[:, blocks] = F.pad(scales, (0, 0, 0, len(linear) - len(scales)))
    block_scales.copy_(formats.swizzle(linear))


def dequantize(operand: Operand, store: Store, width: int) -> Tensor:
    """The FP32 `[B, S, width]` that a GEMM would read: the codes' values if there are any."""
    if operand.codes is None:
        assert operand.dense is not None
        return operand.dense.float()
    assert store.scale is not None
    if operand.block_scales is None:
        values = formats.decode_e4m3(operand.codes)
    else:
        values = formats.decode_nvfp4(operand.codes.flatten(0, 1), operand.block_scales)
        values = values.unflatten(0, operand.codes.shape[:2])
    return values[..., :width] * (formats.from_bits(store.scale) * store.factor)


def arguments(
    x: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    dense: Tensor | None,
    codes: Tensor | None,
    block_scales: Tensor | None,
    scale: Tensor | None,
    factor: float,
    column: int,
) -> tuple[Form, tuple[float, ...]]:
    """The macros and the `Store` fields for a result of `shape` and `dtype` on `x`'s device."""
    batch, tokens, width = shape
    if (width | column) % formats.BLOCK:
        raise KernelError(f"Width {width} and column {column} must be multiples of {formats.BLOCK}")
    end = columns = column + width
    dense_at = codes_at = scales_at = scale_at = dense_width = padded_width = 0
    format = NONE
    if dense is not None:
        dense_width = _operand_width(dense, shape, dtype, end)
        dense_at = dense.data_ptr() + 2 * column
    if codes is not None:
        if scale is None or scale.get_device() != x.get_device():
            raise KernelError(f"Quantizing on {x.device} needs the layer's input scale on that device")
        scale_at = scale.data_ptr()
        if block_scales is None:
            format, padded_width = E4M3, _operand_width(codes, shape, torch.uint8, end)
            codes_at = codes.data_ptr() + column
        else:
            format, padded_width = NVFP4, 2 * _operand_width(codes, shape, torch.uint8, end // 2)
            codes_at, scales_at = codes.data_ptr() + column // 2, block_scales.data_ptr()
        columns = _last_column(end, padded_width)
    pointers = (dense_at, codes_at, scales_at, scale_at)
    sizes = (batch * tokens, dense_width, padded_width, columns - column, column // formats.BLOCK)
    return (dense is not None, format), (*pointers, factor, *sizes)


def forms() -> Iterator[Form]:
    """One of each kind of store, for compile checks."""
    yield from ((True, NONE), (False, E4M3), (True, NVFP4))


def _last_column(end: int, padded_width: int) -> int:
    return padded_width if padded_width - end < formats.TILE_COLUMNS else end


def _operand_width(part: Tensor, like: tuple[int, ...], dtype: torch.dtype, needed: int) -> int:
    batch, tokens, width = part.shape
    if (
        batch != like[0]
        or tokens != like[1]
        or width < needed
        or part.dtype != dtype
        or not part.is_contiguous()
    ):
        raise KernelError(
            f"Cannot store {list(like)} up to column {needed} in {part.dtype} {list(part.shape)}: "
            f"it must be contiguous {dtype} with the same rows"
        )
    return width
