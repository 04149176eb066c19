# mypy: ignore-errors
"""The kernels that order tokens for sparse attention. `order_reference` explains the method.

`raster` moves the picture's tokens to the front. For regrouping, `moments` and `basis` then find each plane's
16 axes from a sample of its tokens, and `project` reads Q and K once, to write 32 bytes of features a token.
`split` runs once for each level of the tree. One program takes a whole node, however large: it finds the
main direction from a sample, finds the median by bisection, and moves the tokens with a prefix sum. So
nothing is sorted, no program waits for another, and there are no atomics.

`lengths` is read only if `has_lengths`.
"""

import triton
import triton.language as tl

from surgery.ops.attention import sparse_layout as sizes

BLOCK = tl.constexpr(sizes.BLOCK)
STEP = tl.constexpr(sizes.STEP)
FEATURES = tl.constexpr(sizes.FEATURES)
PLANE_SAMPLES = tl.constexpr(sizes.PLANE_SAMPLES)
NODE_SAMPLES = tl.constexpr(sizes.NODE_SAMPLES)
GOLDEN = tl.constexpr(sizes.GOLDEN)
BASIS_ROUNDS = tl.constexpr(sizes.BASIS_ROUNDS)
DIRECTION_ROUNDS = tl.constexpr(sizes.DIRECTION_ROUNDS)
RIDGE = tl.constexpr(sizes.RIDGE)
FADE = tl.constexpr(sizes.FADE)
LARGEST = tl.constexpr(sizes.LARGEST)
TINY = tl.constexpr(sizes.TINY)


@triton.jit
def sane(x):
    return tl.where(tl.abs(x) < LARGEST, x, 0.0)


@triton.jit
def length_of(lengths, has_lengths, tokens):
    length = tl.load(lengths + tl.program_id(2), has_lengths != 0, tokens)
    return tl.minimum(tl.maximum(length, 0), tokens)


@triton.jit
def bisect(values, room, wanted, CHUNK: tl.constexpr):
    """The `wanted` lowest of `room` FP16 values are those under the first result, and as many of those that
    equal it as the second says. `room` is a multiple of 64, and no value is NaN."""
    code, below = -32768, 0  # codes are FP16's bits, in the order of their values
    for bit in range(16):
        trial = code + (32768 >> bit)
        counts = tl.zeros((CHUNK,), tl.int32)
        for at in range(0, room, CHUNK):
            places = at + tl.arange(0, CHUNK)
            counts += (tl.load(values + places, places < room, float("inf")) < _value_of(trial)).to(tl.int32)
        count = tl.sum(counts)
        holds = (count <= wanted) & (trial <= 0x7C00)  # the codes past infinity's are NaNs
        code, below = tl.where(holds, trial, code), tl.where(holds, count, below)
    return _value_of(code), wanted - below


@triton.jit
def _value_of(code):
    return (code ^ (code >> 15 & 0x7FFF)).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def take(values, bound, ties, taken):
    """One chunk's part in what `bisect` found: which values are taken, and how many were before each.
    Then `ties` and `taken` for the next chunk."""
    under, equal = values < bound, values == bound
    both = under.to(tl.int32) + (equal.to(tl.int32) << 16)  # two counts in one prefix sum
    before, total = tl.cumsum(both, 0) - both, tl.sum(both)
    is_taken = under | (equal & (before >> 16 < ties))
    places = taken + (before & 0xFFFF) + tl.minimum(before >> 16, ties)
    used = tl.minimum(total >> 16, ties)
    return is_taken, places, ties - used, taken + (total & 0xFFFF) + used


@triton.jit
def _picture(plane, lengths, has_lengths, heads, tokens, start, stop):
    """Its first token in a plane, and their number."""
    length = tl.where(plane < heads, tokens, length_of(lengths, has_lengths, tokens))
    first = tl.minimum(start, length)
    return first, tl.minimum(stop, length) - first


@triton.jit
def _index(plane, heads, key_heads):
    """A plane's place in the whole batch."""
    return tl.program_id(2).to(tl.int64) * (heads + key_heads) + plane


@triton.jit
def _rows(plane, tokens, q, k, q_batch, q_token, k_batch, k_token, heads, D: tl.constexpr):
    is_query, sample = plane < heads, tl.program_id(2)
    head = tl.where(is_query, q + sample * q_batch + plane * D, k + sample * k_batch + (plane - heads) * D)
    return head + tokens[:, None] * tl.where(is_query, q_token, k_token) + tl.arange(0, D)[None, :]


@triton.jit
def _sampled(draws, count, MOST: tl.constexpr):
    spread = (draws.to(tl.int64) * GOLDEN & 0xFFFFFFFF) * count >> 32
    return tl.where(count <= MOST, draws, spread.to(tl.int32))


@triton.jit
def raster(order, spare, lengths, has_lengths, heads, key_heads, tokens, start, stop, slots):
    """Programs: [step of slots, plane, sample]."""
    plane, own = tl.program_id(1), tl.program_id(0) * STEP + tl.arange(0, STEP)
    first, count = _picture(plane, lengths, has_lengths, heads, tokens, start, stop)
    found = tl.where(own < count, own + first, tl.where(own < first + count, own - count, own))
    at = _index(plane, heads, key_heads) * slots + own
    tl.store(order + at, found)
    tl.store(spare + at, found)


@triton.jit
def moments(
    q, k, covariances, means, lengths,
    q_batch, q_token, k_batch, k_token, has_lengths, heads, key_heads, tokens, start, stop,
    D: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Programs: [1, plane, sample]."""
    plane, channels = tl.program_id(1), tl.arange(0, D)
    first, count = _picture(plane, lengths, has_lengths, heads, tokens, start, stop)
    drawn = tl.minimum(count, PLANE_SAMPLES)
    products, sums = tl.zeros((D, D), tl.float32), tl.zeros((CHUNK, D), tl.float32)
    for at in range(0, drawn, CHUNK):
        draws = at + tl.arange(0, CHUNK)
        own = first + _sampled(draws, count, PLANE_SAMPLES)
        rows = _rows(plane, own, q, k, q_batch, q_token, k_batch, k_token, heads, D)
        x = sane(tl.load(rows, (draws < drawn)[:, None], 0.0).to(tl.float32)).to(tl.float16)
        products = tl.dot(tl.trans(x), x, products)
        sums += x.to(tl.float32)
    weight = 1.0 / tl.maximum(drawn, 1)
    mean = tl.sum(sums, 0) * weight
    at = _index(plane, heads, key_heads) * D + channels
    tl.store(means + at, mean)
    covariance = products * weight - mean[:, None] * mean[None, :]
    tl.store(covariances + at[:, None] * D + channels[None, :], covariance)


@triton.jit
def _normalized(matrix, D: tl.constexpr):
    """Divided by the mean of its diagonal, which is the second result."""
    diagonal = tl.arange(0, D)[:, None] == tl.arange(0, D)[None, :]
    size = tl.maximum(tl.sum(tl.sum(tl.where(diagonal, matrix, 0.0), 1)) / D, TINY)
    # No entry of a covariance exceeds its trace, unless it is all rounding.
    return tl.minimum(tl.maximum(matrix * (1.0 / size), -1.0 * D), 1.0 * D), size


@triton.jit
def basis(covariances, means, axes, shifts, heads, key_heads, D: tl.constexpr):
    """Programs: [1, plane, sample]. `shifts` gets a gain and an offset for each feature."""
    plane, channels, features = tl.program_id(1), tl.arange(0, D), tl.arange(0, FEATURES)
    square = channels[:, None] * D + channels[None, :]
    is_key, sharing = plane >= heads, heads // key_heads
    other = _index(tl.where(is_key, (plane - heads) * sharing, heads + plane // sharing), heads, key_heads)
    metric = tl.zeros((D, D), tl.float32)
    for reader in range(tl.where(is_key, sharing, 1)):
        mean = tl.where(is_key, tl.load(means + (other + reader) * D + channels), 0.0)
        metric += tl.load(covariances + (other + reader) * D * D + square) + mean[:, None] * mean[None, :]
    metric, _ = _normalized(metric, D)
    metric = (metric + tl.where(channels[:, None] == channels[None, :], RIDGE, 0.0)).to(tl.float16)
    own = _index(plane, heads, key_heads)
    covariance, variance = _normalized(tl.load(covariances + own * D * D + square), D)
    covariance = covariance.to(tl.float16)

    found = (channels[None, :] % FEATURES == features[:, None]).to(tl.float32)
    for _round in range(BASIS_ROUNDS):
        duals = tl.dot(found.to(tl.float16), covariance)
        duals = (duals / tl.maximum(tl.max(tl.abs(duals), 1), TINY)[:, None]).to(tl.float16)
        found = tl.dot(duals, metric)
        duals = duals.to(tl.float32)
        floors = FADE * tl.abs(tl.sum(duals * found, 1)) + TINY
        for i in range(FEATURES):
            here = (features == i)[:, None]
            dual, axis = tl.sum(tl.where(here, duals, 0.0), 0), tl.sum(tl.where(here, found, 0.0), 0)
            overlaps = tl.sum(duals * axis[None, :], 1)
            gain = tl.rsqrt(tl.sum(tl.where(features == i, tl.abs(overlaps) + floors, 0.0)))
            parts = tl.where(features > i, overlaps * gain * gain, 0.0)[:, None]
            duals = tl.where(here, duals * gain, duals - parts * dual[None, :])
            found = tl.where(here, found * gain, found - parts * axis[None, :])

    found, scale = found.to(tl.float16), tl.rsqrt(variance)
    tl.store(axes + (own * FEATURES + features[:, None]) * D + channels[None, :], found)
    centre = tl.sum(found.to(tl.float32) * tl.load(means + own * D + channels)[None, :], 1)
    tl.store(shifts + own * 2 * FEATURES + features, tl.zeros((FEATURES,), tl.float32) + scale)
    tl.store(shifts + (own * 2 + 1) * FEATURES + features, -centre * scale)


@triton.jit
def project(
    q, k, axes, shifts, features, lengths,
    q_batch, q_token, k_batch, k_token, has_lengths, heads, key_heads, tokens, start, stop, slots,
    D: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Programs: [plane, chunk of the picture, sample], so that neighbours read whole rows between them."""
    plane, columns = tl.program_id(0), tl.arange(0, FEATURES)
    first, count = _picture(plane, lengths, has_lengths, heads, tokens, start, stop)
    places = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside, own = (places < count)[:, None], _index(plane, heads, key_heads)
    x = tl.load(_rows(plane, first + places, q, k, q_batch, q_token, k_batch, k_token, heads, D), inside, 0.0)
    directions = tl.load(axes + (own * FEATURES + columns[None, :]) * D + tl.arange(0, D)[:, None])
    gains = shifts + own * 2 * FEATURES + columns
    found = (
        tl.dot(x.to(tl.float16), directions) * tl.load(gains)[None, :] + tl.load(gains + FEATURES)[None, :]
    )
    at = (own * slots + first + places)[:, None] * FEATURES + columns[None, :]
    tl.store(features + at, sane(found).to(tl.float16), inside)


@triton.jit
def _features_of(features, order, places, inside):
    own = tl.load(order + places, inside, 0)
    return tl.load(features + own[:, None] * FEATURES + tl.arange(0, FEATURES)[None, :], inside[:, None], 0.0)


@triton.jit
def _main_direction(features, order, count, CHUNK: tl.constexpr):
    """And where the node's mean lies along it."""
    drawn = tl.minimum(count, NODE_SAMPLES)
    products, sums = tl.zeros((FEATURES, FEATURES), tl.float32), tl.zeros((FEATURES,), tl.float32)
    for at in range(0, drawn, CHUNK):
        draws = at + tl.arange(0, CHUNK)
        x = _features_of(features, order, _sampled(draws, count, NODE_SAMPLES), draws < drawn)
        products = tl.dot(tl.trans(x), x, products)
        sums += tl.sum(x.to(tl.float32), 0)
    weight = 1.0 / tl.maximum(drawn, 1)
    mean = sums * weight
    covariance = products * weight - mean[:, None] * mean[None, :]
    columns = tl.arange(0, FEATURES)
    direction = tl.sum(tl.where(columns[:, None] == columns[None, :], covariance, 0.0), 0)
    gain = 1.0 / tl.maximum(tl.sum(direction), TINY)
    covariance, direction = covariance * gain, direction * gain
    for _round in tl.static_range(DIRECTION_ROUNDS // 2):  # it is symmetric, so either axis serves
        direction = tl.sum(covariance * direction[None, :], 1)
        direction = tl.sum(covariance * direction[:, None], 0)
    direction /= tl.maximum(tl.max(tl.abs(direction)), TINY)
    return direction, tl.sum(direction * mean)


@triton.jit
def split(
    order, spare, features, positions, lengths,
    has_lengths, heads, key_heads, tokens, start, stop, slots, tile, level,
    CHUNK: tl.constexpr,
):  # fmt: skip
    """Programs: [node, plane, sample]. Reads `order` and writes `spare`."""
    node, plane = tl.program_id(0), tl.program_id(1)
    _, count = _picture(plane, lengths, has_lengths, heads, tokens, start, stop)
    leaf = tl.where(plane < heads, tile, BLOCK)
    leaves = tl.cdiv(count, leaf)
    first = (node * leaves >> level) * leaf
    wanted = ((2 * node + 1) * leaves >> level + 1) * leaf - first
    room = ((node + 1) * leaves >> level) * leaf - first
    count = tl.where(
        (wanted > 0) & (wanted < room), tl.minimum(count - first, room), 0
    )  # a leaf is only copied
    own = _index(plane, heads, key_heads) * slots
    features += own * FEATURES
    order, spare, positions = order + own + first, spare + own + first, positions + own + first

    direction, centre = _main_direction(features, order, count, min(CHUNK, NODE_SAMPLES))
    for at in range(0, room, CHUNK):
        places = at + tl.arange(0, CHUNK)
        x = _features_of(features, order, places, places < count).to(tl.float32)
        along = sane(tl.sum(x * direction[None, :], 1) - centre)
        # The other tokens that fill the picture's last leaf stay at its end.
        tl.store(
            positions + places, tl.where(places < count, along, float("inf")).to(tl.float16), places < room
        )
    tl.debug_barrier()

    bound, ties = bisect(positions, room, wanted, CHUNK)
    taken = 0
    for at in range(0, room, CHUNK):
        places = at + tl.arange(0, CHUNK)
        moved = tl.load(order + places, places < room)
        values = tl.load(positions + places, places < room, float("inf"))
        is_taken, before, ties, taken = take(values, bound, ties, taken)
        tl.store(spare + tl.where(is_taken, before, wanted + places - before), moved, places < room)
