"""Describes tensors to the copy engine of Hopper and Blackwell."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from surgery.cuda import rehearsal
from surgery.cuda.driver import api, checked

# Drivers up to CUDA 13.1 set a bit in the map of a tensor under this size that can make a copy fault.
# CUTLASS and newer Triton clear it too.
_SMALL_BYTES = 2**17
_SWIZZLE_128B = 3
_KEPT_MAPS = 8192


class TensorMap(ctypes.Structure):
    """The 128 bytes that a kernel takes, and what they were made from."""

    _fields_ = (("words", ctypes.c_uint64 * 16),)
    alignment = 64

    address: int
    view: tuple[Any, ...]  # the other arguments of `encode`


@functools.lru_cache(maxsize=_KEPT_MAPS)
def encode(
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    element_size: int = 1,
    swizzle: int = _SWIZZLE_128B,
) -> TensorMap:
    """The map that copies `box` at a time, reading zeros past an edge. Sizes count elements, outermost first.

    It depends on the arguments alone, so a cached one cannot go stale.
    """
    if rehearsal.current.launching:  # a meta tensor's address is a small offset, so no real call finds this
        return TensorMap()
    driver = api()
    # A dimension of one may have any stride in torch, but the driver checks them all.
    span, byte_strides = element_size * shape[-1], []
    for size, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
        byte_strides.append(element_size * stride if size > 1 else -(-span // 16) * 16)
        span += (size - 1) * byte_strides[-1]
    types = driver.CUtensorMapDataType
    result = driver.cuTensorMapEncodeTiled(
        {1: types.CU_TENSOR_MAP_DATA_TYPE_UINT8, 2: types.CU_TENSOR_MAP_DATA_TYPE_UINT16}[element_size],
        len(shape),
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(stride) for stride in byte_strides],
        [driver.cuuint32_t(size) for size in reversed(box)],
        [driver.cuuint32_t(1)] * len(shape),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle(swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    written = checked(result, f"a tensor map of {list(shape)}")
    encoded = TensorMap.from_buffer_copy(ctypes.string_at(written.getPtr(), ctypes.sizeof(TensorMap)))
    if span < _SMALL_BYTES and checked(driver.cuDriverGetVersion(), "reading its version") <= 13010:
        encoded.words[1] &= ~(1 << 21)
    encoded.address, encoded.view = address, (shape, strides, box, element_size, swizzle)
    return encoded


@functools.lru_cache(maxsize=1024)
def mover(view: tuple[Any, ...]) -> Callable[[int], bytes]:
    """The map of one view, as a quick function of its address."""
    return functools.partial(_moved, lambda address: encode(address, *view))


@functools.lru_cache(maxsize=_KEPT_MAPS)
def _moved(encode_at: Callable[[int], TensorMap], address: int) -> bytes:
    """All views share this bound. A function hashes faster than the view that it stands for."""
    return bytes(encode_at(address))
