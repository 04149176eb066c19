"""Quantizes and lays out the inputs of the 8-bit Hopper kernel (kernels/attention_inputs.cu)."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import INTEGER, POINTER, Rows, address, rows, structure
from surgery.ops.attention.problem import TILE, Problem
from surgery.ops.checks import aligned, is_half

_MAX_SPLITS = 8
_Params = structure(
    "Params",
    **dict.fromkeys(("q", "k", "v", "more_v"), Rows),
    key_lengths=POINTER,
    **dict.fromkeys(("queries", "keys", "first_part", "heads", "splits"), INTEGER),
    **dict.fromkeys(("partial", "q_codes", "k_codes", "v_tiles", "q_scale", "k_scale", "v_scale"), POINTER),
)


class Converted(NamedTuple):
    q: Tensor  # uint8 [B, S, H x 128]
    k: Tensor
    v_tiles: Tensor  # uint8 [B, H, tiles, 128, 128]
    scales: Tensor  # the memory that `scale_fields` point into
    scale_fields: dict[str, Any]


@functools.cache
def _kernel(entry: str, dtype: torch.dtype, int8: bool, key_lengths: bool, sharing: int = 1) -> Kernel:
    return Kernel(
        "attention_inputs.cu",
        entry,
        _Params,
        threads=256,
        hopper_only=True,
        HALF=is_half(dtype),
        INT8=int8,
        KEY_LENGTHS=key_lengths,
        SHARING=sharing,
    )


def convert(problem: Problem) -> Converted:
    """With static scales, one launch converts V. Otherwise one surveys K and V, and a second converts all."""
    q, k, v = aligned(problem.q), aligned(problem.k), aligned(problem.v)
    more_v = v if problem.more_v is None else aligned(problem.more_v)
    (batch, keys, width), queries, device = k.shape, q.shape[1], k.get_device()
    heads, tiles, has_lengths = width // TILE, -(-keys // TILE), problem.key_lengths is not None
    v_tiles = k.new_empty((batch, heads, tiles, TILE, TILE), dtype=torch.uint8)
    fields = {"v": rows(v), "more_v": rows(more_v), "first_part": v.shape[1], "v_tiles": v_tiles.data_ptr()}
    fields |= {"keys": keys, "heads": heads, "key_lengths": address(problem.key_lengths)}
    if problem.scales is not None:
        at = problem.scales.data_ptr()
        scales = {"q_scale": at, "k_scale": at + 4, "v_scale": at + 8}
        _kernel("attention_inputs", v.dtype, False, has_lengths).on(device)(
            (tiles * heads, batch, 1), **fields, **scales
        )
        return Converted(q, k, v_tiles, problem.scales, scales)

    planes, splits, sharing = batch * heads, min(tiles, _MAX_SPLITS), problem.sharing
    q_codes, k_codes = v_tiles.new_empty(q.shape), v_tiles.new_empty(k.shape)
    # One allocation: the partial statistics, then the scales of V, K and Q.
    floats = q.new_empty(
        planes * (splits * 2 * TILE + TILE + 4 * tiles + sharing * queries), dtype=torch.float32
    )
    v_at = floats.data_ptr() + 4 * planes * splits * 2 * TILE
    k_at = v_at + 4 * planes * TILE
    scales = {"v_scale": v_at, "k_scale": k_at, "q_scale": k_at + 4 * planes * 4 * tiles}
    fields |= {"q": rows(q), "k": rows(k), "queries": queries, "splits": splits, "partial": floats.data_ptr()}
    fields |= {"q_codes": q_codes.data_ptr(), "k_codes": k_codes.data_ptr()} | scales
    for entry, blocks in (
        ("attention_statistics", 2 * splits),
        ("attention_inputs", 2 * tiles + sharing * -(-queries // TILE)),
    ):
        _kernel(entry, v.dtype, True, has_lengths, sharing).on(device)((blocks * heads, batch, 1), **fields)
    return Converted(q_codes, k_codes, v_tiles, floats, scales)


def variants() -> Iterator[Kernel]:
    yield _kernel("attention_inputs", torch.bfloat16, True, False)
    yield _kernel("attention_inputs", torch.float16, False, True)
    yield _kernel("attention_inputs", torch.bfloat16, True, True, 4)
