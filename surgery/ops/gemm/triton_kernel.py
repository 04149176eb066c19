# mypy: ignore-errors
"""The Triton GEMM. `gemm.triton` compiles and launches it.

    y = round(w_scale[segment] x x_scale x factor x (x @ w.T) + bias)
    y = round(gelu(y))                        or    y = round(residual + y x (gate + table))
    y = round(round(silu(a)) x b)             SwiGLU: a and b are y's slices of 64 columns, in turn
    dense = y, and/or codes = quantize(y / (out_factor x out_scale))

x is [M, K] and w is [N, K], both 16-bit, E4M3, or E2M1 pairs with swizzled E4M3 block scales.
With `V.token_scales` each row of x has its own scale, and with `V.row_scales` each row of w.
Each block is persistent: it walks over output tiles, in groups of 1,024 rows so that L2 serves both
operands, and loads the next tile's operands while it finishes the current one. The epilogue takes
the accumulator in slices of columns, to bound registers and shared memory. `round` is to the
model's dtype. Operands read as zero beyond their edges, which also makes the output's padding zero.

`V` is a `gemm.triton.Variant`. With `V.tma`, from Hopper on, the matrices are tensor descriptors and
the kernel may start while its predecessor drains. Otherwise they are pointers.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from surgery.ops.triton_dot import dot


@triton.jit
def gemm(
    x, w, x_block_scales, w_block_scales, dense, codes, block_scales,
    w_scale, x_scale, bias, out_scale, residual, gate, table,
    M, N, K, segment_rows, x_scale_size, bias_size, table_size, tokens, column,
    x_stride, w_stride, dense_stride, codes_stride,
    residual_batch_stride, residual_token_stride,
    gate_batch_stride, gate_token_stride,
    factor, out_factor,
    V: tl.constexpr,
):  # fmt: skip
    if V.tma:  # as `await_predecessor` in common.cuh
        gdc_launch_dependents()
        gdc_wait()
    tiles_m = tl.cdiv(M, V.block_m)
    tiles_n = tl.cdiv(N, V.block_n)
    steps = tl.cdiv(K, V.block_k)
    tl.assume(steps > 0)

    inverse = (0.0, 0.0, 0.0)
    if V.format is not None:
        tensor_scale = tl.load(out_scale) * out_factor
        high, low = _reciprocal(tensor_scale * 6.0 if V.format == "nvfp4" else tensor_scale)
        inverse = (tensor_scale, high, low)
    affine = (w_scale, tl.load(x_scale, x_scale_size > 0, 1.0), factor, segment_rows, bias, bias_size)
    stream = (residual, residual_batch_stride, residual_token_stride, tokens)
    gates = (gate, gate_batch_stride, gate_token_stride, table, table_size)

    # The epilogue counts tiles for itself: the pipeliner runs the loads several steps ahead of it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(
        tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0),
        flatten=V.tma, disallow_acc_multi_buffer=V.single_accumulator,
    ):  # fmt: skip
        m, n = _tile_origin(tile, tiles_m, tiles_n, V)
        acc = tl.zeros((tl.constexpr(V.block_m), tl.constexpr(V.block_n)), tl.float32)
        for step in range(steps):
            a = _load(x, m, step * V.block_k, M, K, x_stride, V.block_m, V)
            b = _load(w, n, step * V.block_k, N, K, w_stride, V.block_n, V)
            if V.operands == "nvfp4":
                a_scales = _load_block_scales(x_block_scales, m, step, V.block_m, V)
                b_scales = _load_block_scales(w_block_scales, n, step, V.block_n, V)
                if V.emulate_dot:
                    acc = tl.dot(_decode(a, a_scales), _decode(b, b_scales).T, acc)
                else:
                    acc = tl.dot_scaled(a, a_scales, "e2m1", b.T, b_scales, "e2m1", acc)
            else:
                acc = dot(a, b.T, acc, V.unit_scales)

        finished += tl.num_programs(0)
        m, n = _tile_origin(finished, tiles_m, tiles_n, V)
        # Whatever the slices read is requested at once, or each would wait for memory in turn.
        if V.residual:
            _prefetch_residual(m, n, M, N, stream, V)
        scales, biases = _load_affine(n, N, affine, V)
        if V.token_scales:
            acc *= tl.load(x_scale + tl.minimum(m + tl.arange(0, V.block_m), M - 1))[:, None]
        slices = _slice(acc, V)
        for i in tl.static_range(0, V.block_n // V.slice_n, 2 if V.swiglu else 1):
            first, width = n + i * V.slice_n, N
            y = _scaled(slices[i], scales[i], biases[i], w_scale, first, N, V)
            if V.swiglu:
                b = _scaled(slices[i + 1], scales[i + 1], biases[i + 1], w_scale, first + V.slice_n, N, V)
                y = (_silu(y.to(tl.float32)).to(y.dtype).to(tl.float32) * b.to(tl.float32)).to(y.dtype)
                first, width = first // 2, N // 2
            if V.gelu:
                y = _gelu(y.to(tl.float32)).to(y.dtype)
            if V.residual:
                y = _add_residual(y, m, first, M, N, stream, gates, V)
            if V.dense:
                _store(dense, y, m, column + first, M, column + width, dense_stride, V)
            end = column + tl.cdiv(width, 64) * 64
            if V.format == "e4m3":
                quotient = _divide(y.to(tl.float32), inverse[1], inverse[2])
                _store(codes, _encode_e4m3(quotient, V), m, column + first, M, end, codes_stride, V)
            if V.format == "nvfp4":
                pairs, e4m3 = _quantize_nvfp4(y.to(tl.float32), inverse, V)
                _store(codes, pairs, m, (column + first) // 2, M, end // 2, codes_stride, V)
                _store_block_scales(block_scales, e4m3, m, column + first, M, end, codes_stride // 32)


@triton.jit
def _tile_origin(tile, tiles_m, tiles_n, V: tl.constexpr):
    group = 1024 // V.block_m
    first = tile // (group * tiles_n) * group
    height = tl.minimum(tiles_m - first, group)
    within = tile % (group * tiles_n)
    return (first + within % height) * V.block_m, within // height * V.block_n


@triton.jit
def _load(matrix, row, column, height, width, stride, ROWS: tl.constexpr, V: tl.constexpr):
    if V.tma:
        tile = matrix.load([row, column])
    else:
        rows = row + tl.arange(0, ROWS)[:, None]
        columns = column + tl.arange(0, V.block_k)[None, :]
        tile = tl.load(matrix + rows * stride + columns, (rows < height) & (columns < width), 0.0)
    return tile


@triton.jit
def _store(matrix, tile, row, column, height, width, stride, V: tl.constexpr):
    if V.tma:
        matrix.store([row, column], tile)
    else:
        rows = row + tl.arange(0, tile.shape[0])[:, None]
        columns = column + tl.arange(0, tile.shape[1])[None, :]
        tl.store(matrix + rows * stride + columns, tile, (rows < height) & (columns < width))


@triton.jit
def _load_block_scales(scales, row, step, ROWS: tl.constexpr, V: tl.constexpr):
    """Row-major `[ROWS, blocks]`. A swizzled tile is 512 bytes and covers 32 bytes of 128 rows."""
    tiles: tl.constexpr = V.block_k // 32
    swizzled = scales.load([0, row // 128, step * tiles, 0, 0])
    return swizzled.reshape(ROWS // 128, tiles, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(ROWS, tiles * 4)


@triton.jit
def _store_block_scales(out, scales, row, column, height, width, tiles_per_row):
    tiles: tl.constexpr = scales.shape[1] // 4
    rows = row + tl.arange(0, scales.shape[0])[:, None, None]
    tile = column // 64 + tl.arange(0, tiles)[None, :, None]
    offsets = (rows // 128 * tiles_per_row + tile) * 512 + rows % 32 * 16 + rows % 128 // 32 * 4
    values = tl.where(rows < height, scales.reshape(scales.shape[0], tiles, 4), 0).to(tl.uint8)
    tl.store(out + offsets + tl.arange(0, 4)[None, None, :], values, tile < width // 64)


@triton.jit
def _decode(pairs, scales):
    """Code x block scale, exact in FP16. An E2M1 code is the top of an FP16 that is 2^14 too small."""
    codes = tl.join(pairs & 15, pairs >> 4).to(tl.uint16).reshape(scales.shape[0], scales.shape[1], 16)
    small = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True)
    values = small * 16384.0 * scales.to(tl.float16)[:, :, None]
    return values.reshape(scales.shape[0], scales.shape[1] * 16)


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _slice(tile, V: tl.constexpr):
    if V.block_n == V.slice_n:
        slices = (tile,)
    elif V.block_n == 2 * V.slice_n:
        slices = _halves(tile)
    else:
        left, right = _halves(tile)
        slices = _halves(left) + _halves(right)
    return slices


@triton.jit
def _load_affine(n, N, affine, V: tl.constexpr):
    """Each slice's multiplier and bias."""
    w_scale, x_scale, factor, segment_rows, bias, bias_size = affine
    scale = (x_scale if V.row_scales else tl.load(w_scale + n // segment_rows) * x_scale) * factor
    scales, biases = (), ()
    for i in tl.static_range(V.block_n // V.slice_n):
        columns = n + i * V.slice_n + tl.arange(0, V.slice_n)[None, :]
        if V.scale_per_column:
            scales += (tl.load(w_scale + tl.minimum(columns, N - 1) // segment_rows) * x_scale * factor,)
        else:
            scales += (scale,)
        biases += (tl.load(bias + columns, columns < bias_size, 0.0),)
    return scales, biases


@triton.jit
def _scaled(sums, scale, bias, w_scale, first, N, V: tl.constexpr):
    if V.row_scales:  # a slice at a time: there are no registers for all of them
        columns = first + tl.arange(0, V.slice_n)[None, :]
        scale = tl.load(w_scale + columns, columns < N, 0.0) * scale
    return (sums * scale + bias.to(tl.float32)).to(bias.dtype)


@triton.jit
def _silu(x):
    return x / (1.0 + tl.exp(-x))


@triton.jit
def _residual_rows(m, M, stream, V: tl.constexpr):
    residual, batch_stride, token_stride, tokens = stream
    rows = tl.minimum(m + tl.arange(0, V.block_m), M - 1)[:, None]
    sample, token = rows // tokens, rows % tokens
    return residual + sample * batch_stride + token * token_stride, sample, token


@triton.jit
def _prefetch_residual(m, n, M, N, stream, V: tl.constexpr):
    lines = tl.minimum(n + 64 * tl.arange(0, V.block_n // 64), N - 1)[None, :]
    addresses = _residual_rows(m, M, stream, V)[0] + lines
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1
    )


@triton.jit
def _tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _gelu(x):
    half = 0.5 * x
    return half + half * _tanh(x * (0.7978845608028654 + 0.035677408136300125 * x * x))


@triton.jit
def _add_residual(y, m, first, M, N, stream, gates, V: tl.constexpr):
    gate, gate_batch_stride, gate_token_stride, table, table_size = gates
    rows, sample, token = _residual_rows(m, M, stream, V)
    columns = first + tl.arange(0, V.slice_n)[None, :]
    x = tl.load(rows + columns, columns < N, 0.0).to(tl.float32)
    branch = y.to(tl.float32)
    if V.gate_dtype is not None:
        at = columns
        if V.gate_per_row:
            at = sample * gate_batch_stride + token * gate_token_stride + columns
        row = tl.load(gate + at, columns < N, 0.0).to(tl.float32)
        branch *= row + tl.load(table + columns, columns < table_size, 0.0)
    return (x + branch).to(y.dtype)


@triton.jit
def _reciprocal(divisor):
    """`high + low` is `1 / divisor` to 42 bits. Both are positive, so zero and infinity keep their sign."""
    high = ((1.0 / divisor).to(tl.int32, bitcast=True) - 4).to(tl.float32, bitcast=True)
    return high, tl.fma(-divisor, high, 1.0) * high


@triton.jit
def _divide(x, high, low):
    return tl.fma(x, high, x * low)


@triton.jit
def _quantize_nvfp4(y, inverse, V: tl.constexpr):
    """FP32 `[rows, columns]` to E2M1 pairs and row-major block scales, as `formats.quantize_nvfp4`."""
    tensor_scale, high, low = inverse
    blocks = y.reshape(y.shape[0], y.shape[1] // 16, 16)
    # Compared as integers, NaN is the largest magnitude and reaches the block's scale.
    largest = tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True)
    scales = _encode_e4m3(_divide(largest, high, low), V)
    step = (scales.to(tl.float32) * tensor_scale)[:, :, None]
    step_high, step_low = _reciprocal(step)
    quotients = _divide(blocks, tl.where(step > 0, step_high, 0.0), tl.where(step > 0, step_low, 0.0))
    even, odd = quotients.reshape(y.shape[0], y.shape[1] // 2, 2).split()
    if V.hardware_e2m1:
        pairs = tl.inline_asm_elementwise(
            "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, $2, $1; cvt.u32.u8 $0, pair; }",
            "=r,f,f", [even, odd], tl.int32, True, 1,
        )  # fmt: skip
    else:
        pairs = _encode_e2m1(even) | _encode_e2m1(odd) << 4
    return pairs.to(tl.uint8), scales.to(tl.uint8, bitcast=True)


@triton.jit
def _encode_e2m1(x):
    """As `formats.encode_e2m1`. Adding 2^23 rounds to an integer and leaves it in the low bits."""
    size = tl.minimum(tl.abs(x), 6.0)
    code = tl.minimum(tl.minimum(size * 2.0 + 8388608.0, size + 8388610.0), size * 0.5 + 8388612.0)
    return code.to(tl.int32, bitcast=True) & 7 | x.to(tl.int32, bitcast=True) >> 28 & 8


@triton.jit
def _encode_e4m3(x, V: tl.constexpr):
    if V.tma:
        codes = x.to(tl.float8e4nv)
    else:  # for Ada, Triton's cast goes through FP16 and so rounds twice
        pair = tl.inline_asm_elementwise(
            "cvt.rn.satfinite.e4m3x2.f32 $0, $1, $1;", "=h,f", [x], tl.int16, True, 1
        )
        codes = pair.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    return codes
