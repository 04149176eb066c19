"""Launches our 8-bit attention kernel for Hopper (kernels/attention.cu)."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from surgery.ops import launch, tensor_map
from surgery.ops import store as stores
from surgery.ops.attention_inputs import TILE, Inputs
from surgery.ops.jit import Kernel

_SHARED_BYTES = 215 * 1024
# Pairs of blocks share each K and V tile, halving L2 traffic, but take queries 256 at a time.
_PAIR_FROM_QUERIES = 8192


@functools.cache
def _kernel(dtype: torch.dtype, form: stores.Form, int8: bool, cluster: int) -> Kernel:
    return Kernel(
        "attention.cu",
        "attention",
        threads=384,
        layout=f"128s128s4P4q{stores.LAYOUT}48x",
        shared_bytes=_SHARED_BYTES,
        only="sm_90a",
        SHARED_BYTES=_SHARED_BYTES,
        HALF=launch.is_half(dtype),
        DENSE=form[0],
        FORMAT=form[1],
        INT8=int8,
        CLUSTER=cluster,
    )


def _map_of(x: Tensor) -> bytes:
    return tensor_map.encode(x.data_ptr(), x.shape, x.stride(), (1, TILE, TILE))


def run(inputs: Inputs, int8: bool, dtype: torch.dtype, *store: Any) -> None:
    q, k = inputs.q, inputs.k
    batch, queries, width = q.shape
    heads, cluster = width // TILE, 2 if queries >= _PAIR_FROM_QUERIES else 1
    form, fields = stores.arguments(q, q.shape, dtype, *store)
    function = launch.load(_kernel(dtype, form, int8, cluster), q.get_device())
    clusters = min(batch * heads * -(-queries // (TILE * cluster)), function.resident_blocks // cluster)
    maps = _map_of(q), _map_of(k)
    sizes = (batch, heads, queries, k.shape[1])
    function(
        clusters * cluster, 1, *maps, inputs.v_tiles.data_ptr(), *inputs.scale_addresses, *sizes, *fields
    )


def variants() -> Iterator[Kernel]:
    dense, e4m3, nvfp4 = stores.forms()
    yield _kernel(torch.bfloat16, e4m3, False, 2)
    yield _kernel(torch.bfloat16, dense, True, 2)
    yield _kernel(torch.float16, nvfp4, True, 1)
