// E4M3 and NVFP4 conversions. They give the same bytes as surgery/formats.py.
#pragma once
#include "common.cuh"

// x / d in two instructions. `high + low` is 1 / d to 44 bits, so the quotient of a 16-bit x is
// the correctly rounded one. A plain reciprocal would move up to 0.6% of codes: calibrated scales
// come from 16-bit values, which puts many quotients on a rounding tie.
struct Divisor {
  float high, low;

  DEVICE explicit Divisor(float d) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(high) : "f"(d));
    high *= 1.0f - 0x1p-22f;  // keeps `low` positive, so infinities and -0 survive
    low = fmaf(-d, high, 1.0f) * high;
  }
  DEVICE float operator()(float x) const { return fmaf(x, high, __fmul_rn(x, low)); }
};

// Two values to two E4M3 bytes: nearest even, saturating, NaN kept.
DEVICE u32 encode_e4m3(float even, float odd) {
#if __CUDA_ARCH__ >= 890
  u16 two;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(two) : "f"(even), "f"(odd));
  return two;
#else
  const auto one = [](float value) -> u32 {
    const float size = fminf(fabsf(value), 448.0f);
    const u32 bits = __float_as_uint(size);
    const u32 normal = (bits + 0x7ffff + (bits >> 20 & 1) >> 20) - (120 << 3);
    const u32 code = size < 0x1p-6f ? __float2uint_rn(size * 512.0f) : normal;
    return value != value ? 0x7f : code | (__float_as_uint(value) >> 24 & 0x80);
  };
  return one(even) | one(odd) << 8;
#endif
}

DEVICE u32 encode_e4m3(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
  u32 four;  // written as one block, the second conversion merges into the first
  asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
      " mov.b32 %0, {a, b};}" : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
#else
  return encode_e4m3(a, b) | encode_e4m3(c, d) << 16;
#endif
}

// A block scale, which is never negative.
DEVICE float decode_scale(u32 byte) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(byte)));
  return unpack_f16(pair).x;
#else
  return (byte & 0x7f) == 0x7f ? __uint_as_float(0x7fffffff) : __uint_as_float((byte & 0x7f) << 20) * 0x1p120f;
#endif
}

// Eight values under 7 in magnitude to E2M1 codes, the first in the lowest nibble.
DEVICE u32 encode_e2m1(const float* v) {
  u32 codes = 0;
#if __CUDA_ARCH__ >= 1000
  asm("{.reg .b8 a, b, c, d;"
      " cvt.rn.satfinite.e2m1x2.f32 a, %2, %1; cvt.rn.satfinite.e2m1x2.f32 b, %4, %3;"
      " cvt.rn.satfinite.e2m1x2.f32 c, %6, %5; cvt.rn.satfinite.e2m1x2.f32 d, %8, %7;"
      " mov.b32 %0, {a, b, c, d};}"
      : "=r"(codes) : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "f"(v[4]), "f"(v[5]), "f"(v[6]), "f"(v[7]));
  return codes;
#else
  // The code of a magnitude a is round(min(2a, a + 2, a/2 + 4)). Adding 2^23 rounds each line to
  // nearest even and leaves the integer in the low bits; the sum of the high bits is a constant.
  UNROLL for (int i = 7; i >= 0; --i) {
    const float a = fabsf(v[i]);
    const int code = min(min(__float_as_int(fmaf(a, 2.0f, 0x1p23f)), __float_as_int(a + (0x1p23f + 2))),
                         __float_as_int(fmaf(a, 0.5f, 0x1p23f + 4)));
    codes = __funnelshift_l(__float_as_uint(v[i]), codes, 1) * 8 + code;
  }
  return codes - 0x4b000000u * 0x11111111u;
#endif
}

// The codes in bits 0-3 and 16-19 as a pair, each divided by E2M1_BIAS: an E2M1 code is a 16-bit
// float with the exponent's high bits missing.
constexpr float E2M1_BIAS = HALF ? 0x1p14f : 0x1p126f;
DEVICE u32 decode_e2m1(u32 codes) {
  if constexpr (HALF) return (codes << 12 & 0x80008000u) | (codes << 9 & 0x0e000e00u);
  return (codes & 0x000f000fu) * 0x1040 & 0x81c081c0u;  // both shifts in one multiplication
}

// The largest magnitude of a block, or NaN if it holds one.
DEVICE float block_max(const Packed<16>& x) {
  const auto larger = [](u32 a, u32 b) {
    u32 pair;
#if __CUDA_ARCH__ >= 860
    asm("max.NaN.xorsign.abs." PAIR " %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
#else
    asm("max.NaN." PAIR " %0, %1, %2;" : "=r"(pair) : "r"(a & 0x7fff7fffu), "r"(b & 0x7fff7fffu));
#endif
    return pair;
  };
  const u32 pair = larger(larger(larger(x.pair[0], x.pair[1]), larger(x.pair[2], x.pair[3])),
                          larger(larger(x.pair[4], x.pair[5]), larger(x.pair[6], x.pair[7])));
  return fabsf(unpack(larger(pair, __byte_perm(pair, 0, 0x1032))).y);
}

struct Nvfp4Block {
  uint2 codes;
  u32 scale;
};

struct Nvfp4Quantizer {
  float tensor_scale;
  Divisor by_range;

  DEVICE explicit Nvfp4Quantizer(float scale) : tensor_scale(scale), by_range(6.0f * scale) {}

  DEVICE Nvfp4Block operator()(const Packed<16>& x) const {
    const float largest = block_max(x);
    const u32 scale = encode_e4m3(by_range(largest), 0.0f);
    const float step = decode_scale(scale) * tensor_scale;
    const Divisor by_step(step);
    float v[16];
    x.to(v);
    if (largest < 6.9f * step) {
      UNROLL for (int i = 0; i < 16; ++i) v[i] = by_step(v[i]);
    } else {  // rare: the scale saturated, underflowed or is NaN
      UNROLL for (int i = 0; i < 16; ++i) v[i] = copysignf(step > 0 ? fminf(by_step(fabsf(v[i])), 6.0f) : 0, v[i]);
    }
    return {make_uint2(encode_e2m1(v), encode_e2m1(v + 8)), scale};
  }
};

// Where the scale of (row, block) lies in the 128x4 tile order; `tiles` is padded K / 64.
DEVICE i64 swizzled(u32 row, u32 block, u32 tiles) {
  return (u64(row / 128) * (tiles * 512) + (row % 32 * 16 + row / 32 % 4 * 4)) + (block / 4 * 512 + block % 4);
}
