# mypy: ignore-errors
"""Sparse attention after the ordering. `sparse_layout` defines the terms, and `sparse` launches these.

`gather_queries` and `gather_keys` read the tokens in the slots' order, quantize them, and pool them. INT8 has
a scale for each query and for each block of keys; V is E4M3 with a scale for each channel, and transposed
in blocks. `rank` makes the tail's blocks of the pooled keys and values, and scores them against the pooled
queries. `route` lists each tile's steps. `attend_sparse` walks them on any GPU, as `triton_kernels.attend`
walks all keys; Hopper has kernels/attention_sparse.cu instead.

A step is 16 words: four blocks, counted over all planes; their four scales; and 256 bits that hide keys.
Column `128 h + 8 i + 2 t + e` has bit `2 i + e` of word `8 + 2 t + h`, as Hopper's threads hold them.

STATIC: Q and K are E4M3 already, and `scales` holds Q's, K's and V's.
HOPPER: V's blocks are laid out for attention_sparse.cu.
Programs: [part, head, sample].
"""

import triton
import triton.language as tl

from surgery.ops.attention import sparse_layout as sizes
from surgery.ops.attention.order_kernels import BLOCK, LARGEST, STEP, bisect, length_of, sane, take
from surgery.ops.attention.triton_kernels import OCTAVES, QUERIES, SMALLEST_RANGE, SPLITS, this_plane, to_int8
from surgery.ops.triton_dot import dot

SHARE_BITS = tl.constexpr(sizes.SHARE_BITS)
WORDS = tl.constexpr(sizes.STEP_WORDS)


@triton.jit
def _rows(x, batch_stride, token_stride, tokens, D: tl.constexpr):
    head = x + tl.program_id(2) * batch_stride + tl.program_id(1) * D
    return head + tokens[:, None] * token_stride + tl.arange(0, D)[None, :]


@triton.jit
def _order_of(order, plane, heads, key_heads, slots):
    return order + (tl.program_id(2).to(tl.int64) * (heads + key_heads) + plane) * slots


@triton.jit
def _poolable(length, start, stop):
    return (tl.minimum(stop, length) - tl.minimum(start, length)) // BLOCK


@triton.jit
def _magnitudes(x):
    """As integers, under which a NaN is the largest and so is kept."""
    return tl.maximum(tl.abs(x), SMALLEST_RANGE, tl.PropagateNan.ALL).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def totals(
    partials, scales, key_means, v_scales, lengths, has_lengths, tokens, D: tl.constexpr, STATIC: tl.constexpr
):
    """K's mean and V's scales, from what `triton_kernels.statistics` left."""
    channels = tl.arange(0, D)
    mean = tl.zeros((D,), tl.float32)
    if STATIC:
        scale = mean + tl.load(scales + 2)
    else:
        length = length_of(lengths, has_lengths, tokens)
        parts = partials + (this_plane() * SPLITS + tl.arange(0, SPLITS)[:, None]) * 2 * D + channels[None, :]
        mean = tl.sum(tl.load(parts, length > 0, 0.0), 0) / tl.maximum(length, 1)
        scale = tl.maximum(tl.max(tl.load(parts + D, length > 0, 0.0), 0), SMALLEST_RANGE) / 448.0
    tl.store(key_means + this_plane() * D + channels, mean)
    tl.store(v_scales + this_plane() * D + channels, scale)


@triton.jit
def gather_queries(
    q, order, scales, q_codes, q_scales, pooled_queries,
    q_batch, q_token, heads, key_heads, tokens, slots, tile, softmax_scale,
    D: tl.constexpr, STATIC: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """A part is a tile."""
    order = _order_of(order, tl.program_id(1), heads, key_heads, slots)
    channels, first = tl.arange(0, D), tl.program_id(0) * tile
    total = tl.zeros((D,), tl.float32)
    for at in range(first, first + tile, CHUNK):
        own = at + tl.arange(0, CHUNK)
        codes = tl.load(_rows(q, q_batch, q_token, tl.load(order + own), D), (own < tokens)[:, None], 0.0)
        x = codes.to(tl.float32)
        total += tl.sum(sane(x), 0)
        if STATIC:
            scale = tl.zeros((CHUNK,), tl.float32) + tl.load(scales)
        else:
            scale = tl.max(_magnitudes(x), 1).to(tl.float32, bitcast=True) / 127.0
            codes = to_int8(x * (1.0 / scale)[:, None])
        tl.store(q_scales + this_plane() * slots + own, scale)
        tl.store(q_codes + (this_plane() * slots + own)[:, None] * D + channels[None, :], codes)
    gain = softmax_scale / tl.minimum(tokens - first, tile)
    if STATIC:
        gain *= tl.load(scales) * tl.load(scales + 1)
    tl.store(
        pooled_queries + (this_plane() * tl.num_programs(0) + tl.program_id(0)) * D + channels, total * gain
    )


@triton.jit
def _store_keys(x, block, scales, k_codes, k_scales, D: tl.constexpr, STATIC: tl.constexpr):
    if STATIC:
        scale, codes = tl.load(scales + 1), x.to(tl.float8e4nv)
    else:
        scale = tl.max(tl.max(_magnitudes(x), 1)).to(tl.float32, bitcast=True) / 127.0
        codes = to_int8(x * (1.0 / scale))
    tl.store(k_scales + block, scale)
    tl.store(k_codes + block * BLOCK * D + tl.arange(0, BLOCK)[:, None] * D + tl.arange(0, D)[None, :], codes)


@triton.jit
def _value_order(HOPPER: tl.constexpr):
    """The key in each column of V^T. On Hopper that is the order in which the accumulator holds P."""
    columns = tl.arange(0, BLOCK)
    if HOPPER:
        columns = columns & 0x31 | columns >> 1 & 6 | columns << 2 & 8
    return columns


@triton.jit
def _store_values(x, block, v_scales, v_codes, D: tl.constexpr, HOPPER: tl.constexpr):
    """`x` is in `_value_order`. Hopper takes attention_inputs.cu's order of channels, and a swizzle."""
    rows, columns = tl.arange(0, D)[None, :], tl.arange(0, BLOCK)[:, None]
    if v_codes.dtype.element_ty.is_fp8():
        x *= 1.0 / tl.load(v_scales + this_plane() * D + rows)
    if HOPPER:
        rows = rows & 0x41 | rows >> 3 & 6 | rows << 2 & 0x38
        columns = (columns // 16 ^ rows // 2 % 4) * 16 + columns % 16
    tl.store(v_codes + block * BLOCK * D + rows * BLOCK + columns, x.to(v_codes.dtype.element_ty))


@triton.jit
def gather_keys(
    k, v, order, scales, key_means, v_scales, k_codes, k_scales, v_codes, pooled, lengths,
    k_batch, k_token, v_batch, v_token, has_lengths, heads, key_heads, tokens, slots, plane_blocks,
    D: tl.constexpr, STATIC: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A part is a block. Slots past the sample's length become zeros."""
    first, channels = tl.program_id(0) * BLOCK, tl.arange(0, D)
    order = _order_of(order, heads + tl.program_id(1), heads, key_heads, slots) + first
    seen = length_of(lengths, has_lengths, tokens) - first
    of_keys, of_values = tl.arange(0, BLOCK), _value_order(HOPPER)
    inside = (of_keys < seen)[:, None]
    keys = tl.load(_rows(k, k_batch, k_token, tl.load(order + of_keys), D), inside, 0.0)
    values = tl.load(
        _rows(v, v_batch, v_token, tl.load(order + of_values), D), (of_values < seen)[:, None], 0.0
    )

    block = this_plane() * plane_blocks + tl.program_id(0)
    keys = tl.where(
        inside, keys.to(tl.float32) - tl.load(key_means + this_plane() * D + channels)[None, :], 0.0
    )
    _store_keys(keys, block, scales, k_codes, k_scales, D, STATIC)
    tl.store(pooled + block * 2 * D + channels, tl.sum(keys, 0) * (1.0 / BLOCK))
    values = values.to(tl.float32)
    _store_values(values, block, v_scales, v_codes, D, HOPPER)
    tl.store(pooled + (block * 2 + 1) * D + channels, tl.sum(values, 0) * (1.0 / BLOCK))


@triton.jit
def rank(
    pooled_queries, pooled, scales, v_scales, k_codes, k_scales, v_codes, ranks, lengths,
    has_lengths, heads, key_heads, tokens, start, stop, slots, tiles, ranked, tail_steps, plane_blocks,
    D: tl.constexpr, STATIC: tl.constexpr, HOPPER: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """A part is 64 pooled keys, and a head is one of K's."""
    first, channels = tl.program_id(0) * BLOCK, tl.arange(0, D)[None, :]
    seen = _poolable(length_of(lengths, has_lengths, tokens), start, stop) - first
    pooled += (this_plane() * plane_blocks + first) * 2 * D
    of_keys, of_values = tl.arange(0, BLOCK), _value_order(HOPPER)[:, None]
    keys = tl.load(pooled + of_keys[:, None] * 2 * D + channels, (of_keys < seen)[:, None], 0.0)
    if tail_steps > 0:
        block = this_plane() * plane_blocks + slots // BLOCK + tl.program_id(0)
        _store_keys(keys, block, scales, k_codes, k_scales, D, STATIC)
        values = tl.load(pooled + (of_values * 2 + 1) * D + channels, of_values < seen, 0.0)
        _store_values(values, block, v_scales, v_codes, D, HOPPER)

    readers = heads // key_heads * tiles
    for at in range(0, readers, CHUNK):
        own = at + tl.arange(0, CHUNK)[:, None]
        rows = this_plane() * readers + own
        scores = tl.dot(tl.load(pooled_queries + rows * D + channels, own < readers, 0.0), tl.trans(keys))
        scores = tl.minimum(tl.maximum(tl.where(scores == scores, scores, 0.0), -LARGEST), LARGEST)
        found = tl.where((of_keys < seen)[None, :], -scores, float("inf"))
        tl.store(ranks + rows * ranked + first + of_keys[None, :], found.to(tl.float16), own < readers)


@triton.jit
def _route_of(routes, tile, sparse_tiles, sparse_steps, dense_steps, plane_steps):
    """A tile's first word, and the number of its steps."""
    sparse = tl.minimum(tile, sparse_tiles)
    first = this_plane() * plane_steps + sparse * sparse_steps + (tile - sparse) * dense_steps
    return routes + first * WORDS, tl.where(tile < sparse_tiles, sparse_steps, dense_steps)


@triton.jit
def _list(words, entries, blocks, k_scales, mask):
    at = words + entries // 4 * WORDS + entries % 4
    tl.store(at, blocks, mask)
    tl.store(at + 4, tl.load(k_scales + blocks, mask).to(tl.int32, bitcast=True), mask)


@triton.jit
def route(
    ranks, k_scales, routes, lengths,
    has_lengths, heads, key_heads, tokens, start, stop, slots, share, ranked, plane_blocks,
    sparse_tiles, tail_steps, sparse_steps, dense_steps, plane_steps,
):  # fmt: skip
    """A part is a tile."""
    tile, within = tl.program_id(0), tl.arange(0, STEP)
    words, steps = _route_of(routes, tile, sparse_tiles, sparse_steps, dense_steps, plane_steps)
    length = length_of(lengths, has_lengths, tokens)
    poolable = _poolable(length, start, stop)
    wanted = tl.maximum((poolable.to(tl.int64) * share >> SHARE_BITS).to(tl.int32), 1)
    wanted = tl.where(tile < sparse_tiles, tl.minimum(wanted, poolable), poolable)
    first_block = (this_plane() // (heads // key_heads) * plane_blocks).to(tl.int32)

    ranks += (this_plane() * tl.num_programs(0) + tile) * ranked
    bound, ties = bisect(ranks, ranked, wanted, STEP)
    taken = 0
    for step in range(ranked // STEP):
        blocks = step * STEP + within
        is_taken, before, ties, taken = take(tl.load(ranks + blocks), bound, ties, taken)
        _list(words, 4 * tail_steps + before, first_block + blocks, k_scales, is_taken)
        bits = (is_taken | (blocks >= poolable)).to(tl.int32) << within % 128 // 8 * 2 + within % 2
        at = step * WORDS + 8 + tl.arange(0, 2)[:, None] + 2 * tl.arange(0, 4)[None, :]
        tl.store(words + at, tl.sum(tl.sum(bits.reshape(2, 16, 4, 2), 3), 1), step < tail_steps)

    # The other entries: the tail, the blocks that are always exact, and hidden ones that fill the last steps.
    for first in range(0, 4 * steps, STEP):
        entries = first + within
        inside, own = entries < 4 * steps, entries - 4 * tail_steps
        blocks = tl.where(
            own < 0, slots // BLOCK + entries, tl.minimum(poolable + own - wanted, slots // BLOCK - 1)
        )
        _list(words, entries, first_block + blocks, k_scales, inside & ((own < 0) | (own >= wanted)))
        for half in tl.static_range(2):  # here an entry stands for the `t` of its step's words
            seen = length - (poolable - wanted) * BLOCK - own // 4 * STEP - 128 * half
            seen = tl.minimum(tl.maximum(seen, 0), 128)
            clear = seen // 8 * 2 + tl.minimum(tl.maximum(seen % 8 - entries % 4 * 2, 0), 2)
            hidden = tl.where(clear < 32, tl.full((STEP,), -1, tl.int32) << clear % 32, 0)
            tl.store(words + entries // 4 * WORDS + 8 + entries % 4 * 2 + half, hidden, inside & (own >= 0))


@triton.jit
def attend_sparse(
    q_codes, q_scales, k_codes, v_codes, v_scales, order, routes, out,
    out_batch, out_token, heads, key_heads, tokens, slots, tile, softmax_scale,
    sparse_tiles, tail_steps, sparse_steps, dense_steps, plane_steps,
    D: tl.constexpr, UNIT_SCALES: tl.constexpr,
):  # fmt: skip
    """A part is 128 slots of queries. Scores are in octaves."""
    first, within, channels = tl.program_id(0) * QUERIES, tl.arange(0, BLOCK), tl.arange(0, D)
    own = first + tl.arange(0, QUERIES)
    words, steps = _route_of(routes, first // tile, sparse_tiles, sparse_steps, dense_steps, plane_steps)
    q = tl.load(q_codes + (this_plane() * slots + own)[:, None] * D + channels[None, :])
    q_scale = tl.load(q_scales + this_plane() * slots + own) * (softmax_scale * 1.4426950408889634)

    acc, total = tl.zeros((QUERIES, D), tl.float32), tl.zeros((QUERIES,), tl.float32)
    peak = total - 1e30  # finite, since a block may be all hidden
    level = peak
    for entry in range(4 * steps):
        step = words + entry // 4 * WORDS
        block = tl.load(step + entry % 4).to(tl.int64) * BLOCK * D
        k_scale = tl.load(step + 4 + entry % 4).to(tl.float32, bitcast=True)
        bits = tl.load(step + 8 + within % 8 // 2 * 2 + entry % 4 // 2)
        hidden = bits >> entry % 2 * 16 + within // 8 * 2 + within % 2 & 1
        bias = tl.where(hidden != 0, float("-inf"), tl.where(entry < 4 * tail_steps, 6.0, 0.0))  # 2^6 keys
        keys = tl.load(k_codes + block + within[None, :] * D + channels[:, None])
        scores = dot(q, keys, None, UNIT_SCALES).to(tl.float32) * (q_scale * k_scale)[:, None] + bias[None, :]
        largest = tl.max(scores, 1)
        new_level = tl.maximum(largest, peak - OCTAVES)
        decay = tl.exp2(level - new_level)
        p = tl.exp2(scores - (new_level - 8.0)[:, None])
        values = tl.load(v_codes + block + channels[None, :] * BLOCK + within[:, None])
        acc = tl.fma(acc, decay[:, None], dot(p.to(values.dtype), values, None, UNIT_SCALES))
        peak, level, total = tl.maximum(peak, largest), new_level, total * decay + tl.sum(p, 1)

    acc /= tl.where(total == 0, 1.0, total)[:, None]  # a sample without keys gets zeros
    if v_codes.dtype.element_ty.is_fp8():
        acc *= tl.load(v_scales + this_plane() // (heads // key_heads) * D + channels)[None, :]
    targets = tl.load(_order_of(order, tl.program_id(1), heads, key_heads, slots) + own)
    tl.store(
        _rows(out, out_batch, out_token, targets, D), acc.to(out.dtype.element_ty), (own < tokens)[:, None]
    )
