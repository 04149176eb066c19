"""Quantizes and lays out the inputs of the Hopper attention kernel (kernels/attention_inputs.cu)."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surgery.ops import launch
from surgery.ops.jit import Kernel

TILE = 128  # tokens, and the head width
_MAX_SPLITS = 8


class Inputs(NamedTuple):
    q: Tensor  # uint8 [B, S, H * 128]
    k: Tensor
    v_tiles: Tensor  # uint8 [B, H, tiles, 128, 128]
    scales: Tensor  # FP32 values: Q's, K's, then V's
    scale_addresses: tuple[int, int, int]


@functools.cache
def _kernel(entry: str, dtype: torch.dtype, int8: bool) -> Kernel:
    layout = f"{launch.ROWS * 4}5q7P"
    half = launch.is_half(dtype)
    return Kernel(
        "attention_inputs.cu", entry, threads=256, layout=layout, only="sm_90a", HALF=half, INT8=int8
    )


def for_fp8(q: Tensor, k: Tensor, values: Sequence[Tensor], scales: Tensor) -> Inputs:
    """Q and K are E4M3 already; V gets the third of the static `scales`."""
    batch, keys, width = k.shape
    heads, tiles, at = width // TILE, -(-keys // TILE), scales.data_ptr()
    v_tiles = k.new_empty((batch, heads, tiles, TILE, TILE))
    values = [launch.aligned(part) for part in values]
    sources = (*launch.NO_ROWS, *launch.NO_ROWS, *launch.rows(values[0]), *launch.rows(values[-1]))
    sizes = (0, keys, values[0].shape[1], heads, 0)
    function = launch.load(_kernel("attention_inputs", values[0].dtype, False), k.get_device())
    function(tiles * heads, batch, *sources, *sizes, 0, 0, 0, v_tiles.data_ptr(), 0, 0, at + 8)
    return Inputs(launch.aligned(q), launch.aligned(k), v_tiles, scales, (at, at + 4, at + 8))


def for_int8(q: Tensor, k: Tensor, values: Sequence[Tensor]) -> Inputs:
    """Two launches: the statistics of K and V, then all three conversions."""
    (batch, keys, width), queries, device = k.shape, q.shape[1], k.get_device()
    heads, tiles, query_tiles = width // TILE, -(-keys // TILE), -(-queries // TILE)
    planes, splits = batch * heads, min(tiles, _MAX_SPLITS)
    q_codes, k_codes = q.new_empty(q.shape, dtype=torch.uint8), k.new_empty(k.shape, dtype=torch.uint8)
    v_tiles = k_codes.new_empty((batch, heads, tiles, TILE, TILE))
    # One allocation: the partial statistics, then the scales of V, K and Q.
    floats = q.new_empty(planes * (splits * 2 * TILE + TILE + 4 * tiles + queries), dtype=torch.float32)
    v_at = floats.data_ptr() + 4 * planes * splits * 2 * TILE
    k_at = v_at + 4 * planes * TILE
    scales = (k_at + 4 * planes * 4 * tiles, k_at, v_at)
    sources = [launch.aligned(x) for x in (q, k, values[0], values[-1])]
    fields = (
        *(field for x in sources for field in launch.rows(x)),
        *(queries, keys, values[0].shape[1], heads, splits),
        *map(launch.address, (floats, q_codes, k_codes, v_tiles)),
        *scales,
    )
    launch.load(_kernel("attention_statistics", q.dtype, True), device)(2 * splits * heads, batch, *fields)
    blocks = (2 * tiles + query_tiles) * heads
    launch.load(_kernel("attention_inputs", q.dtype, True), device)(blocks, batch, *fields)
    return Inputs(q_codes, k_codes, v_tiles, floats, scales)


def variants() -> Iterator[Kernel]:
    yield _kernel("attention_inputs", torch.bfloat16, True)
    yield _kernel("attention_inputs", torch.float16, False)
