"""Launches our FP8 GEMM for Hopper, which reads packed NVFP4 weights directly (kernels/gemm.cu)."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from surgery.ops import launch
from surgery.ops import store as stores
from surgery.ops.gemm_problem import Epilogue
from surgery.ops.jit import Kernel
from surgery.ops.operand import Weight
from surgery.ops.tensor_map import tensor_map

CHANNELS = DEPTH = 128  # a tile's, and a step's
_SHARED_BYTES = 227 * 1024


class Tiling(NamedTuple):
    tokens: int
    cluster: int
    packed: bool


@functools.cache
def _kernel(
    tiling: Tiling,
    dtype: torch.dtype,
    form: stores.Form,
    gelu: bool = False,
    residual: bool = False,
    gate_dtype: torch.dtype | None = None,
    several: bool = False,
) -> Kernel:
    """`several`: the residual or the gate is not one sample's, so each row finds its own."""
    stage, packed_stage = (CHANNELS + tiling.tokens) * DEPTH, 9 * 1024
    free = _SHARED_BYTES - 256 - 256 * tiling.tokens
    stages = (free - 2 * packed_stage * tiling.packed) // stage
    packed_stages = (free - stages * stage) // packed_stage if tiling.packed else 1
    return Kernel(
        "gemm.cu",
        "gemm",
        threads=512,
        layout=f"128s128s3q{launch.ROWS * 2}6qf4x{stores.LAYOUT}48x",
        shared_bytes=_SHARED_BYTES,
        only="sm_90a",
        SHARED_BYTES=_SHARED_BYTES,
        TOKENS=tiling.tokens,
        MMA_TOKENS=tiling.tokens if tiling.tokens <= 192 else tiling.tokens // 2,
        CLUSTER=tiling.cluster,
        PACKED=tiling.packed,
        STAGES=stages,
        PACKED_STAGES=packed_stages,
        HALF=launch.is_half(dtype),
        DENSE=form[0],
        FORMAT=form[1],
        GELU=gelu,
        RESIDUAL=residual,
        GATE=gate_dtype is not None,
        FLOAT_GATE=gate_dtype == torch.float32,
        SEVERAL=several,
    )


def run(
    tiling: Tiling, x: Tensor, weight: Weight, dtype: torch.dtype, epilogue: Epilogue, group: int = 8
) -> None:
    gelu, residual, gates, table, gate, *store = epilogue
    (batch, tokens, depth), channels = x.shape, weight.codes.shape[0]
    form, fields = stores.arguments(x, (batch, tokens, channels), dtype, *store)
    residual_rows = gate_rows = launch.NO_ROWS
    table_at, several = 0, False
    if residual is not None:
        residual_rows, several = launch.rows(residual), batch > 1
    if gates is not None:
        per_token = gates.ndim == 4 and gates.shape[1] > 1
        at = gates.data_ptr() + gate * gates.stride(-2) * gates.element_size()
        gate_rows = (at, gates.stride(0) * (len(gates) > 1), gates.stride(1) * per_token)
        table_at = 0 if table is None else table.data_ptr() + 4 * gate * channels
        several |= per_token
    kernel = _kernel(
        tiling, dtype, form, gelu, residual is not None, None if gates is None else gates.dtype, several
    )
    function = launch.load(kernel, x.get_device())
    w = weight.codes if tiling.packed or weight.expanded is None else weight.expanded
    rows = batch * tokens
    row_tiles = -(-rows // tiling.tokens)
    function(
        min(row_tiles * channels // CHANNELS, function.resident_blocks),
        1,
        tensor_map(x.data_ptr(), (1, rows, depth), (0, depth), tiling.tokens // tiling.cluster, DEPTH),
        tensor_map(w.data_ptr(), (1, *w.shape), (0, w.shape[1]), CHANNELS, DEPTH // (1 + tiling.packed)),
        *map(launch.address, (weight.block_scales, weight.alpha, weight.bias)),
        *residual_rows,
        *gate_rows,
        table_at,
        tokens,
        channels,
        depth // DEPTH,
        channels // weight.alpha.numel(),
        -(-row_tiles // -(-row_tiles // group)),
        1.0 if weight.block_scales is None else 48.0,
        *fields,
    )


def variants() -> Iterator[Kernel]:
    dense, e4m3, _ = stores.forms()
    yield _kernel(Tiling(256, 2, True), torch.bfloat16, e4m3, gelu=True)
    yield _kernel(Tiling(208, 1, True), torch.bfloat16, dense, residual=True, gate_dtype=torch.float32)
    yield _kernel(Tiling(256, 2, False), torch.float16, dense, False, True, torch.float16, several=True)
    yield _kernel(Tiling(144, 2, True), torch.bfloat16, dense)
