"""Launches our attention kernels for Hopper (kernels/attention.cu and attention_16bit.cu)."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from surgery.cuda.launch import Launched
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import INTEGER, POINTER, address, structure
from surgery.cuda.tensor_map import TensorMap, encode
from surgery.ops import store
from surgery.ops.attention import inputs
from surgery.ops.attention.problem import TILE, Problem
from surgery.ops.checks import aligned
from surgery.ops.records import Destination

# Pairs of blocks share each K and V tile, halving L2 traffic, but take queries 256 at a time.
_PAIR_FROM_QUERIES = 8192


@functools.cache
def _kernel(kind: str, form: store.Form, cluster: int, key_lengths: bool) -> Kernel:
    entry, shared_bytes = ("attention_16bit", 225 * 1024) if kind == "bf16" else ("attention", 215 * 1024)
    values = (
        {"v": TensorMap} if kind == "bf16" else dict.fromkeys(("v", "q_scale", "k_scale", "v_scale"), POINTER)
    )
    sizes = dict.fromkeys(("batch", "heads", "queries", "keys"), INTEGER)
    return Kernel(
        f"{entry}.cu",
        entry,
        structure(
            "Params", q=TensorMap, k=TensorMap, **values, key_lengths=POINTER, **sizes, store=store.Fields
        ),
        threads=384,
        shared_bytes=shared_bytes,
        hopper_only=True,
        **form.macros(),
        SHARED_BYTES=shared_bytes,
        INT8=kind == "int8",
        CLUSTER=cluster,
        KEY_LENGTHS=key_lengths,
    )


def _map_of(x: Tensor) -> TensorMap:
    return encode(x.data_ptr(), x.shape, x.stride(), (1, TILE, TILE // x.itemsize), x.itemsize)


def run(problem: Problem, out: Destination, converted: inputs.Converted | None = None) -> Launched | None:
    """`converted` holds an 8-bit kind's inputs, for timing the kernel without their conversion."""
    values: dict[str, Any]
    if problem.kind == "bf16":
        q, k, v = aligned(problem.q), aligned(problem.k), aligned(problem.whole_v())
        values = {"v": _map_of(v)}
    else:
        q, k, v, _scales, scale_fields = converted or inputs.convert(problem)
        values = {"v": v.data_ptr(), **scale_fields}
    batch, queries, width = q.shape
    heads, cluster = width // TILE, 2 if queries >= _PAIR_FROM_QUERIES else 1
    kernel = _kernel(
        problem.kind, store.form_of(out, problem.v.dtype), cluster, problem.key_lengths is not None
    )
    function = kernel.on(q.get_device())
    clusters = min(batch * heads * -(-queries // (TILE * cluster)), function.resident_blocks // cluster)
    return function(
        (clusters * cluster, 1, 1),
        q=_map_of(q),
        k=_map_of(k),
        key_lengths=address(problem.key_lengths),
        batch=batch,
        heads=heads,
        queries=queries,
        keys=k.shape[1],
        store=store.fields(out, batch * queries, width),
        **values,
    )


def variants() -> Iterator[Kernel]:
    e4m3, nvfp4 = store.Form(torch.bfloat16, False, "e4m3"), store.Form(torch.float16, True, "nvfp4")
    yield _kernel("fp8", e4m3, 2, False)
    yield _kernel("int8", store.Form(torch.bfloat16), 2, False)
    yield _kernel("int8", nvfp4, 1, True)
    yield _kernel("bf16", e4m3, 2, False)
    yield _kernel("bf16", nvfp4, 1, True)
