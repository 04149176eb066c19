// Types, 16-bit arithmetic and launch ordering shared by every kernel.
//
// No toolkit header is included, so NVRTC needs none on the user's machine. HALF selects the
// model's dtype: 0 is BF16 and 1 is FP16. Two such values in a register are a "pair", the even
// column in the low half. Each kernel takes one struct, `Params`.
#pragma once

#ifndef HALF
#define HALF 0
#endif
#if HALF
#define PAIR "f16x2"
#else
#define PAIR "bf16x2"
#endif

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
// The launcher appends one of these for each field that it fills in. NVRTC has no `offsetof`.
#define CHECK_FIELD(field, offset, size) \
  static_assert(__INTADDR__(&((Params*)0)->field) == offset && sizeof(Params::field) == size, #field)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 WARP = 0xffffffffu;

// A strided [batch, token, column] tensor; strides count elements.
template <typename T>
struct Rows {
  T* data;
  i64 batch_stride, token_stride;
  DEVICE T* row(i64 batch, i64 token) const { return data + batch * batch_stride + token * token_stride; }
};

// Kernels are launched with programmatic serialization: one may start while its predecessor
// drains, and must call this before it touches global memory.
DEVICE void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Asks for a 16-byte aligned range to be brought into L2. Only a hint, so it may precede await_predecessor.
DEVICE void warm_l2(const void* start, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(start), "r"(bytes));
#endif
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE u32 pack(float even, float odd) {
  u32 pair;
  asm("cvt.rn." PAIR ".f32 %0, %2, %1;" : "=r"(pair) : "f"(even), "f"(odd));
  return pair;
}

DEVICE float2 unpack_f16(u32 pair) {
  float2 v;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(v.x), "=f"(v.y) : "r"(pair));
  return v;
}

DEVICE float2 unpack(u32 pair) {
  if constexpr (HALF) return unpack_f16(pair);
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}

DEVICE u32 multiply_pairs(u32 a, u32 b) {
  u32 product;  // sm_80 has no BF16 multiply; adding -0 changes nothing
  asm("fma.rn." PAIR " %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
  return product;
}

// N consecutive 16-bit values, moved with the widest accesses that fit.
template <int N>
struct alignas(N < 8 ? 2 * N : 16) Packed {
  u32 pair[N / 2];

  DEVICE void to(float (&v)[N]) const {
    UNROLL for (int i = 0; i < N / 2; ++i) {
      const float2 two = unpack(pair[i]);
      v[2 * i] = two.x, v[2 * i + 1] = two.y;
    }
  }
  static DEVICE Packed from(const float (&v)[N]) {
    Packed out;
    UNROLL for (int i = 0; i < N / 2; ++i) out.pair[i] = pack(v[2 * i], v[2 * i + 1]);
    return out;
  }
  static DEVICE Packed load(const void* address) {
    Packed out;
    if constexpr (N == 4) {
      const uint2 v = *static_cast<const uint2*>(address);
      out.pair[0] = v.x, out.pair[1] = v.y;
    }
    UNROLL for (int i = 0; i < N / 8; ++i) {
      const uint4 v = static_cast<const uint4*>(address)[i];
      out.pair[4 * i] = v.x, out.pair[4 * i + 1] = v.y, out.pair[4 * i + 2] = v.z, out.pair[4 * i + 3] = v.w;
    }
    return out;
  }
  DEVICE void store(void* address) const {
    static_assert(N % 8 == 0);
    UNROLL for (int i = 0; i < N / 8; ++i)
      static_cast<uint4*>(address)[i] = make_uint4(pair[4 * i], pair[4 * i + 1], pair[4 * i + 2], pair[4 * i + 3]);
  }
};

template <int N>
DEVICE void load_values(float (&v)[N], const float* address) {
  UNROLL for (int i = 0; i < N / 4; ++i) {
    const float4 four = reinterpret_cast<const float4*>(address)[i];
    v[4 * i] = four.x, v[4 * i + 1] = four.y, v[4 * i + 2] = four.z, v[4 * i + 3] = four.w;
  }
}

template <int N>
DEVICE void load_values(float (&v)[N], const u16* address) { Packed<N>::load(address).to(v); }

// Rounds to the model's dtype, where a separate op would have stored its result.
template <int N>
DEVICE void round_values(float (&v)[N]) { Packed<N>::from(v).to(v); }

DEVICE float gelu_tanh(float x) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x * fmaf(x * x, 0.7978845608f * 0.044715f, 0.7978845608f)));
  return fmaf(0.5f * x, tanh, 0.5f * x);
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

// What a gate goes through. 0 is nothing.
constexpr int TANH = 1, SIGMOID = 2, SILU_GATE = 3;

template <int KIND, int N>
DEVICE void squash(float (&v)[N]) {
  UNROLL for (int i = 0; i < N; ++i)
    v[i] = KIND == TANH ? tanhf(v[i]) : KIND == SIGMOID ? sigmoid(v[i]) : KIND == SILU_GATE ? silu(v[i]) : v[i];
}

// gate = round(squash(gate)) * x, which is SwiGLU if the squash is SiLU.
template <int KIND, int N>
DEVICE void apply_gate(float (&gate)[N], const Packed<N>& x) {
  float values[N];
  x.to(values);
  squash<KIND>(gate);
  round_values(gate);
  UNROLL for (int i = 0; i < N; ++i) gate[i] *= values[i];
}

// The sum over aligned groups of LANES lanes, in every lane.
template <int LANES = 32>
DEVICE float lane_sum(float value) {
  UNROLL for (int step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(WARP, value, step);
  return value;
}
