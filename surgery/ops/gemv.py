"""A few rows against packed weights: AdaLN's linears (kernels/gemv.cu)."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.cuda import driver
from surgery.cuda.launch import Launched
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import INTEGER, POINTER, address, structure
from surgery.errors import KernelError
from surgery.ops.checks import aligned, is_half, require
from surgery.ops.records import Weight
from surgery.ops.registry import Op

_BLOCK_ROWS = 16
_RESIDENT_BLOCKS = 9  # as many as an SM has registers for
_SHARED_BYTES = 90 * 1024  # for x; every supported GPU has 99 KB
_Params = structure(
    "Params",
    x=POINTER,
    x_stride=INTEGER,
    codes=POINTER,
    block_scales=POINTER,
    input_scale=POINTER,
    weight_scale=POINTER,
    offset=POINTER,
    bias=POINTER,
    out=POINTER,
    samples=INTEGER,
    rows=INTEGER,
    width=INTEGER,
    padded_width=INTEGER,
    segment_rows=INTEGER,
)


def gemv(
    x: Tensor, weight: Weight, *, silu: bool, input_scale: Tensor | None = None, offset: Tensor | None = None
) -> Tensor:
    """`linear(silu(x)) + offset` for `x` `[B, K]`, as FP32 `[B, N]`. An `input_scale` takes `x` to NVFP4."""
    if weight.block_scales is None and input_scale is not None:
        raise ValueError("an FP8 layer cannot read NVFP4 input")
    out = x.new_empty(x.shape[0], weight.codes.shape[0], dtype=torch.float32)
    _op.on(x)(x, weight, silu, input_scale, offset, out)
    return out


def _reference(
    x: Tensor, weight: Weight, silu: bool, input_scale: Tensor | None, offset: Tensor | None, out: Tensor
) -> None:
    values, scales = (F.silu(x.float()).to(x.dtype) if silu else x).float(), weight.row_scales()
    if input_scale is not None:
        packed, block_scales = formats.quantize_nvfp4(values, formats.from_bits(input_scale))
        values = formats.decode_nvfp4(packed, formats.swizzle(block_scales))
        scales = scales * formats.from_bits(input_scale)
    y = values @ weight.decode()[:, : x.shape[1]].T * scales
    if weight.bias is not None:
        y = y + weight.bias
    out.copy_(y if offset is None else y + formats.from_bits(offset).flatten())


@functools.cache
def _kernel(
    dtype: torch.dtype, width: int, batch: int, fp8: bool, silu: bool, quantize: bool, room: int = 0
) -> Kernel:
    pitch = 2 * (formats.round_up(width, 128) + 8)
    samples = min(batch, _SHARED_BYTES // pitch)
    if width % formats.BLOCK or not samples:
        raise KernelError(f"The GEMV takes multiples of 16 under {_SHARED_BYTES // 2} columns, not {width}")
    return Kernel(
        "gemv.cu",
        "gemv",
        _Params,
        threads=128,
        shared_bytes=max(samples * pitch, room),
        SAMPLES=samples,
        HALF=is_half(dtype),
        FP8=fp8,
        SILU=silu,
        QUANTIZE=quantize,
    )


@functools.cache
def _room(blocks: int, device: int) -> int:
    """Shared memory to ask for, so that no SM can take more than its share of the blocks.

    They start as the kernel before drains, and would otherwise crowd onto the SMs that are free first.
    """
    gpu = driver.properties(device)
    share = -(-blocks // gpu.multi_processor_count)
    if share >= _RESIDENT_BLOCKS:
        return 0
    return min(gpu.shared_memory_per_multiprocessor // (share + 1), _SHARED_BYTES)


def _launch(
    x: Tensor, weight: Weight, silu: bool, input_scale: Tensor | None, offset: Tensor | None, out: Tensor
) -> Launched | None:
    (batch, width), rows, device = x.shape, out.shape[1], x.get_device()
    x, padded, fp8 = aligned(x), formats.padded_width(width), weight.block_scales is None
    require(x, "The codes", weight.codes, (rows, padded if fp8 else padded // 2), torch.uint8)
    if weight.block_scales is not None:
        require(
            x, "The block scales", weight.block_scales, formats.block_scale_shape(rows, width), torch.uint8
        )
    require(x, "The weight scale", weight.scale, weight.scale.shape[:1], torch.int32)
    if input_scale is not None:
        require(x, "The input scale", input_scale, (1,), torch.int32)
    if weight.bias is not None:
        require(x, "The bias", weight.bias, (rows,), x.dtype)
    if offset is not None and (offset.numel() != rows or offset.get_device() != device):
        raise KernelError(f"The offset should have {rows} values on {x.device}")
    blocks = -(-rows // _BLOCK_ROWS)
    kernel = _kernel(
        x.dtype, width, min(max(batch, 1), 8), fp8, silu, input_scale is not None, _room(blocks, device)
    )
    return kernel.on(device)(
        (blocks, -(-batch // kernel.defines["SAMPLES"]), 1),
        x=x.data_ptr(),
        x_stride=x.stride(0),
        codes=weight.codes.data_ptr(),
        block_scales=address(weight.block_scales),
        input_scale=address(input_scale),
        weight_scale=weight.scale.data_ptr(),
        offset=address(offset),
        bias=address(weight.bias),
        out=out.data_ptr(),
        samples=batch,
        rows=rows,
        width=width,
        padded_width=padded,
        segment_rows=rows // weight.scales_in_use,
    )


_op = Op("gemv", _reference, _launch, ("out",))


def variants() -> Iterator[Kernel]:
    yield _kernel(torch.bfloat16, 3072, 1, False, True, False)
    yield _kernel(torch.float16, 3072, 8, False, True, True)
    yield _kernel(torch.bfloat16, 3072, 2, True, True, False)
