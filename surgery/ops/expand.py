"""Packed NVFP4 to E4M3 or to 16 bits, for tensor cores that cannot read it (kernels/expand.cu)."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from surgery import formats
from surgery.errors import KernelError
from surgery.ops import launch
from surgery.ops.jit import Kernel
from surgery.ops.registry import define


def _reference(codes: Tensor, block_scales: Tensor, scale: Tensor | None, out: Tensor) -> None:
    values = formats.decode_nvfp4(codes, block_scales)
    if scale is not None:
        values = (values.unflatten(0, (len(scale), -1)) * formats.from_bits(scale)[:, None, None]).flatten(
            0, 1
        )
    out.copy_(formats.encode_e4m3(values / formats.EXPANSION_DIVISOR) if out.dtype == torch.uint8 else values)


@functools.cache
def _kernel(dtype: torch.dtype, scaled: bool) -> Kernel:
    to_e4m3 = dtype == torch.uint8
    half = not to_e4m3 and launch.is_half(dtype)
    return Kernel(
        "expand.cu",
        "expand",
        threads=256,
        layout="4P4q",
        role="guest" if to_e4m3 else None,
        TO_E4M3=to_e4m3,
        HALF=half,
        SCALED=scaled,
    )


def _launch(codes: Tensor, block_scales: Tensor, scale: Tensor | None, out: Tensor) -> None:
    rows, width = out.shape
    shape = formats.block_scale_shape(rows, width)
    launch.require(codes, "The block scales", block_scales, shape, torch.uint8)
    if width % formats.TILE_COLUMNS or not (codes.is_contiguous() and block_scales.is_contiguous()):
        raise KernelError(f"Codes and scales must be contiguous, and K = {width} padded to a multiple of 64")
    segments = 1 if scale is None else len(scale)
    strips = -(-width // (512 if out.dtype == torch.uint8 else 256))
    pointers = (codes.data_ptr(), block_scales.data_ptr(), out.data_ptr(), launch.address(scale))
    function = launch.load(_kernel(out.dtype, scale is not None), codes.get_device())
    function(shape[0] // 32 * strips, 1, *pointers, rows, width, rows // segments, strips)


_op = define(
    "expand(Tensor codes, Tensor block_scales, Tensor? scale, Tensor(a!) out) -> ()",
    cpu=_reference,
    cuda=_launch,
)


def expand(codes: Tensor, block_scales: Tensor, dtype: torch.dtype, *, scale: Tensor | None = None) -> Tensor:
    """`[R, Kp/2]` to `[R, Kp]`: code x block scale, exactly, or for uint8 an eighth of it in E4M3.

    `scale` holds one more factor per segment of rows, for floating results only.
    """
    rows, packed = codes.shape
    if scale is not None and (dtype == torch.uint8 or rows % len(scale)):
        raise ValueError(f"Cannot apply {len(scale)} scales to {rows} rows of {dtype}")
    out = codes.new_empty((rows, 2 * packed), dtype=dtype)
    _op(codes, block_scales, scale, out)
    return out


def variants() -> Iterator[Kernel]:
    yield _kernel(torch.uint8, False)
    yield _kernel(torch.bfloat16, False)
    yield _kernel(torch.float16, True)
