// What the dense and the sparse 8-bit kernel share: a stage's layout, its products, and the output.
#pragma once
#include "attention.cuh"
#include "softmax.cuh"
#include "store.cuh"

constexpr int STEP = 2 * TILE;  // keys

// V^T comes in parts of V_KEYS keys, with a row for each channel and then eight rows of ones.
constexpr int V_KEYS = SPARSE ? 64 : 128, V_PARTS = STEP / V_KEYS, V_BYTES = 128 * V_KEYS, V_PITCH = 136 * V_KEYS;
constexpr int STAGE_BYTES = 2 * TILE_BYTES + V_PARTS * V_PITCH;
using Shared = Layout<STAGE_BYTES, TILE_BYTES>;

DEVICE void write_ones() {
  constexpr int THREADS = V_KEYS / 2;  // for each part
  if (const u32 part = threadIdx.x / THREADS; part < V_PARTS * STAGES) {
    u8* ones = memory + part / V_PARTS * STAGE_BYTES + 2 * TILE_BYTES + V_BYTES + part % V_PARTS * V_PITCH;
    reinterpret_cast<uint4*>(ones)[threadIdx.x % THREADS] = make_uint4(0x38383838, 0x38383838, 0x38383838, 0x38383838);
  }
}

// Q K^T comes in two parts: a head of 32 registers, which fits beside P V, and the rest.
#if INT8
using Softmax = IntegerSoftmax<V_PARTS>;
constexpr int HEAD_KEYS = 64;
#define QK(n, sums, operands, add) "wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8 {" sums "}, " operands ", " add ";"
#define HEAD(add) QK(64, SUMS_64, "{%32, %33, %34, %35}, %36", add)
#define TAIL(add) QK(192, SUMS_192, "{%96, %97, %98, %99}, %100", add)
#define TAIL_SUMS(kind) MMA_32(kind, s, 32), MMA_32(kind, s, 64), MMA_32(kind, s, 96)
#else
using Softmax = HalfSoftmax;
constexpr int HEAD_KEYS = 128;
#define HEAD(add) "wgmma.mma_async.sync.aligned.m64n128k32.f16.e4m3.e4m3 {" SUMS_64 "}, {%32, %33, %34, %35}, %36, " add ", 1, 1;"
#define TAIL HEAD
#define TAIL_SUMS(kind) MMA_32(kind, s, 32)
#endif
#define PV(add) "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" SUMS_136 "}, {%68, %69, %70, %71}, %72, " add ", 1, 1;"

DEVICE void issue_head(u32 (&s)[Softmax::REGISTERS], const u32 (&q)[16], u32 k) {
  asm volatile(HEAD("0") : MMA_32("=r", s, 0) : MMA_4("r", q, 0), "l"(descriptor(k)));
  UNROLL for (int i = 1; i < 4; ++i)
    asm volatile(HEAD("1") : MMA_32("+r", s, 0) : MMA_4("r", q, 4 * i), "l"(descriptor(k + 2 * i)));
  mma_commit();
}

DEVICE void issue_tail(u32 (&s)[Softmax::REGISTERS], const u32 (&q)[16], u32 k) {
  k += HEAD_KEYS * 8;
  asm volatile(TAIL("0") : TAIL_SUMS("=r") : MMA_4("r", q, 0), "l"(descriptor(k)));
  UNROLL for (int i = 1; i < 4; ++i)
    asm volatile(TAIL("1") : TAIL_SUMS("+r") : MMA_4("r", q, 4 * i), "l"(descriptor(k + 2 * i)));
  mma_commit();
}

DEVICE void issue_values(u32 (&o)[68], const u32 (&p)[32], u32 v) {
  asm volatile(PV("0") : MMA_64("=r", o), MMA_4("=r", o, 64) : MMA_4("r", p, 0), "l"(descriptor<V_KEYS>(v)));
  UNROLL for (int i = 1; i < 8; ++i)
    asm volatile(PV("1") : MMA_64("+r", o), MMA_4("+r", o, 64)
                 : MMA_4("r", p, 4 * i), "l"(descriptor<V_KEYS>(v + i * 32 / V_KEYS * (V_PITCH / 16) + i * 32 % V_KEYS / 16)));
  mma_commit();
}

// Sixteen channels of the output in one of a thread's two rows. With INT8, `scale` holds V's.
DEVICE void output(float (&v)[16], const float (&total)[66], int run, int h, float gain, const float (&scale)[16]) {
  UNROLL for (int i = 0; i < 16; ++i) v[i] = total[32 * run + i / 2 * 4 + 2 * h + i % 2] * gain * (INT8 ? scale[i] : 1);
}
