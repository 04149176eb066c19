// Arithmetic on pairs of FP16 values, whatever the model's dtype. Subnormals are kept.
#pragma once
#include "common.cuh"

namespace f16x2 {

#define INSTRUCTION(text, ...) \
  u32 result;                  \
  asm(text : "=r"(result) : __VA_ARGS__); \
  return result

DEVICE u32 pack(float low, float high) { INSTRUCTION("cvt.rn.f16x2.f32 %0, %2, %1;", "f"(low), "f"(high)); }
DEVICE u32 pack_relu(float low, float high) { INSTRUCTION("cvt.rn.relu.f16x2.f32 %0, %2, %1;", "f"(low), "f"(high)); }
DEVICE u32 abs(u32 a) { INSTRUCTION("abs.f16x2 %0, %1;", "r"(a)); }
DEVICE u32 max(u32 a, u32 b) { INSTRUCTION("max.f16x2 %0, %1, %2;", "r"(a), "r"(b)); }
DEVICE u32 add(u32 a, u32 b) { INSTRUCTION("add.rn.f16x2 %0, %1, %2;", "r"(a), "r"(b)); }
DEVICE u32 multiply(u32 a, u32 b) { INSTRUCTION("mul.rn.f16x2 %0, %1, %2;", "r"(a), "r"(b)); }
DEVICE u32 fma(u32 a, u32 b, u32 c) { INSTRUCTION("fma.rn.f16x2 %0, %1, %2, %3;", "r"(a), "r"(b), "r"(c)); }
DEVICE u32 fma_relu(u32 a, u32 b, u32 c) { INSTRUCTION("fma.rn.relu.f16x2 %0, %1, %2, %3;", "r"(a), "r"(b), "r"(c)); }

// Two pairs, each times `factors`, as four E4M3 bytes. From sm_89 on.
DEVICE u32 scaled_to_e4m3(u32 first, u32 second, u32 factors) {
  INSTRUCTION("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f16x2 a, %1; cvt.rn.satfinite.e4m3x2.f16x2 b, %2; mov.b32 %0, {a, b};}",
              "r"(multiply(first, factors)), "r"(multiply(second, factors)));
}

#undef INSTRUCTION

}  // namespace f16x2
