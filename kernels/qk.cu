// QK-norm and RoPE:
//
//   y   = round(x * rsqrt(mean(x^2) + eps) * (weight + WEIGHT_OFFSET))     over GROUP columns: a head, or all
//   out = round(rotate(y))                                                 in FP32, on each head's first TURNED
//
// stored as it is or, with QUANTIZE, as E4M3. ROPE says which columns turn together:
//
//   PAIRS     neighbours; `cos` and `sin` have a value for each column
//   COMPLEX   neighbours; `cos` alone has the cosine and the sine of each pair
//   HALVES    column i and column i + TURNED / 2; the tables are as for PAIRS
//
// With VALUE, V's row is copied alongside, which completes the buffers of a joint attention.
// With PLACED, both go to the token that `places` names.
//
// A block takes one token. A thread takes CHUNKS runs of 8 columns, a whole number of heads apart,
// so that one read of the tables serves them all and every access is coalesced.
#include "formats.cuh"

constexpr int CHUNKS = (WIDTH / 8 + THREADS - 1) / THREADS;
constexpr bool PER_HEAD = GROUP != WIDTH;
static_assert(THREADS % 32 == 0 && THREADS * 8 % HEAD_DIM == 0);
static_assert(!PER_HEAD || (GROUP == HEAD_DIM && 256 % GROUP == 0));

constexpr int PAIRS = 1, COMPLEX = 2, HALVES = 3;
static_assert(ROPE != HALVES || (GROUP == HEAD_DIM && 256 % HEAD_DIM == 0));  // a head lies within a warp

struct Params {
  Rows<const u16> x, value;
  Rows<u8> out, value_out;  // strides in bytes
  Rows<const float> cos, sin;
#if FLOAT_WEIGHT
  const float* weight;
#else
  const u16* weight;
#endif
  const float* scale;
  float eps;
  Rows<const u32> places;
};

DEVICE void load_weight(float (&weight)[8], const Params& p, u32 column) {
  load_values(weight, p.weight + column);
  if constexpr (WEIGHT_OFFSET) UNROLL for (int i = 0; i < 8; ++i) weight[i] += WEIGHT_OFFSET;
}

// A thread's part of one token's table. `column` counts within a head.
DEVICE void load_table(float (&v)[8], const float* row, u32 column) {
  if constexpr (TURNED % 8) UNROLL for (int i = 0; i < 8; ++i) v[i] = column + i < TURNED ? row[column + i] : 0;
  else load_values(v, row + (TURNED == HEAD_DIM ? column : min(column, TURNED - 8)));
}

DEVICE void rotate(float (&v)[8], const float (&cos)[8], const float (&sin)[8], u32 column) {
  float turned[8];
  if constexpr (ROPE == HALVES) {  // the other column is in another lane of this head
    constexpr int LANES = HEAD_DIM / 8, APART = TURNED / 2;
    const auto ahead = [&](int i, u32 by) { return __shfl_sync(WARP, v[i % 8], (column + by) / 8, LANES); };
    UNROLL for (int i = 0; i < 8; ++i) {
      const bool early = (APART % 8 ? column + i : column) < APART;
      float other;
      if constexpr (APART % 8) {
        const float later = ahead(i + APART, i + APART), earlier = ahead(i + HEAD_DIM - APART, i + HEAD_DIM - APART);
        other = early ? later : earlier;
      } else {
        other = ahead(i, early ? APART : HEAD_DIM - APART);
      }
      turned[i] = fmaf(v[i], cos[i], other * (early ? -sin[i] : sin[i]));
    }
  } else {
    UNROLL for (int i = 0; i < 8; i += 2) {
      const float even = v[i], odd = v[i + 1];
      turned[i] = fmaf(even, cos[i], -odd * (ROPE == COMPLEX ? cos[i + 1] : sin[i]));
      turned[i + 1] = ROPE == COMPLEX ? fmaf(odd, cos[i], even * cos[i + 1]) : fmaf(odd, cos[i + 1], even * sin[i + 1]);
    }
  }
  UNROLL for (int i = 0; i < 8; ++i)
    if (TURNED == HEAD_DIM || (TURNED % 8 ? column + i : column) < TURNED) v[i] = turned[i];
}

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
  if constexpr (ROPE) load_table(cos, p.cos.row(batch, token), column(0) % HEAD_DIM);
  if constexpr (ROPE && ROPE != COMPLEX) load_table(sin, p.sin.row(batch, token), column(0) % HEAD_DIM);
  if constexpr (PER_HEAD) load_weight(weight, p, column(0) % GROUP);
  const u32 place = PLACED ? *p.places.row(batch, token) : token;
  const Divisor by_scale(QUANTIZE ? *p.scale : 1.0f);

  float squares[CHUNKS] = {}, total = 0;
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    if (VALUE && inside(c)) value[c].store(p.value_out.row(batch, place) + 2 * column(c));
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
    if (ROPE != HALVES && !inside(c)) continue;  // there, whole warps exchange columns
    if constexpr (!PER_HEAD) if (inside(c)) load_weight(weight, p, column(c));
    const float gain = rsqrtf((PER_HEAD ? squares[c] : total) * (1.0f / GROUP) + p.eps);
    float v[8];
    x[c].to(v);
    UNROLL for (int i = 0; i < 8; ++i) v[i] = v[i] * gain * weight[i];
    if constexpr (ROPE) {
      round_values(v);
      rotate(v, cos, sin, column(0) % HEAD_DIM);
    }
    if (!inside(c)) continue;
    if constexpr (QUANTIZE) {
      round_values(v);
      UNROLL for (int i = 0; i < 8; ++i) v[i] = by_scale(v[i]);
      *reinterpret_cast<uint2*>(p.out.row(batch, place) + column(c)) =
          make_uint2(encode_e4m3(v[0], v[1], v[2], v[3]), encode_e4m3(v[4], v[5], v[6], v[7]));
    } else {
      Packed<8>::from(v).store(p.out.row(batch, place) + 2 * column(c));
    }
  }
}
