"""A few rows against packed NVFP4 weights: FLUX's AdaLN linears (kernels/gemv.cu)."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.errors import KernelError
from surgery.ops import launch
from surgery.ops.jit import Kernel
from surgery.ops.operand import Weight
from surgery.ops.registry import define

_BLOCK_ROWS = 16
_RESIDENT_BLOCKS = 9  # as many as an SM has registers for
_SHARED_BYTES = 90 * 1024  # for x; every supported GPU has 99 KB


def _reference(
    x: Tensor,
    codes: Tensor,
    block_scales: Tensor,
    input_scale: Tensor | None,
    alpha: Tensor,
    bias: Tensor | None,
    offset: Tensor | None,
    silu: bool,
    out: Tensor,
) -> None:
    values = (F.silu(x.float()).to(x.dtype) if silu else x).float()
    if input_scale is not None:
        packed, scales = formats.quantize_nvfp4(values, formats.from_bits(input_scale))
        values = formats.decode_nvfp4(packed, formats.swizzle(scales))
    y = values @ formats.decode_nvfp4(codes, block_scales)[:, : x.shape[1]].T
    y = y * formats.from_bits(alpha).repeat_interleave(len(codes) // len(alpha))
    if bias is not None:
        y = y + bias
    out.copy_(y if offset is None else y + formats.from_bits(offset).flatten())


@functools.cache
def _kernel(width: int, batch: int, dtype: torch.dtype, silu: bool, quantize: bool, room: int = 0) -> Kernel:
    pitch = 2 * (formats.round_up(width, 128) + 8)
    samples = min(batch, _SHARED_BYTES // pitch)
    if width % formats.BLOCK or not samples:
        raise KernelError(f"The GEMV takes multiples of 16 under {_SHARED_BYTES // 2} columns, not {width}")
    return Kernel(
        "gemv.cu",
        "gemv",
        threads=128,
        layout="Pq7P5q",
        shared_bytes=max(samples * pitch, room),
        SAMPLES=samples,
        HALF=launch.is_half(dtype),
        SILU=silu,
        QUANTIZE=quantize,
    )


@functools.cache
def _room(blocks: int, device: int) -> int:
    """Shared memory to ask for, so that no SM can take more than its share of the blocks.

    They start as the kernel before drains, and would otherwise crowd onto the SMs that are free first.
    """
    gpu = torch.cuda.get_device_properties(device)
    share = -(-blocks // gpu.multi_processor_count)
    if share >= _RESIDENT_BLOCKS:
        return 0
    return min(gpu.shared_memory_per_multiprocessor // (share + 1), _SHARED_BYTES)


def _launch(
    x: Tensor,
    codes: Tensor,
    block_scales: Tensor,
    input_scale: Tensor | None,
    alpha: Tensor,
    bias: Tensor | None,
    offset: Tensor | None,
    silu: bool,
    out: Tensor,
) -> None:
    (batch, width), rows = x.shape, out.shape[1]
    padded = formats.padded_width(width)
    x = launch.aligned(x)
    launch.require(x, "The codes", codes, (rows, padded // 2), torch.uint8)
    launch.require(x, "The block scales", block_scales, formats.block_scale_shape(rows, width), torch.uint8)
    if bias is not None:
        launch.require(x, "The bias", bias, (rows,), x.dtype)
    if offset is not None and (offset.numel() != rows or offset.get_device() != x.get_device()):
        raise KernelError(f"The offset should have {rows} values on {x.device}")
    blocks, device = -(-rows // _BLOCK_ROWS), x.get_device()
    room = _room(blocks, device)
    kernel = _kernel(width, min(max(batch, 1), 8), x.dtype, silu, input_scale is not None, room)
    launch.load(kernel, device)(
        blocks,
        -(-batch // kernel.defines["SAMPLES"]),
        x.data_ptr(),
        x.stride(0),
        *map(launch.address, (codes, block_scales, input_scale, alpha, offset, bias, out)),
        batch,
        rows,
        width,
        padded,
        rows // alpha.numel(),
    )


_op = define(
    "gemv(Tensor x, Tensor codes, Tensor block_scales, Tensor? input_scale, Tensor alpha, Tensor? bias, "
    "Tensor? offset, bool silu, Tensor(a!) out) -> ()",
    cpu=_reference,
    cuda=_launch,
)


def gemv(x: Tensor, weight: Weight, *, silu: bool, quantize: bool, offset: Tensor | None = None) -> Tensor:
    """`linear(silu(x)) + offset` for `x` `[B, K]`, as FP32 `[B, N]`. `quantize` takes `x` to NVFP4."""
    alpha = weight.alpha if quantize else weight.weight_scale
    if weight.block_scales is None or alpha is None:
        raise ValueError("The GEMV needs NVFP4 weights, and an input scale to quantize with")
    out = x.new_empty((x.shape[0], weight.codes.shape[0]), dtype=torch.float32)
    input_scale = weight.input_scale if quantize else None
    _op(x, weight.codes, weight.block_scales, input_scale, alpha, weight.bias, offset, silu, out)
    return out


def variants() -> Iterator[Kernel]:
    yield _kernel(3072, 1, torch.bfloat16, True, False)
    yield _kernel(3072, 8, torch.float16, True, True)
