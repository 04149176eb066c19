# mypy: ignore-errors
"""The kernels between a decoder's convolutions. `pixels.triton` compiles and launches them.

A block works within one row of one frame, so only the row's address needs 64 bits. A tile is PIXELS x LANES,
where LANES is the power of two that holds the C channels. It gives each thread 16 bytes, and TILES of them
are loaded before the first is used. Memory sets the speed, which leaves time for idle lanes, and for choosing
at run time what would otherwise be many builds. A tensor that a call does without is a null pointer.

`transform_pixels` adds its tiles up, normalizes, scales and shifts them, and applies SiLU. Before a causal
convolution, the grid has HISTORY more frames, whose blocks copy the past, and the last two frames are stored
twice.
`pixel_moments` adds up ROUNDS times as many, and sums each channel's values and their squares. It does so
about its first pixel, in FP32, and moves the origin back in FP64, so a large mean costs the variance nothing.
`group_affine` gathers those sums for one group, and writes its channels' scales and shifts.

SPREAD, SOURCE: `Sum.spread`, and the number of that residual's channels.
PADDING: `Sum.padding`.
"""

import triton
import triton.language as tl

from surgery.ops.pixels import records

HISTORY = tl.constexpr(records.HISTORY)
TILES = tl.constexpr(4)
ROUNDS = tl.constexpr(16)
GATHERED = tl.constexpr(2048)  # sums that `group_affine` reads at once
LEAST_FP16_SQUARE = tl.constexpr(2.0**-28)
LEAST_SQUARES = tl.constexpr(1e-24)  # as in torch's `normalize`


@triton.jit
def _given(pointer):
    return pointer.to(tl.int64) != 0


@triton.jit
def _row(plane, y, height, size):
    """Where a row of `size` elements starts."""
    return (plane.to(tl.int64) * height + y) * size


@triton.jit
def _for_each_pixel(vector, absent, C: tl.constexpr, LANES: tl.constexpr, PIXELS: tl.constexpr):
    """Loaded in a tile's shape. As one row, it would draw the tiles through shared memory into its layout."""
    c = tl.arange(0, LANES)[None, :]
    return tl.load(vector + tl.broadcast_to(c, (PIXELS, LANES)), (c < C) & _given(vector), absent)


@triton.jit
def _load(row, x, width, wanted, C: tl.constexpr, LANES: tl.constexpr, PADDING: tl.constexpr = 0):
    c = tl.arange(0, LANES)[None, :]
    return tl.load(row + x * (C + PADDING) + c, (x < width) & (c < C) & wanted, 0.0)


@triton.jit
def _store(row, x, width, wanted, tile, C: tl.constexpr, LANES: tl.constexpr):
    c = tl.arange(0, LANES)[None, :]
    tl.store(row + x * C + c, tile.to(row.dtype.element_ty), (x < width) & (c < C) & wanted)


@triton.jit
def _added(
    values, residual, sample, frame, y, x, frames, height, width, folded, source_frames,
    C: tl.constexpr, LANES: tl.constexpr,
    SPREAD: tl.constexpr = 0, SOURCE: tl.constexpr = 0, PADDING: tl.constexpr = 0,
):  # fmt: skip
    """The pixels `x` of a `Sum` without its bias, in FP32. Idle lanes hold zeros. `folded` is 0 or 1."""
    plane, stored = sample * frames + frame, ((width >> folded) + folded) << 2 * folded
    values += _row(plane, (y + folded) >> folded, (height >> folded) + folded, stored * (C + PADDING))
    place = ((x + folded) >> folded << 2 * folded) + 2 * (y & folded) + (x & folded)
    first = _load(values, place, stored, x < width, C, LANES, PADDING)
    if SPREAD:
        c, late = tl.arange(0, LANES)[None, :], frame + source_frames * SPREAD - frames
        residual += _row(sample * source_frames + late // SPREAD, y >> 1, height >> 1, (width >> 1) * SOURCE)
        turn = 4 * (late % SPREAD) + 2 * (y & 1) + (x & 1)
        channel = (4 * SPREAD * c + turn) // (4 * SPREAD * C // SOURCE)
        second = tl.load(residual + (x >> 1) * SOURCE + channel, (x < width) & (c < C), 0.0)
    else:
        second = _load(residual + _row(plane, y, height, width * C), x, width, _given(residual), C, LANES)
    return first.to(tl.float32) + second.to(tl.float32)


@triton.jit
def _rms_normalized(h, dtype: tl.constexpr, C: tl.constexpr):
    squares = tl.sum(h * h, 1, keep_dims=True)
    factor = tl.rsqrt(tl.maximum(squares, LEAST_SQUARES) * (1.0 / C))
    if dtype == tl.float16:
        factor = tl.where(squares < C * LEAST_FP16_SQUARE, float("nan"), factor)
    return h * factor


@triton.jit
def _silu(x):
    """By tanh, which is one instruction. An exponential and a division would outlast the memory's time."""
    half = 0.5 * x
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    return half + half * tanh


@triton.jit
def transform_pixels(
    values, bias, residual, total, scale, shift, past, kept, out,
    frames, height, width, folded, source_frames, rms, silu, scale_step, shift_step, lead, past_frames,
    C: tl.constexpr, LANES: tl.constexpr, PIXELS: tl.constexpr,
    SPREAD: tl.constexpr, SOURCE: tl.constexpr, PADDING: tl.constexpr,
):  # fmt: skip
    x, y = tl.program_id(0) * (TILES * PIXELS) + tl.arange(0, PIXELS)[:, None], tl.program_id(1)
    sample, frame = tl.program_id(2) // (lead + frames), tl.program_id(2) % (lead + frames) - lead
    slot, keeps_total = frame - frames + HISTORY, _given(total)
    keeps = (lead != 0) & (slot >= 0)
    out += _row(tl.program_id(2), y, height, width * C)
    kept += _row(sample * HISTORY + slot, y, height, width * C)

    if frame < 0:
        earlier = past + _row((sample + 1) * past_frames + frame, y, height, width * C)
        copies = ()
        for i in tl.static_range(TILES):
            copies += (_load(earlier, x + i * PIXELS, width, past_frames + frame >= 0, C, LANES),)
        for i in tl.static_range(TILES):
            _store(out, x + i * PIXELS, width, True, copies[i], C, LANES)
            _store(kept, x + i * PIXELS, width, keeps, copies[i], C, LANES)
        return

    tiles = ()
    for i in tl.static_range(TILES):
        tile = _added(
            values, residual, sample, frame, y, x + i * PIXELS, frames, height, width, folded, source_frames,
            C, LANES, SPREAD, SOURCE, PADDING,
        )  # fmt: skip
        tiles += (tile,)
    biases = _for_each_pixel(bias, 0.0, C, LANES, PIXELS)
    scales = _for_each_pixel(scale + sample * scale_step * C, 1.0, C, LANES, PIXELS)
    shifts = _for_each_pixel(shift + sample * shift_step * C, 0.0, C, LANES, PIXELS)
    total += _row(sample * frames + frame, y, height, width * C)
    for i in tl.static_range(TILES):
        h = tiles[i] + biases
        _store(total, x + i * PIXELS, width, keeps_total, h, C, LANES)
        if rms != 0:
            h = _rms_normalized(h, out.dtype.element_ty, C)
        h = h * scales + shifts
        if silu != 0:
            h = _silu(h)
        _store(out, x + i * PIXELS, width, True, h, C, LANES)
        _store(kept, x + i * PIXELS, width, keeps, h, C, LANES)


@triton.jit
def pixel_moments(
    values, bias, residual, total, moments, height, width, folded,
    C: tl.constexpr, LANES: tl.constexpr, PIXELS: tl.constexpr,
):  # fmt: skip
    start, y, sample = tl.program_id(0) * (ROUNDS * TILES * PIXELS), tl.program_id(1), tl.program_id(2)
    stop, keeps_total = tl.minimum(start + ROUNDS * TILES * PIXELS, width), _given(total)
    total += _row(sample, y, height, width * C)
    biases, first = _for_each_pixel(bias, 0.0, C, LANES, PIXELS), start + tl.zeros((PIXELS, 1), tl.int32)
    origins = _added(values, residual, sample, 0, y, first, 1, height, width, folded, 0, C, LANES) + biases
    tl.debug_barrier()  # `total` may be `values`

    sums, squares = tl.zeros((PIXELS, LANES), tl.float32), tl.zeros((PIXELS, LANES), tl.float32)
    for left in range(start, stop, TILES * PIXELS):
        x, tiles = left + tl.arange(0, PIXELS)[:, None], ()
        for i in tl.static_range(TILES):
            at = x + i * PIXELS
            tiles += (_added(values, residual, sample, 0, y, at, 1, height, width, folded, 0, C, LANES),)
        for i in tl.static_range(TILES):
            h = tiles[i] + biases
            _store(total, x + i * PIXELS, width, keeps_total, h, C, LANES)
            distance = tl.where(x + i * PIXELS < width, h - origins, 0.0)
            sums += distance
            squares += distance * distance

    c, origin = tl.arange(0, LANES)[None, :], tl.max(origins, 0, keep_dims=True)
    origin, offset = origin.to(tl.float64), tl.sum(sums, 0, keep_dims=True).to(tl.float64)
    whole = offset + origin * (stop - start).to(tl.float64)
    squared = tl.sum(squares, 0, keep_dims=True).to(tl.float64) + origin * (offset + whole)
    moments += (_row(sample, y, height, tl.num_programs(0)) + tl.program_id(0)) * (2 * C)
    tl.store(moments + c, whole, c < C)
    tl.store(moments + C + c, squared, c < C)


@triton.jit
def group_affine(moments, weight, bias, scale, shift, parts, size, height, width, eps):
    """`moments` is `[B, parts, 2, C]`, and a group has `size` channels."""
    channels, first, sample = tl.num_programs(0) * size, tl.program_id(0) * size, tl.program_id(1)
    moments += sample.to(tl.int64) * parts * 2 * channels + first
    sums, squares = tl.zeros((GATHERED,), tl.float64), tl.zeros((GATHERED,), tl.float64)
    for start in range(0, parts * size, GATHERED):
        index = start + tl.arange(0, GATHERED)
        place, inside = (
            moments + (index // size).to(tl.int64) * 2 * channels + index % size,
            index < parts * size,
        )
        sums += tl.load(place, inside, 0.0)
        squares += tl.load(place + channels, inside, 0.0)

    count = (height.to(tl.int64) * width * size).to(tl.float64)
    mean = tl.sum(sums) / count
    variance = tl.abs(tl.sum(squares) / count - mean * mean)  # rounding may leave it just under zero
    factor = tl.rsqrt(variance.to(tl.float32) + eps)
    for start in range(first, first + size, 256):
        c = start + tl.arange(0, 256)
        ours = c < first + size
        gain = tl.load(weight + c, ours) * factor
        tl.store(scale + sample * channels + c, gain, ours)
        tl.store(shift + sample * channels + c, tl.load(bias + c, ours) - mean.to(tl.float32) * gain, ours)
