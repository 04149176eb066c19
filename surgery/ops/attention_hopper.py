"""Launches our 8-bit attention kernel for Hopper (kernels/attention.cu)."""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from surgery.ops import launch
from surgery.ops import store as stores
from surgery.ops.attention_inputs import TILE, Inputs
from surgery.ops.jit import Kernel

_SHARED_BYTES = 200 * 1024
# Pairs of blocks share each K and V tile, halving L2 traffic, but take queries 256 at a time.
_PAIR_FROM_QUERIES = 4096
TUNE = dict(TURNS=1)


@functools.cache
def _kernel(dtype: torch.dtype, form: stores.Form, int8: bool, cluster: int) -> Kernel:
    return Kernel(
        "attention.cu",
        "attention",
        threads=384,
        layout=f"128s128s8q{stores.LAYOUT}48x",
        shared_bytes=_SHARED_BYTES,
        only="sm_90a",
        SHARED_BYTES=_SHARED_BYTES,
        HALF=launch.is_half(dtype),
        DENSE=form[0],
        FORMAT=form[1],
        INT8=int8,
        CLUSTER=cluster,
        **TUNE,
    )


@functools.lru_cache(maxsize=1024)
def _tensor_map(address: int, shape: tuple[int, ...], strides: tuple[int, ...], box_rows: int) -> bytes:
    """Describes `[B, S, K]` bytes to the copy engine, which reads zeros past the last token."""
    from cuda.bindings import driver

    batch, tokens, width = shape
    token_stride = strides[1] if tokens > 1 else width
    result = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        3,
        address,
        [driver.cuuint64_t(size) for size in (width, tokens, batch)],
        [
            driver.cuuint64_t(size)
            for size in (token_stride, strides[0] if batch > 1 else tokens * token_stride)
        ],
        [driver.cuuint32_t(size) for size in (TILE, box_rows, 1)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(launch.checked(result, f"a tensor map of {list(shape)}").getPtr(), 128)


def _map_of(x: Tensor, box_rows: int) -> bytes:
    return _tensor_map(x.data_ptr(), x.shape, x.stride(), box_rows)


def run(inputs: Inputs, int8: bool, dtype: torch.dtype, *store: Any) -> None:
    q, k = inputs.q, inputs.k
    batch, queries, width = q.shape
    heads, cluster = width // TILE, 2 if queries >= _PAIR_FROM_QUERIES else 1
    form, fields = stores.arguments(q, dtype, *store)
    function = launch.load(_kernel(dtype, form, int8, cluster), q.get_device())
    clusters = min(batch * heads * -(-queries // (TILE * cluster)), function.resident_blocks // cluster)
    maps = (_map_of(q, TILE), _map_of(k, TILE // cluster))
    sizes = (batch, heads, queries, k.shape[1])
    function(
        clusters * cluster, 1, *maps, inputs.v_tiles.data_ptr(), *inputs.scale_addresses, *sizes, *fields
    )


def variants() -> Iterator[Kernel]:
    dense, e4m3, nvfp4 = stores.forms()
    yield _kernel(torch.bfloat16, e4m3, False, 2)
    yield _kernel(torch.bfloat16, dense, True, 2)
    yield _kernel(torch.float16, nvfp4, True, 1)
