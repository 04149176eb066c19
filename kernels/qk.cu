// QK-norm and RoPE:
//
//   y   = round(x * rsqrt(mean(x^2) + eps) * weight)     over GROUP columns: a head, or all of them
//   out = round(rotate(y))                               ROPE: adjacent pairs, in FP32
//
// stored as it is or, with QUANTIZE, as E4M3. With VALUE, V's row is copied alongside, which
// completes the buffers of a joint attention.
//
// A block takes one token. A thread takes CHUNKS runs of 8 columns, a whole number of heads apart,
// so that one read of the tables serves them all and every access is coalesced.
#include "formats.cuh"

constexpr int CHUNKS = (WIDTH / 8 + THREADS - 1) / THREADS;
constexpr bool PER_HEAD = GROUP != WIDTH;
static_assert(THREADS % 32 == 0 && THREADS * 8 % HEAD_DIM == 0);
static_assert(!PER_HEAD || (GROUP == HEAD_DIM && 256 % GROUP == 0));

struct Params {
  Rows<const u16> x, value;
  Rows<u8> out, value_out;  // strides in bytes
  Rows<const float> cos, sin;
  const u16* weight;
  const float* scale;
  float eps;
};

extern "C" __global__ void __launch_bounds__(THREADS) qk_norm(const __grid_constant__ Params p) {
  const u32 token = blockIdx.x, batch = blockIdx.y;
  const auto column = [](int chunk) { return (chunk * THREADS + threadIdx.x) * 8; };
  const auto inside = [&](int chunk) { return WIDTH % (THREADS * 8) == 0 || column(chunk) < WIDTH; };
  await_predecessor();

  Packed<8> x[CHUNKS] = {}, value[CHUNKS];
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    if (!inside(c)) continue;
    x[c] = Packed<8>::load(p.x.row(batch, token) + column(c));
    if constexpr (VALUE) value[c] = Packed<8>::load(p.value.row(batch, token) + column(c));
  }
  float cos[8], sin[8], weight[8];
  if constexpr (ROPE) {
    load_values(cos, p.cos.row(batch, token) + column(0) % HEAD_DIM);
    load_values(sin, p.sin.row(batch, token) + column(0) % HEAD_DIM);
  }
  if constexpr (PER_HEAD) load_values(weight, p.weight + column(0) % GROUP);
  const Divisor by_scale(QUANTIZE ? *p.scale : 1.0f);

  float squares[CHUNKS] = {}, total = 0;
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    if (VALUE && inside(c)) value[c].store(p.value_out.row(batch, token) + 2 * column(c));
    float v[8];
    x[c].to(v);
    UNROLL for (int i = 0; i < 8; ++i) squares[c] = fmaf(v[i], v[i], squares[c]);
    if constexpr (PER_HEAD) squares[c] = lane_sum<GROUP / 8>(squares[c]);
    else total += squares[c];
  }
  if constexpr (!PER_HEAD) {
    __shared__ float partial[THREADS / 32];
    total = lane_sum(total);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = total;
    __syncthreads();
    total = 0;
    UNROLL for (int w = 0; w < THREADS / 32; ++w) total += partial[w];
  }

  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    if (!inside(c)) continue;
    if constexpr (!PER_HEAD) load_values(weight, p.weight + column(c));
    const float gain = rsqrtf((PER_HEAD ? squares[c] : total) * (1.0f / GROUP) + p.eps);
    float v[8];
    x[c].to(v);
    UNROLL for (int i = 0; i < 8; ++i) v[i] = v[i] * gain * weight[i];
    if constexpr (ROPE) {
      round_values(v);
      UNROLL for (int i = 0; i < 8; i += 2) {
        const float even = v[i], odd = v[i + 1];
        v[i] = fmaf(even, cos[i], -odd * sin[i]), v[i + 1] = fmaf(odd, cos[i + 1], even * sin[i + 1]);
      }
    }
    if constexpr (QUANTIZE) {
      round_values(v);
      UNROLL for (int i = 0; i < 8; ++i) v[i] = by_scale(v[i]);
      *reinterpret_cast<uint2*>(p.out.row(batch, token) + column(c)) =
          make_uint2(encode_e4m3(v[0], v[1], v[2], v[3]), encode_e4m3(v[4], v[5], v[6], v[7]));
    } else {
      Packed<8>::from(v).store(p.out.row(batch, token) + 2 * column(c));
    }
  }
}
