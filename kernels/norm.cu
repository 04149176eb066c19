// A norm, its affine step, AdaLN and the store:
//
//   out = round((normalize(x) * weight + bias) * scale + shift + stream)     AFFINE, MODULATE, SHIFT, STREAM
//
// With CENTRE the norm is LayerNorm, and otherwise RMSNorm. WEIGHT_OFFSET and SCALE_OFFSET are added to
// the weight and the scale. At the end of a residual branch the scale is its gate, and goes through SQUASH.
//
// A block walks the rows of one sample, and a thread owns the same 16 columns in all of them, so
// the modulation stays in registers (unless PER_TOKEN). Each warp keeps STAGES rows of its own
// columns in flight through shared memory, which needs no block barrier; the statistics need one.
#include "modulation.cuh"
#include "store.cuh"

constexpr int WARPS = (WIDTH + 511) / 512, THREADS = 32 * WARPS;
static_assert(WIDTH % 16 == 0 && THREADS <= 1024);

#if FLOAT_WEIGHT
using Affine = float;
#else
using Affine = u16;
#endif

struct Params {
  Rows<const u16> x;
  const Affine *weight, *bias;  // the bias may be null
  ModulationRow shift, scale;
  i64 tokens;
  float eps;
  Store store;
  Rows<const u16> stream;
};

// A thread's view of the ring. Copies are coalesced, so a lane reads 16-byte chunks that others
// fetched; swapping neighbours in every other group of eight spreads those reads over all banks.
struct Chunks {
  static constexpr u32 ROW_BYTES = 32 * THREADS;
  static DEVICE u32 slot(u32 chunk) { return 16 * (chunk ^ (chunk >> 3 & 1)); }
  // Through a shuffle, so that the compiler keeps the value instead of deriving it again in every row.
  static DEVICE u32 kept(u32 value) { return __shfl_sync(WARP, value, threadIdx.x % 32); }

  u32 first = threadIdx.x / 32 * 64 + threadIdx.x % 32, write, read[2];

  DEVICE explicit Chunks(u32 ring)
      : write(kept(ring + slot(first))), read{kept(ring + slot(2 * threadIdx.x)), kept(ring + slot(2 * threadIdx.x + 1))} {}

  // `source` points at this thread's first chunk.
  DEVICE void fetch(u32 offset, const u16* source) const {
    UNROLL for (int half = 0; half < 2; ++half)
      if (WIDTH % 512 == 0 || (first + 32 * half) * 8 < WIDTH)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(write + offset + 512 * half), "l"(source + 256 * half) : "memory");
  }

  DEVICE void take(float (&v)[16], u32 offset) const {
    Packed<16> x;
    UNROLL for (int half = 0; half < 2; ++half) {
      u32* to = x.pair + 4 * half;
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(read[half] + offset) : "memory");
    }
    x.to(v);
  }
};

// Means over the row of two quantities; each half of a warp reduces one of them. Successive calls
// alternate between two buffers, so one barrier is enough.
struct RowMeans {
  static constexpr int SLOTS = (WARPS + 3) / 4 * 4;
  float (*partial)[2][SLOTS];
  int turn = 0;

  DEVICE float2 operator()(float first, float second) {
    const int side = threadIdx.x / 16 % 2;
    const float kept = (side ? second : first) + __shfl_xor_sync(WARP, side ? first : second, 16);
    float* sums = partial[turn ^= 1][side];
    const float warp_sum = lane_sum<16>(kept);
    if (threadIdx.x % 16 == 0) sums[threadIdx.x / 32] = warp_sum;
    __syncthreads();
    float all[SLOTS];
    load_values(all, sums);
    UNROLL for (int step = 1; step < WARPS; step *= 2)
      UNROLL for (int i = 0; i + step < WARPS; i += 2 * step) all[i] += all[i + step];
    return make_float2(__shfl_sync(WARP, all[0], 0) * (1.0f / WIDTH), __shfl_sync(WARP, all[0], 16) * (1.0f / WIDTH));
  }
};

DEVICE void normalize(float (&v)[16], bool active, float eps, RowMeans& row_means) {
  const auto moments = [&] {
    float sum = 0, squares = 0;
    UNROLL for (int i = 0; i < 16; ++i) sum += v[i], squares = fmaf(v[i], v[i], squares);
    return row_means(CENTRE && active ? sum : 0, active ? squares : 0);
  };
  float2 m = moments();
  if (CENTRE && m.x * m.x > 0.5f * m.y) {  // the mean dominates and the variance would cancel: centre, and redo
    UNROLL for (int i = 0; i < 16; ++i) v[i] -= m.x;
    m = moments();
  }
  float gain;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(gain) : "f"(fmaxf(fmaf(-m.x, m.x, m.y), 0) + eps));
  const float offset = -m.x * gain;
  UNROLL for (int i = 0; i < 16; ++i) v[i] = fmaf(v[i], gain, offset);
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) norm_rows(const __grid_constant__ Params p) {
  // [STAGES][2 * THREADS]. Aligned, so that no copied sector is split.
  extern __shared__ __align__(128) uint4 ring[];
  __shared__ alignas(16) float partial[2][2][RowMeans::SLOTS];
  RowMeans row_means{partial};
  const u32 batch = blockIdx.y, column = threadIdx.x * 16, tokens = p.tokens;
  const bool active = WIDTH % 512 == 0 || column < WIDTH;
  await_predecessor();

  const Chunks chunks(shared_address(ring));
  const u16* next_x = p.x.row(batch, blockIdx.x) + 8 * chunks.first;
  const i64 x_step = p.x.token_stride * gridDim.x;
  const auto prefetch = [&](u32 stage, u32 token) {
    if (token < tokens) chunks.fetch(stage, next_x);
    next_x += x_step;
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  constexpr u32 STAGE_BYTES = Chunks::ROW_BYTES;
  UNROLL for (int s = 0; s < STAGES; ++s) prefetch(s * STAGE_BYTES, blockIdx.x + s * gridDim.x);

  float multiplier[16] = {}, addend[16] = {};
  const auto load_modulation = [&](u32 choice) {
    if (!active) return;
    if constexpr (MODULATE) p.scale.load(multiplier, batch, choice, column);
    if constexpr (SHIFT) p.shift.load(addend, batch, choice, column);
    if constexpr (SCALE_OFFSET) UNROLL for (int i = 0; i < 16; ++i) multiplier[i] += SCALE_OFFSET;
    squash<SQUASH>(multiplier);
    if constexpr (AFFINE) {
      float weight[16], bias[16] = {};
      load_values(weight, p.weight + column);
      if (p.bias) load_values(bias, p.bias + column);
      UNROLL for (int i = 0; i < 16; ++i) {
        if constexpr (WEIGHT_OFFSET) weight[i] += WEIGHT_OFFSET;
        addend[i] = MODULATE ? fmaf(bias[i], multiplier[i], SHIFT ? addend[i] : 0) : bias[i];
        multiplier[i] = MODULATE ? weight[i] * multiplier[i] : weight[i];
      }
    }
  };
  if constexpr (!PER_TOKEN) load_modulation(0);
  const Writer writer(p.store);
  writer.pad_rows();

  u32 stage = 0;  // in bytes
  i64 loaded = -1;
  u32 choice = p.scale.choice_of(batch, blockIdx.x);  // read a row ahead; it seldom changes
  for (u32 token = blockIdx.x; token < tokens; token += gridDim.x) {
    if constexpr (INDEXED) {
      if (choice != loaded) load_modulation(loaded = choice);
      choice = p.scale.choice_of(batch, min(token + gridDim.x, tokens - 1));
    } else if constexpr (PER_TOKEN) {
      load_modulation(token);
    }
    const Packed<16> stream = STREAM && active ? Packed<16>::load(p.stream.row(batch, token) + column) : Packed<16>{};
    float v[16];
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 1) : "memory");
    __syncwarp();
    chunks.take(v, stage);
    __syncwarp();
    prefetch(stage, token + STAGES * gridDim.x);
    stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;

    const u32 row = batch * tokens + token;
    normalize(v, active, p.eps, row_means);
    if constexpr (AFFINE || MODULATE) {
      UNROLL for (int i = 0; i < 16; ++i) v[i] = fmaf(v[i], multiplier[i], addend[i]);
    }
    if constexpr (STREAM) {
      float plus[16];
      stream.to(plus);
      UNROLL for (int i = 0; i < 16; ++i) v[i] += plus[i];
    }
    const Packed<16> out[1] = {active ? Packed<16>::from(v) : Packed<16>{}};
    const Writer to = TOKEN_SCALES ? token_writer<WARPS>(p.store, row, out) : writer;
    if (active) to.write(row, column, out[0]);
    else to.pad_columns(row, column);
  }
}
