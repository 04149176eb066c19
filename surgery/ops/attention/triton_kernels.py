# mypy: ignore-errors
"""The portable 8-bit attention kernels. `attention.triton` compiles and launches them.

`statistics` sums K and takes V's largest magnitude, per channel, in up to SPLITS parts.
`prepare` writes K and V for one group of 128 keys, zero-padded and head by head, so that the main
loop needs no masks. K loses its mean, which softmax ignores, and becomes INT8; keys of a group with
equal `key % 8 // 2` share a scale. V becomes E4M3 with a scale per channel, transposed in tiles.
`attend` quantizes 128 queries to INT8, one scale each, and runs the online softmax in FP32.
For its cast to E4M3, P is scaled so that the tile's own largest is 256: beside a key that takes most of
the weight, the others would otherwise vanish. The sums follow that level up and down. Each tile's
P @ V starts from zero and is added in FP32, since FP8 tensor cores keep few bits of a running sum.

STATIC: Q and K are E4M3 already, and `scales` holds Q's, K's and V's. Where the GPU has no E4M3,
`v_out` is 16-bit, and so is P.
SHARING: so many neighbouring heads of Q read one head of K and V.
UNIT_SCALES: as in `triton_dot`.
LENGTHS: a sample sees only its first `lengths[sample]` keys. One that has none gets zeros.
"""

import triton
import triton.language as tl

from surgery.ops.triton_dot import dot

GROUP = tl.constexpr(128)
QUERIES = tl.constexpr(128)
KEYS = tl.constexpr(64)
SPLITS = tl.constexpr(16)
OCTAVES = tl.constexpr(40.0)  # how far the level may lie under the largest score so far
SMALLEST_RANGE = tl.constexpr(1e-12)


@triton.jit
def this_plane():
    return tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _rows(x, batch_stride, token_stride, head_stride, tokens, D: tl.constexpr):
    """Pointers to `tokens` of this block's sample and head."""
    head = x + tl.program_id(2) * batch_stride + tl.program_id(1) * head_stride
    return head + tokens[:, None] * token_stride + tl.arange(0, D)[None, :]


@triton.jit
def _length(lengths, keys, LENGTHS: tl.constexpr):
    if LENGTHS:
        keys = tl.minimum(tl.maximum(tl.load(lengths + tl.program_id(2)), 1), keys)
    return keys


@triton.jit
def to_int8(x):
    """Adding 1.5 x 2^23 rounds to the nearest even integer and leaves it in the low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def statistics(
    k, v, partials, lengths,
    keys, k_batch, k_token, k_head, v_batch, v_token, v_head,
    D: tl.constexpr, LENGTHS: tl.constexpr,
):  # fmt: skip
    keys = _length(lengths, keys, LENGTHS)
    total = tl.zeros((32, D), tl.float32)
    largest = tl.zeros((32, D), tl.float32)
    for start in range(tl.program_id(0) * 32, keys, SPLITS * 32):
        tokens = start + tl.arange(0, 32)
        inside = (tokens < keys)[:, None]
        total += tl.load(_rows(k, k_batch, k_token, k_head, tokens, D), inside, 0.0).to(tl.float32)
        values = tl.load(_rows(v, v_batch, v_token, v_head, tokens, D), inside, 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(values))
    out = partials + (this_plane() * SPLITS + tl.program_id(0)) * 2 * D + tl.arange(0, D)
    tl.store(out, tl.sum(total, 0))
    tl.store(out + D, tl.max(largest, 0))


@triton.jit
def prepare(
    k, v, partials, scales, k_out, v_out, k_steps, v_steps, lengths,
    keys, k_batch, k_token, k_head, v_batch, v_token, v_head,
    D: tl.constexpr, STATIC: tl.constexpr, LENGTHS: tl.constexpr,
):  # fmt: skip
    keys = _length(lengths, keys, LENGTHS)
    within, channels = tl.arange(0, GROUP), tl.arange(0, D)
    tokens = tl.program_id(0) * GROUP + within
    inside = (tokens < keys)[:, None]
    first = (this_plane() * tl.num_programs(0) + tl.program_id(0)) * GROUP
    parts = partials + (this_plane() * SPLITS + tl.arange(0, SPLITS)[:, None]) * 2 * D + channels[None, :]

    codes = tl.load(_rows(k, k_batch, k_token, k_head, tokens, D), inside, 0.0)
    if STATIC:
        v_step = tl.zeros((D,), tl.float32) + tl.load(scales + 2)
    else:
        v_step = tl.maximum(tl.max(tl.load(parts + D), 0), SMALLEST_RANGE) / 448.0
        centred = tl.where(inside, codes.to(tl.float32) - (tl.sum(tl.load(parts), 0) / keys)[None, :], 0.0)
        largest = tl.max(tl.max(tl.max(tl.abs(centred), 1).reshape(16, 4, 2), 2), 0)
        steps = tl.maximum(largest, SMALLEST_RANGE) / 127.0
        steps = steps[None, :, None].broadcast_to(16, 4, 2).reshape(GROUP)
        tl.store(k_steps + first + within, steps)
        codes = to_int8(centred / steps[:, None])
    tl.store(k_out + (first + within[:, None]) * D + channels[None, :], codes)

    values = tl.load(_rows(v, v_batch, v_token, v_head, tokens, D), inside, 0.0)
    if v_out.dtype.element_ty.is_fp8():
        values = tl.div_rn(values.to(tl.float32), v_step[None, :].broadcast_to(GROUP, D)).to(tl.float8e4nv)
        if tl.program_id(0) == 0:
            tl.store(v_steps + this_plane() * D + channels, v_step)
    transposed = (within // KEYS * KEYS * D + within % KEYS)[:, None] + channels[None, :] * KEYS
    tl.store(v_out + first * D + transposed, values)


@triton.jit
def _accumulate(
    state,
    q,
    q_step,
    k,
    v,
    k_steps,
    start,
    keys,
    D: tl.constexpr,
    UNIT_SCALES: tl.constexpr,
    LAST: tl.constexpr,
):
    acc, peak, level, total = state
    within, channels = tl.arange(0, KEYS), tl.arange(0, D)
    tile = tl.load(k + start * D + within[None, :] * D + channels[:, None])
    scores = dot(q, tile, None, UNIT_SCALES).to(tl.float32)
    if q.dtype.is_int():
        scores *= tl.load(k_steps + start + within)[None, :]
    if LAST:
        scores = tl.where((start + within < keys)[None, :], scores, float("-inf"))
    largest = tl.max(scores, 1)
    new_level = tl.maximum(largest, peak - OCTAVES / q_step)
    decay = tl.exp2((level - new_level) * q_step)
    p = tl.exp2((scores - new_level[:, None]) * q_step[:, None] + 8.0)
    values = tl.load(v + start * D + channels[None, :] * KEYS + within[:, None])
    # Written as a sum, this would be folded back into the dot's accumulator.
    acc = tl.fma(acc, decay[:, None], dot(p.to(values.dtype), values, None, UNIT_SCALES))
    return acc, tl.maximum(peak, largest), new_level, total * decay + tl.sum(p, 1)


@triton.jit
def attend(
    q, k, v, k_steps, v_steps, scales, out, lengths,
    queries, keys, q_batch, q_token, q_head, out_batch, out_token, out_head, softmax_scale,
    D: tl.constexpr, STATIC: tl.constexpr, LENGTHS: tl.constexpr, UNIT_SCALES: tl.constexpr,
    SHARING: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    inside = (tokens < queries)[:, None]
    codes = tl.load(_rows(q, q_batch, q_token, q_head, tokens, D), inside, 0.0)
    if STATIC:
        q_step = tl.zeros((QUERIES,), tl.float32) + tl.load(scales) * tl.load(scales + 1)
    else:
        q_step = tl.maximum(tl.max(tl.abs(codes.to(tl.float32)), 1), SMALLEST_RANGE) / 127.0
        codes = to_int8(codes.to(tl.float32) / q_step[:, None])
    q_step *= softmax_scale * 1.4426950408889634

    first = this_plane() // SHARING * tl.cdiv(keys, GROUP) * GROUP
    k, v, k_steps = k + first * D, v + first * D, k_steps + first
    zeros = tl.zeros((QUERIES,), tl.float32)
    state = (tl.zeros((QUERIES, D), tl.float32), zeros - float("inf"), zeros - float("inf"), zeros)
    keys = _length(lengths, keys, LENGTHS)
    last = (keys - 1) // KEYS * KEYS
    for start in range(0, last, KEYS):
        state = _accumulate(state, codes, q_step, k, v, k_steps, start, keys, D, UNIT_SCALES, False)
    acc, _, _, total = _accumulate(state, codes, q_step, k, v, k_steps, last, keys, D, UNIT_SCALES, True)

    acc /= total[:, None]
    if v.dtype.element_ty.is_fp8():
        acc *= tl.load(v_steps + this_plane() // SHARING * D + tl.arange(0, D))[None, :]
    if LENGTHS:
        acc = tl.where(tl.load(lengths + tl.program_id(2)) > 0, acc, 0.0)
    tl.store(_rows(out, out_batch, out_token, out_head, tokens, D), acc.to(out.dtype.element_ty), inside)
