// A few rows against NVFP4 weights, or with FP8 E4M3 ones, which are read once and never expanded:
//
//   out = scales * (quantize(round(silu(x))) @ W^T) + bias + offset     SILU, QUANTIZE; FP32 out
//
// Decoding is the only arithmetic left to the ALUs: 16 weight rows are the A operand of a tensor
// core MMA and up to 8 samples its B operand. Code x block scale is exact in 16 bits on both sides.
// A sum may take K in any order, so x is laid out in shared memory in the order that codes decode in.
//
// A block takes 16 rows, and is small enough for all of a layer's to be resident at once. Its SPLITS
// warps take turns along K, 128 columns at a time, each with DEPTH turns in flight from before x is prepared.
#include "formats.cuh"

constexpr int SPLITS = 4, THREADS = 32 * SPLITS, PER_BYTE = FP8 ? 1 : 2, DEPTH = PER_BYTE;
constexpr float HEADROOM = 256;  // E2M1_BIAS x 448 would overflow, so weights decode this much too small

struct Params {
  const u16* x;
  i64 x_stride;
  const u8 *codes, *block_scales;
  const float *input_scale, *weight_scale, *offset;
  const u16* bias;
  float* out;
  i64 samples, rows, width, padded_width, segment_rows;
};

DEVICE Packed<16> prepare(const u16* x, const Nvfp4Quantizer& quantize) {
  float v[16];
  load_values(v, x);
  if constexpr (SILU) {
    UNROLL for (int i = 0; i < 16; ++i) v[i] = silu(v[i]);
  }
  Packed<16> out;  // pair i of each 8 holds columns i and i + 4
  if constexpr (QUANTIZE) {
    const Nvfp4Block block = quantize(Packed<16>::from(v));
    const float s = decode_scale(block.scale);
    UNROLL for (int i = 0; i < 8; ++i) {
      const u32 pair = decode_e2m1((i < 4 ? block.codes.x : block.codes.y) >> i % 4 * 4);
      out.pair[i] = multiply_pairs(multiply_pairs(pair, pack(E2M1_BIAS, E2M1_BIAS)), pack(s, s));
    }
  } else {
    UNROLL for (int i = 0; i < 8; ++i) out.pair[i] = pack(v[i / 4 * 8 + i % 4], v[i / 4 * 8 + i % 4 + 4]);
  }
  return out;
}

// 32 columns of two rows, 8 apart.
struct Turn {
  u32 codes[2][8 / PER_BYTE];
  u32 scales[2];

  // Columns i and i + 4 of the row's `eight`th eight, divided by HEADROOM.
  DEVICE u32 pair(int row, int eight, int i) const {
#if FP8
    // An E4M3 code is a 16-bit float with the exponent's high bits missing.
    const u32 two = __byte_perm(codes[row][2 * eight], codes[row][2 * eight + 1], 0x4000 + 0x1010 * i);
    const u32 small = (two & 0x80008000u) | (two & 0x7f007f00u) >> (HALF ? 1 : 4);
    return HALF ? small : multiply_pairs(small, pack(0x1p120f / HEADROOM, 0x1p120f / HEADROOM));
#else
    const float s = decode_scale(scales[row] >> eight / 2 * 8 & 0xff) * (E2M1_BIAS / HEADROOM);
    return multiply_pairs(decode_e2m1(codes[row][eight] >> 4 * i), pack(s, s));
#endif
  }
};

DEVICE void accumulate(float (&sum)[4], const Turn& turn, const u16* x) {
  UNROLL for (int word = 0; word < 4; ++word) {
    u32 a[2][4];
    UNROLL for (int r = 0; r < 2; ++r)
      UNROLL for (int i = 0; i < 4; ++i) a[r][i] = turn.pair(r, word, i);
    const auto b = Packed<8>::load(x + 8 * word);
    UNROLL for (int i = 0; i < 4; i += 2)
      asm("mma.sync.aligned.m16n8k16.row.col.f32."
#if HALF
          "f16.f16"
#else
          "bf16.bf16"
#endif
          ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
          : "r"(a[0][i]), "r"(a[1][i]), "r"(a[0][i + 1]), "r"(a[1][i + 1]), "r"(b.pair[i]), "r"(b.pair[i + 1]));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 9) gemv(const __grid_constant__ Params p) {
  extern __shared__ uint4 shared[];  // x: [SAMPLES][pitch]
  __shared__ float partial[SPLITS][SAMPLES][16];
  const u32 lane = threadIdx.x % 32, split = threadIdx.x / 32;
  const u32 rows = p.rows, width = p.padded_width, first_sample = blockIdx.y * SAMPLES;
  const u32 span = (width + 127) / 128 * 128, pitch = span + 8;  // 16 bytes of skew between samples
  u16* xs = reinterpret_cast<u16*>(shared);
  const u32 first = blockIdx.x * 16, row_bytes = width / PER_BYTE;
  if (threadIdx.x == 0) {  // the weights do not depend on the kernel before
    warm_l2(p.codes + u64(first) * row_bytes, min(rows - first, 16) * row_bytes);
    if constexpr (!FP8) warm_l2(p.block_scales + u64(blockIdx.x) * width, width);
    if (p.offset) asm volatile("prefetch.global.L2 [%0];" :: "l"(p.offset + first));
  }
  await_predecessor();

  // Rows past the last read the last one's codes, and the padding of the scales.
  const u32 row = first + lane / 4;
  const u8* codes[2] = {p.codes + u64(min(row, rows - 1)) * row_bytes, p.codes + u64(min(row + 8, rows - 1)) * row_bytes};
  const u8* scales = p.block_scales + swizzled(row, 0, width / 64);
  const auto request = [&](Turn& turn, u32 start) {
    const u32 column = start + lane % 4 * 32;
    turn = {};
    if (column >= width) return;
    UNROLL for (int r = 0; r < 2; ++r) {
      UNROLL for (int part = 0; part < 2 / PER_BYTE; ++part) {
        const uint4 v = reinterpret_cast<const uint4*>(codes[r] + column / PER_BYTE)[part];
        u32* to = turn.codes[r] + 4 * part;
        to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
      }
      if constexpr (!FP8) turn.scales[r] = *reinterpret_cast<const u16*>(scales + swizzled(8 * r, column / 16, 0));
    }
  };
  Turn turns[DEPTH];
  UNROLL for (int d = 0; d < DEPTH; ++d) request(turns[d], (split + d * SPLITS) * 128);

  const float input_scale = QUANTIZE ? *p.input_scale : 1.0f;
  const Nvfp4Quantizer quantize(input_scale);
  for (u32 sample = 0; sample < SAMPLES; ++sample)
    for (u32 column = threadIdx.x * 16; column < span; column += THREADS * 16) {
      const bool real = column < p.width && first_sample + sample < p.samples;
      const auto block = real ? prepare(p.x + (first_sample + sample) * p.x_stride + column, quantize) : Packed<16>{};
      block.store(xs + sample * pitch + column);
    }
  __syncthreads();

  float sum[4] = {};
  for (u32 start = split * 128; start < width;)
    UNROLL for (int d = 0; d < DEPTH; ++d, start += SPLITS * 128) {
      if (start < width) accumulate(sum, turns[d], xs + lane / 4 % SAMPLES * pitch + start + lane % 4 * 32);
      request(turns[d], start + DEPTH * SPLITS * 128);
    }
  UNROLL for (int i = 0; i < 4; ++i)
    if (const u32 sample = lane % 4 * 2 + i % 2; sample < SAMPLES)
      partial[split][sample][lane / 4 + i / 2 * 8] = sum[i];
  __syncthreads();

  const u32 sample = threadIdx.x / 16, channel = first + threadIdx.x % 16;
  if (sample >= SAMPLES || first_sample + sample >= p.samples || channel >= rows) return;
  float total = 0;
  UNROLL for (int s = 0; s < SPLITS; ++s) total += partial[s][sample][threadIdx.x % 16];
  total *= p.weight_scale[channel / u32(p.segment_rows)] * input_scale * HEADROOM;
  if (p.bias) total += unpack(p.bias[channel]).x;
  if (p.offset) total += p.offset[channel];
  p.out[u64(first_sample + sample) * rows + channel] = total;
}
