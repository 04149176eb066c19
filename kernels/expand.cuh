// Packed NVFP4 [rows, K/2] to a matrix that tensor cores without FP4 can read:
//
//   NARROW      E4M3(code * block scale / 8)
//   otherwise   code * block scale in the model's dtype, which is exact; BY_SEGMENT: times the segment's scale
//
// A thread writes 16 bytes in each of four rows, 32 apart: those whose block scales share one
// 16-byte line of the swizzled layout. A piece is eight warps' work, and covers a 128-byte run of such lines.
#pragma once
#include "formats.cuh"

struct Expansion {
  const u8 *codes, *block_scales;
  u8* out;
  const float* scale;
  i64 rows, width, segment_rows, strips;

  DEVICE u32 pieces() const { return (u32(rows) + 127) / 128 * 4 * u32(strips); }
};

// A block as E4M3(code * scale / 8). It has only eight magnitudes: round those once, then look the
// codes up with byte permutes.
DEVICE uint4 to_e4m3(uint2 codes, u32 scale) {
#if __CUDA_ARCH__ >= 890
  u32 s;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(s) : "h"(u16(scale * 0x101)));
  const auto magnitudes = [&](u32 first, u32 second) {  // two FP16 pairs of E2M1 values over 8
    u32 four;
    asm("{.reg .b32 x, y; .reg .b16 a, b; mul.f16x2 x, %1, %2; mul.f16x2 y, %1, %3;"
        " cvt.rn.satfinite.e4m3x2.f16x2 a, x; cvt.rn.satfinite.e4m3x2.f16x2 b, y; mov.b32 %0, {a, b};}"
        : "=r"(four) : "r"(s), "r"(first), "r"(second));
    return four;
  };
  const u32 low = magnitudes(0x2c000000, 0x32003000), high = magnitudes(0x36003400, 0x3a003800);
#else
  const float s = decode_scale(scale) * 0.125f;
  const u32 low = encode_e4m3(0 * s, 0.5f * s, s, 1.5f * s), high = encode_e4m3(2 * s, 3 * s, 4 * s, 6 * s);
#endif
  const auto four = [&](u32 eight, int half) {
    u32 bytes;  // __byte_perm would mask its selector a second time
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"((eight & 0x77777777u) >> 16 * half));
    return bytes | (__byte_perm(eight << 4, eight, half ? 0x7362 : 0x5140) & 0x80808080u);
  };
  return make_uint4(four(codes.x, 0), four(codes.x, 1), four(codes.y, 0), four(codes.y, 1));
}

DEVICE Packed<8> to_16_bits(u32 codes, u32 scale) {
  const float s = decode_scale(scale);
  Packed<8> out;
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32 pair = decode_e2m1((codes >> 8 * i & 0xff) * 0x1001);
    out.pair[i] = multiply_pairs(multiply_pairs(pair, pack(E2M1_BIAS, E2M1_BIAS)), pack(s, s));
  }
  return out;
}

// One warp's eighth of a piece.
template <bool NARROW, bool BY_SEGMENT = false>
DEVICE void expand_part(const Expansion& p, u32 piece, u32 part) {
  constexpr int COLUMNS = NARROW ? 16 : 8;
  const u32 column = (piece % u32(p.strips) * 32 + threadIdx.x % 32) * COLUMNS;
  const u32 line = piece / u32(p.strips) * 8 + part;
  const u32 first = line / 32 * 128 + line % 32, rows = p.rows, width = p.width;
  if (column >= width) return;

  uint2 codes[4];
  UNROLL for (int r = 0; r < 4; ++r) {
    const u8* source = p.codes + u64(min(first + 32 * r, rows - 1)) * (width / 2) + column / 2;
    if constexpr (NARROW) codes[r] = *reinterpret_cast<const uint2*>(source);
    else codes[r].x = *reinterpret_cast<const u32*>(source);
  }
  const uint4 lines = *reinterpret_cast<const uint4*>(p.block_scales + swizzled(first, column / 64 * 4, width / 64));
  const u32 scales[4] = {lines.x, lines.y, lines.z, lines.w};

  UNROLL for (int r = 0; r < 4; ++r) {
    const u32 row = first + 32 * r, scale = scales[r] >> column / 16 % 4 * 8 & 0xff;
    if (row >= rows) break;
    u8* target = p.out + (u64(row) * width + column) * (16 / COLUMNS);
    if constexpr (NARROW) {
      *reinterpret_cast<uint4*>(target) = to_e4m3(codes[r], scale);
    } else {
      Packed<8> values = to_16_bits(codes[r].x, scale);
      if constexpr (BY_SEGMENT) {
        float v[8];
        values.to(v);
        UNROLL for (int i = 0; i < 8; ++i) v[i] *= p.scale[row / u32(p.segment_rows)];
        values = Packed<8>::from(v);
      }
      values.store(target);
    }
  }
}
