"""Packed NVFP4 to E4M3 or to 16 bits, for tensor cores that cannot read it (kernels/expand.cu)."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from surgery import formats
from surgery.cuda.launch import Launched
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import INTEGER, POINTER, address, structure
from surgery.cuda.recording import Prefetch
from surgery.errors import KernelError
from surgery.ops.checks import is_half, require
from surgery.ops.registry import Op

Expansion = structure(
    "Expansion",
    codes=POINTER,
    block_scales=POINTER,
    out=POINTER,
    scale=POINTER,
    rows=INTEGER,
    width=INTEGER,
    segment_rows=INTEGER,
    strips=INTEGER,
)


def expand(codes: Tensor, block_scales: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> Tensor:
    """`[R, Kp/2]` to `[R, Kp]`: code x block scale, exactly, or for uint8 an eighth of it in E4M3.

    `scale` holds one more factor per segment of rows, for floating results only.
    """
    rows, packed = codes.shape
    if scale is not None and (dtype == torch.uint8 or rows % len(scale)):
        raise ValueError(f"Cannot apply {len(scale)} scales to {rows} rows of {dtype}")
    out = codes.new_empty(rows, 2 * packed, dtype=dtype)
    _op.on(codes)(codes, block_scales, scale, out)
    return out


def _reference(codes: Tensor, block_scales: Tensor, scale: Tensor | None, out: Tensor) -> None:
    values = formats.decode_nvfp4(codes, block_scales)
    if scale is not None:
        values = values * formats.from_bits(scale).repeat_interleave(len(values) // len(scale))[:, None]
    out.copy_(formats.encode_e4m3(values / formats.EXPANSION_DIVISOR) if out.dtype == torch.uint8 else values)


@functools.cache
def _kernel(dtype: torch.dtype, scaled: bool) -> Kernel:
    to_e4m3 = dtype == torch.uint8
    return Kernel(
        "expand.cu",
        "expand",
        Expansion,
        threads=256,
        prefetch=Prefetch.EXPANSION if to_e4m3 else None,
        TO_E4M3=to_e4m3,
        HALF=not to_e4m3 and is_half(dtype),
        SCALED=scaled,
    )


def launch(codes: Tensor, block_scales: Tensor, scale: Tensor | None, out: Tensor) -> Launched | None:
    rows, width = out.shape
    shape = formats.block_scale_shape(rows, width)
    require(codes, "The block scales", block_scales, shape, torch.uint8)
    if scale is not None:
        require(codes, "The scales", scale, (len(scale),), torch.int32)
    if width % formats.TILE_COLUMNS or not (codes.is_contiguous() and block_scales.is_contiguous()):
        raise KernelError(f"Codes and scales must be contiguous, and K = {width} padded to a multiple of 64")
    strips = -(-width // (512 if out.dtype == torch.uint8 else 256))
    return _kernel(out.dtype, scale is not None).on(codes.get_device())(
        (shape[0] // 32 * strips, 1, 1),
        codes=codes.data_ptr(),
        block_scales=block_scales.data_ptr(),
        out=out.data_ptr(),
        scale=address(scale),
        rows=rows,
        width=width,
        segment_rows=rows if scale is None else rows // len(scale),
        strips=strips,
    )


_op = Op("expand", _reference, launch, ("out",))


def variants() -> Iterator[Kernel]:
    yield _kernel(torch.uint8, False)
    yield _kernel(torch.bfloat16, False)
    yield _kernel(torch.float16, True)
