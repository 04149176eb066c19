// The running softmax of the 8-bit kernels: a thread's two rows of 256 scores become P, as E4M3.
//
// There is no exponential. An E4M3 byte is, to within 3%, eight times the logarithm of its value,
// so P's byte is an affine function of the score. P's error is 3.1% RMS, where exp() and then
// rounding gives 2.7%. Scores are therefore measured in codes, eighths of an octave. In units of
// 2^-24 a code is an FP16 subnormal, so one instruction rounds it to an integer and clamps it at zero.
//
// Each step has its own level, the score that gets TOP_CODE, and so uses E4M3's whole range however
// strong a key elsewhere is. `carry` takes a sum from the previous step's level to this one's.
#pragma once
#include "f16x2.cuh"

constexpr float CODES_PER_SCORE = 8 * 1.4426950409f * 0.0883883476f;  // 8 log2(e) / sqrt(128)
// The code of 448. There the byte's deviation from 2^(code / 8) is the mean one.
constexpr u32 TOP_CODE = 126;
// A level lies at most this far below the highest score so far, which bounds the sums.
constexpr float MAX_DROP = 8 * 30;

DEVICE float weight_of(float codes) {
  float weight;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"(codes * 0.125f));
  return weight;
}

// `codes(2 i + h)` gives columns 8 i + 2 (lane % 4) and the next of row h, a half each. The keys stay
// in that order in the MMA's A operand; V^T is laid out to match.
template <typename Codes>
DEVICE void gather(u32 (&weights)[32], Codes codes) {
  UNROLL for (int i = 0; i < 32; ++i) weights[i] = __byte_perm(codes(i / 2 * 4 + i % 2), codes(i / 2 * 4 + i % 2 + 2), 0x6420);
}

// The keys that do not count, among a thread's columns `8 i + e` of a step, with `e` 0 or 1. They are given
// either as the first column that lies past the last key, or as a bit `2 i + e` for each.
struct alignas(8) Hidden {
  u32 bits[2];
};
DEVICE bool hides(int valid, int i, int e) { return 8 * i + e >= valid; }
DEVICE bool hides(const Hidden& hidden, int i, int e) { return hidden.bits[i / 16] >> (i % 16 * 2 + e) & 1; }

// E4M3 Q and K. The MMA accumulates in FP16, so every instruction here takes two scores.
struct HalfSoftmax {
  static constexpr int REGISTERS = 64;
  static constexpr u32 MINUS_INFINITY = 0xfc00fc00, UNDER_ALL_SCORES = 0xfb80fb80;  // -61,440

  // Pairs of both rows' values. Codes per score are coarse x fine x 2^24, which one FP16 cannot hold.
  u32 coarse, fine, drop, peak, level;
  float slope[2], carry[2];

  static DEVICE u32 both(u32 pair, int h) { return __byte_perm(pair, 0, h ? 0x3232 : 0x1010); }

  // Scales each row of Q by the power of two that brings its 1-norm into [64, 128). Then no score can
  // overflow, whatever K is. Only values under a thirtieth of the row's mean magnitude lose bits.
  DEVICE void begin(u32 (&q)[16], float codes_per_score) {
    float power[2];
    UNROLL for (int h = 0; h < 2; ++h) {
      u32 pairs[16], norm = 0;
      UNROLL for (int i = 0; i < 16; ++i) {
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs[i]) : "h"(u16(q[i / 2 * 2 + h] >> i % 2 * 16)));
        norm = f16x2::add(norm, f16x2::abs(pairs[i]));
      }
      const float2 halves = unpack_f16(norm);
      const float factor = __fdividef(64, binade(fmaxf(lane_sum<4>(halves.x + halves.y), 0x1p-9f)));
      const u32 factors = f16x2::pack(factor, factor);
      UNROLL for (int i = 0; i < 8; ++i) q[2 * i + h] = f16x2::scaled_to_e4m3(pairs[2 * i], pairs[2 * i + 1], factors);
      slope[h] = fminf(fmaxf(__fdividef(codes_per_score, factor), 0x1p-24f), 0x1p22f);
      power[h] = fminf(fmaxf(binade(slope[h]) * 0x1p-10f, 0x1p-24f), 0.5f);
    }
    coarse = f16x2::pack(power[0], power[1]);
    fine = f16x2::pack(__fdividef(slope[0] * 0x1p-24f, power[0]), __fdividef(slope[1] * 0x1p-24f, power[1]));
    slope[0] = unpack_f16(fine).x * power[0] * 0x1p24f, slope[1] = unpack_f16(fine).y * power[1] * 0x1p24f;
    drop = f16x2::pack(__fdividef(-MAX_DROP, slope[0]), __fdividef(-MAX_DROP, slope[1]));
    peak = level = MINUS_INFINITY;
  }

  template <bool MASKED, typename Mask>
  DEVICE void weigh(u32 (&weights)[32], const u32 (&s)[REGISTERS], Mask mask) {
    const auto score = [&](int i) {
      if constexpr (SPARSE && MASKED) {
        return __byte_perm(s[i], MINUS_INFINITY, 0x3210 | hides(mask, i / 2, 0) * 0x44 | hides(mask, i / 2, 1) * 0x4400);
      } else {
        const int column = i / 2 * 8;
        return !MASKED || column + 1 < mask ? s[i] : column < mask ? __byte_perm(s[i], MINUS_INFINITY, 0x5410) : MINUS_INFINITY;
      }
    };
    u32 most[4];  // two chains a row, so that no instruction waits for the one before
    UNROLL for (int i = 0; i < 64; ++i) most[i % 4] = i < 4 ? score(i) : f16x2::max(most[i % 4], score(i));
    const u32 upper = f16x2::max(most[0], most[2]), lower = f16x2::max(most[1], most[3]);
    u32 top = f16x2::max(__byte_perm(upper, lower, 0x5410), __byte_perm(upper, lower, 0x7632));
    top = f16x2::max(top, __shfl_xor_sync(WARP, top, 1));
    top = f16x2::max(top, __shfl_xor_sync(WARP, top, 2));
    if constexpr (SPARSE && MASKED) top = f16x2::max(top, UNDER_ALL_SCORES);  // a step may be all hidden
    peak = f16x2::max(peak, top);
    top = f16x2::max(top, f16x2::add(peak, drop));
    carry[0] = weight_of((unpack_f16(level).x - unpack_f16(top).x) * slope[0]);
    carry[1] = weight_of((unpack_f16(level).y - unpack_f16(top).y) * slope[1]);
    level = top;

    const u32 offset = f16x2::multiply(top, coarse) ^ 0x80008000;  // exact, since `coarse` is a power of two
    gather(weights, [&](int i) {
      const u32 below = f16x2::fma(score(i), both(coarse, i % 2), both(offset, i % 2));
      return f16x2::fma_relu(below, both(fine, i % 2), TOP_CODE * 0x10001);
    });
  }

 private:
  static DEVICE float binade(float x) { return __uint_as_float(__float_as_uint(x) & 0x7f800000u); }
};

// INT8 Q and K, with a scale for each query, and for a thread's keys in each of the step's PARTS.
template <int PARTS>
struct IntegerSoftmax {
  static constexpr int REGISTERS = 128, OWN = 64 / PARTS;  // a thread's scores in one row of a part

  float query_scale[2], key_scale[PARTS];
  float peak[2], level[2], carry[2];

  DEVICE void begin() { peak[0] = peak[1] = level[0] = level[1] = -3e38f; }

  template <bool MASKED, typename Mask>
  DEVICE void weigh(u32 (&weights)[32], const u32 (&s)[REGISTERS], Mask mask) {
    const auto score = [&](int i) {
      return MASKED && hides(mask, i / 4, i % 2) ? __uint_as_float(0xff800000u) : __int2float_rn(s[i]);
    };
    float slope[2][PARTS], offset[2];
    UNROLL for (int h = 0; h < 2; ++h) {
      float top;
      UNROLL for (int part = 0; part < PARTS; ++part) {
        const auto own = [&](int j) { return 2 * OWN * part + j / 2 * 4 + 2 * h + j % 2; };
        float most = score(own(0));
        if constexpr (MASKED) {
          UNROLL for (int j = 1; j < OWN; ++j) most = fmaxf(most, score(own(j)));
        } else {  // Hopper compares three integers at once
          int largest = s[own(0)];
          UNROLL for (int j = 1; j < OWN; ++j) largest = max(largest, int(s[own(j)]));
          most = __int2float_rn(largest);
        }
        const float to_codes = CODES_PER_SCORE * query_scale[h] * key_scale[part];
        top = part ? fmaxf(top, most * to_codes) : most * to_codes;
        slope[h][part] = to_codes * 0x1p-24f;
      }
      top = fmaxf(top, __shfl_xor_sync(WARP, top, 1));
      top = fmaxf(top, __shfl_xor_sync(WARP, top, 2));
      peak[h] = fmaxf(peak[h], top);
      top = fmaxf(top, peak[h] - MAX_DROP);
      carry[h] = weight_of(level[h] - top);
      level[h] = top;
      offset[h] = (TOP_CODE - top) * 0x1p-24f;
    }
    gather(weights, [&](int i) {
      const auto code = [&](int e) { return fmaf(score(2 * i + e), slope[i % 2][i / OWN], offset[i % 2]); };
      return f16x2::pack_relu(code(0), code(1));
    });
  }
};
