"""Launches our attention kernels for Hopper (kernels/attention.cu and attention_wide.cu)."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from surgery.ops import launch, tensor_map
from surgery.ops import store as stores
from surgery.ops.attention_inputs import TILE, Inputs
from surgery.ops.jit import Kernel

_SHARED_BYTES = 215 * 1024
_WIDE_SHARED_BYTES = 225 * 1024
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


@functools.cache
def _wide_kernel(dtype: torch.dtype, form: stores.Form, cluster: int) -> Kernel:
    return Kernel(
        "attention_wide.cu",
        "attention_wide",
        threads=384,
        layout=f"128s128s128s4q{stores.LAYOUT}16x",
        shared_bytes=_WIDE_SHARED_BYTES,
        only="sm_90a",
        SHARED_BYTES=_WIDE_SHARED_BYTES,
        HALF=launch.is_half(dtype),
        DENSE=form[0],
        FORMAT=form[1],
        CLUSTER=cluster,
    )


def _map_of(x: Tensor) -> bytes:
    return tensor_map.encode(x.data_ptr(), x.shape, x.stride(), (1, TILE, TILE // x.itemsize), x.itemsize)


def _start(
    kernel: Callable[[stores.Form, int], Kernel],
    q: Tensor,
    k: Tensor,
    rest: tuple,
    dtype: torch.dtype,
    store: tuple,
) -> None:
    """`rest` is the parameters between K's map and the sizes."""
    batch, queries, width = q.shape
    heads, cluster = width // TILE, 2 if queries >= _PAIR_FROM_QUERIES else 1
    form, fields = stores.arguments(q, q.shape, dtype, *store)
    function = launch.load(kernel(form, cluster), q.get_device())
    clusters = min(batch * heads * -(-queries // (TILE * cluster)), function.resident_blocks // cluster)
    function(clusters * cluster, 1, _map_of(q), _map_of(k), *rest, batch, heads, queries, k.shape[1], *fields)


def run(inputs: Inputs, int8: bool, dtype: torch.dtype, *store: Any) -> None:
    rest = (inputs.v_tiles.data_ptr(), *inputs.scale_addresses)
    _start(lambda form, cluster: _kernel(dtype, form, int8, cluster), inputs.q, inputs.k, rest, dtype, store)


def run_wide(q: Tensor, k: Tensor, v: Tensor, *store: Any) -> None:
    q, k, v = map(launch.aligned, (q, k, v))
    _start(functools.partial(_wide_kernel, q.dtype), q, k, (_map_of(v),), q.dtype, store)


def variants() -> Iterator[Kernel]:
    dense, e4m3, nvfp4 = stores.forms()
    yield _kernel(torch.bfloat16, e4m3, False, 2)
    yield _kernel(torch.bfloat16, dense, True, 2)
    yield _kernel(torch.float16, nvfp4, True, 1)
    yield _wide_kernel(torch.bfloat16, e4m3, 2)
    yield _wide_kernel(torch.float16, nvfp4, 1)
