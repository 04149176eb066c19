"""Launches our kernels for Hopper (kernels/attention.cu, attention_16bit.cu and attention_sparse.cu)."""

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
from surgery.ops.attention.sparse_layout import BLOCK, Blocks, Layout
from surgery.ops.checks import aligned
from surgery.ops.records import Destination

# Pairs of blocks share each K and V tile, halving L2 traffic, but take queries 256 at a time.
_PAIR_FROM_QUERIES = 8192
_SHARED_8BIT = 215 * 1024


@functools.cache
def _kernel(kind: str, form: store.Form, cluster: int, key_lengths: bool, sharing: int = 1) -> Kernel:
    entry, shared_bytes = ("attention_16bit", 225 * 1024) if kind == "bf16" else ("attention", _SHARED_8BIT)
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
        SHARING=sharing,
    )


@functools.cache
def _sparse_kernel(kind: str, form: store.Form, cluster: int) -> Kernel:
    sizes = "batch heads sharing tokens slots sparse_tiles dense_tiles tail_steps sparse_steps dense_steps"
    return Kernel(
        "attention_sparse.cu",
        "attention_sparse",
        structure(
            "Params",
            q=TensorMap,
            k=TensorMap,
            **dict.fromkeys(("v", "q_scale", "k_scale", "v_scale", "order", "routes"), POINTER),
            **dict.fromkeys(sizes.split(), INTEGER),
            store=store.Fields,
        ),
        threads=384,
        shared_bytes=_SHARED_8BIT,
        hopper_only=True,
        **form.macros(),
        SHARED_BYTES=_SHARED_8BIT,
        INT8=kind == "int8",
        CLUSTER=cluster,
        KEY_LENGTHS=False,
    )


def _map_of(x: Tensor, rows: int = TILE) -> TensorMap:
    return encode(x.data_ptr(), x.shape, x.stride(), (1, rows, TILE // x.itemsize), x.itemsize)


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
    form, has_lengths = store.form_of(out, problem.v.dtype), problem.key_lengths is not None
    function = _kernel(problem.kind, form, cluster, has_lengths, problem.sharing).on(q.get_device())
    _kernel(problem.kind, form, 3 - cluster, has_lengths, problem.sharing).expect(q.get_device())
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


def run_sparse(
    problem: Problem, layout: Layout, order: Tensor, blocks: Blocks, routes: Tensor, out: Destination
) -> None:
    if problem.scales is None:
        scales = {"q_scale": blocks.q_scales.data_ptr(), "v_scale": blocks.v_scales.data_ptr()}
    else:
        at = problem.scales.data_ptr()
        scales = {"q_scale": at, "k_scale": at + 4, "v_scale": at + 8}
    cluster = layout.tile // TILE
    function = _sparse_kernel(problem.kind, store.form_of(out, problem.v.dtype), cluster).on(
        order.get_device()
    )
    clusters = min(layout.batch * layout.heads * layout.tiles, function.resident_blocks // cluster)
    function(
        (clusters * cluster, 1, 1),
        q=_map_of(blocks.q_codes.flatten(0, 1)),
        k=_map_of(blocks.k_codes.flatten(0, 2), BLOCK),
        v=blocks.v_codes.data_ptr(),
        order=order.data_ptr(),
        routes=routes.data_ptr(),
        batch=layout.batch,
        heads=layout.heads,
        sharing=problem.sharing,
        tokens=layout.tokens,
        slots=layout.slots,
        sparse_tiles=layout.sparse_tiles,
        dense_tiles=layout.tiles - layout.sparse_tiles,
        tail_steps=layout.tail_steps,
        sparse_steps=layout.sparse_steps,
        dense_steps=layout.dense_steps,
        store=store.fields(out, layout.batch * layout.tokens, layout.heads * TILE),
        **scales,
    )


def variants() -> Iterator[Kernel]:
    e4m3, nvfp4 = store.Form(torch.bfloat16, False, "e4m3"), store.Form(torch.float16, True, "nvfp4")
    yield _kernel("fp8", e4m3, 2, False)
    yield _kernel("int8", store.Form(torch.bfloat16), 2, False)
    yield _kernel("int8", nvfp4, 1, True)
    yield _kernel("bf16", e4m3, 2, False)
    yield _kernel("bf16", nvfp4, 1, True)
    yield _kernel("int8", e4m3, 2, True, 4)
    yield _sparse_kernel("int8", e4m3, 1)
    yield _sparse_kernel("fp8", nvfp4, 2)
