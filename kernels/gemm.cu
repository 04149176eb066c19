// The FP8 GEMM for Hopper:
//
//   y = round(w_scale[segment] * x_scale * factor * (x @ w^T) + low @ up^T + bias)     LOW_RANK
//   store(round(gelu(y)))  GELU      or     store(round(residual + y * gate))  RESIDUAL, GATE
//   store(round(round(silu(a)) * b))  SWIGLU, where a is the first half of each tile's channels and b the second
//
// x is E4M3 [rows, K] and w is E4M3 [channels, K]; channels is a multiple of 128. A LoRA's factors,
// low and up, are 16-bit: they pass through the same ring, 64 ranks a step, into the same accumulator.
//
// W_ROW_SCALES and X_TOKEN_SCALES: each row of w, or of x, has a scale of its own.
// PER_ROW: the residual or the gate is not one sample's, so each row finds its own.
//
// A block is persistent and takes tiles of 128 channels by TOKENS rows. It computes the transpose,
// w x^T, since an MMA's second dimension is free: TOKENS is chosen to fill the last wave. Three
// roles, joined by barriers:
//
//   load       one thread streams both operands; each block of a cluster multicasts a share of x
//   multiply   two warpgroups of 64 channels; they leave y in shared memory, transposed back
//   finish     one warpgroup applies the epilogue and stores y while the next tile is multiplied
//
// NVFP4 weights are expanded beforehand. Doing it here, once per tile, measured a fifth slower than
// that extra pass: one warpgroup cannot keep up, and shared memory has little bandwidth to spare.
// But the pass need not be a kernel: warps that have nothing to do here expand later GEMMs' weights.
// PACKED is for rows that fit one tile, as a prompt's do, so that nothing is expanded twice. Then w is
// NVFP4, and the finishing warpgroup expands it straight into the ring.
#include "expand.cuh"
#include "hopper.cuh"
#include "modulation.cuh"
#include "store.cuh"

constexpr int W_BYTES = 128 * 128, STAGE_BYTES = W_BYTES + TOKENS * 128;
constexpr int Y_AT = STAGES * STAGE_BYTES, BARRIERS_AT = Y_AT + TOKENS * 256, TAKEN_AT = BARRIERS_AT + 16 * (STAGES + 1);
constexpr int SCALES_AT = BARRIERS_AT + 256;  // a tile's token scales, once for each multiplying warp
static_assert(!(PACKED && LOW_RANK));
static_assert(TOKENS % 16 == 0 && TAKEN_AT + 4 <= SCALES_AT && SCALES_AT + X_TOKEN_SCALES * 32 * TOKENS <= SHARED_BYTES);

struct Params {
  Expansion prefetch, second_prefetch;  // of later GEMMs' weights; all zeros for none
#if PACKED
  TensorMap x;
  const u8 *w, *w_block_scales;
  i64 w_depth;  // with its padding
#else
  TensorMap x, w;
#endif
#if LOW_RANK
  TensorMap low, up;  // low is [rows, part, rank]: each part of the channels has its own
#endif
  const float *x_scale, *w_scale;
  const u16* bias;
  Rows<const u16> residual;
  ModulationRow gate;
  i64 tokens;  // rows per sample
  i64 channels, steps, segment_channels, group, rank_steps, part_channels;
  float factor;
  Store store;
};

extern __shared__ __align__(1024) u8 memory[];

struct Shared {
  u32 base = shared_address(memory);
  DEVICE u32 w(u32 stage) const { return base + stage * STAGE_BYTES; }
  DEVICE u32 x(u32 stage) const { return w(stage) + W_BYTES; }
  // Barriers come in pairs, full and empty: the operands' ring, then y.
  DEVICE Barrier full(u32 slot) const { return {base + BARRIERS_AT + 16 * slot}; }
  DEVICE Barrier empty(u32 slot) const { return {full(slot).address + 8}; }
};
constexpr int Y_SLOT = STAGES;

// A block's n-th tile. Tiles go by groups of row tiles, rows fastest, so that L2 serves both operands.
struct Tile {
  u32 row, channel;

  static DEVICE u32 row_tiles(const Params& p) { return (u32(p.store.rows) + TOKENS - 1) / TOKENS; }
  static DEVICE u32 count(const Params& p) {
    return (row_tiles(p) * (u32(p.channels) / 128) - blockIdx.x + gridDim.x - 1) / gridDim.x;
  }
  DEVICE Tile(const Params& p, u32 n) {
    const u32 index = (blockIdx.x + n * gridDim.x) / CLUSTER, group = p.group;
    const u32 per_group = group * (u32(p.channels) / (128 * CLUSTER));
    const u32 first = index / per_group * group, height = min(row_tiles(p) - first, group);
    row = (first + index % per_group % height) * TOKENS;
    channel = (index % per_group / height * CLUSTER + blockIdx.x % CLUSTER) * 128;
  }
};

DEVICE void load(const Params& p, Shared shared) {
  const u32 share = blockIdx.x % CLUSTER * (TOKENS / CLUSTER);
  Ring<STAGES> ring;
  for (u32 n = 0, count = Tile::count(p); n < count; ++n) {
    const Tile tile(p, n);
    const auto fill = [&](const TensorMap& x, const decltype(Params::w)& w, u32 column, u32 second, u32 third) {
      const Barrier full = shared.full(ring.stage);
      shared.empty(ring.stage).wait(ring.lap ^ 1);
      full.arrive_expecting(STAGE_BYTES - PACKED * W_BYTES);
      copy_box<CLUSTER>(shared.x(ring.stage) + share * 128, x, column, second, third, full);
#if !PACKED
      copy_box<1>(shared.w(ring.stage), w, column, tile.channel, 0, full);
#endif
      ring.advance();
    };
    for (u32 step = 0; step < u32(p.steps); ++step) fill(p.x, p.w, step * 128, tile.row + share, 0);
#if LOW_RANK
    for (u32 step = 0; step < u32(p.rank_steps); ++step)
      fill(p.low, p.up, step * 64, tile.channel / u32(p.part_channels), tile.row + share);
#endif
  }
}

#if PACKED
// A thread takes 32 columns of four rows, 32 apart, whose block scales share a line of the swizzled layout.
// The fence waits for every load in flight, so those run one step ahead, and hints to L2 hide the rest.
DEVICE void expand_tile(const Params& p, Shared shared, Ring<STAGES>& ring, u32 channel) {
  constexpr u32 HINTED = 8;  // steps ahead
  const u32 row = threadIdx.x % 128 / 4, quarter = threadIdx.x % 4, depth = p.w_depth;
  const u8* codes = p.w + u64(channel + row) * (depth / 2) + 16 * quarter;
  const u8* scales = p.w_block_scales + swizzled(channel + row, quarter / 2 * 4, depth / 64);
  const auto inside = [&](u32 step) { return 128 * step + 32 * quarter < depth; };
  const auto source = [&](u32 step, int i) {  // the four rows' codes, and then their scales
    return reinterpret_cast<const uint4*>(i < 4 ? codes + 16 * i * depth + 64 * step : scales + 1024 * step);
  };
  const auto hint = [&](u32 step) {
    if (inside(step)) UNROLL for (int i = 0; i < 5; ++i) asm volatile("prefetch.global.L2 [%0];" :: "l"(source(step, i)));
  };
  uint4 next[5];
  const auto request = [&](u32 step) { UNROLL for (int i = 0; i < 5; ++i) next[i] = inside(step) ? *source(step, i) : uint4{}; };
  request(0);
  for (u32 step = 1; step < HINTED; ++step) hint(step);

  _Pragma("unroll 1") for (u32 step = 0; step < u32(p.steps); ++step, ring.advance()) {
    const uint4 now[5] = {next[0], next[1], next[2], next[3], next[4]};
    request(step + 1);
    hint(step + HINTED);
    const u32 row_scales[4] = {now[4].x, now[4].y, now[4].z, now[4].w};
    shared.empty(ring.stage).wait(ring.lap ^ 1);
    UNROLL for (int r = 0; r < 4; ++r) {
      auto* chunks = reinterpret_cast<uint4*>(memory + ring.stage * STAGE_BYTES + (row + 32 * r) * 128);
      const u32 two_scales = row_scales[r] >> quarter % 2 * 16;
      chunks[(2 * quarter) ^ row % 8] = to_e4m3(make_uint2(now[r].x, now[r].y), two_scales & 0xff);
      chunks[(2 * quarter + 1) ^ row % 8] = to_e4m3(make_uint2(now[r].z, now[r].w), two_scales >> 8 & 0xff);
    }
    publish_shared();
    __syncwarp();
    release<1>(shared.full(ring.stage));
  }
}
#endif

// The block's pieces of the prefetched expansions go to whichever warps ask, a part at a time. False once none is left.
DEVICE bool prefetch_expansion(const Params& p) {
  if (!p.prefetch.rows) return false;
  u32 taken = 0;
  if (threadIdx.x % 32 == 0) taken = atomicAdd(reinterpret_cast<u32*>(memory + TAKEN_AT), 1);
  taken = __shfl_sync(WARP, taken, 0);
  const u32 of_both = blockIdx.x + taken / 8 * gridDim.x, in_first = p.prefetch.pieces();
  const Expansion& expansion = of_both < in_first ? p.prefetch : p.second_prefetch;
  const u32 piece = of_both < in_first ? of_both : of_both - in_first;
  if (piece >= expansion.pieces()) return false;
  expand_part<true>(expansion, piece, taken % 8);
  return true;
}

// y is [TOKENS][128] in 16-byte chunks, placed so that neither its writers nor its readers conflict.
DEVICE u32 y_offset(u32 token, u32 chunk) { return Y_AT + token * 256 + (chunk ^ token % 8 ^ chunk / 8) * 16; }

template <int N>
DEVICE Packed<N> load_y(u32 token, u32 chunk) {
  Packed<N> y;
  UNROLL for (int c = 0; c < N / 8; ++c) {
    const auto eight = Packed<8>::load(memory + y_offset(token, chunk + c));
    UNROLL for (int i = 0; i < 4; ++i) y.pair[4 * c + i] = eight.pair[i];
  }
  return y;
}

// The epilogue of one tile, by THREADS threads. A quantizing thread needs a whole block of 16;
// otherwise 8 columns each make every access a run of full sectors.
template <int THREADS>
DEVICE void finish(const Params& p, const Tile& tile, u32 thread) {
  constexpr int N = FORMAT ? 16 : 8, PER_RESULT = SWIGLU ? 2 : 1, ACROSS = 128 / PER_RESULT / N;
  constexpr int ROWS = THREADS / ACROSS, BATCH = RESIDUAL ? 4 : 32 / N;
  static_assert(!RESIDUAL || !(FORMAT || SWIGLU));
  const u32 chunk = thread % ACROSS * (N / 8), column = tile.channel / PER_RESULT + 8 * chunk, tokens = p.tokens;
  const u32 height = min(u32(p.store.rows) - tile.row, TOKENS);
  const Writer writer(p.store);
  float gate[N];
  const auto load_gate = [&](u32 row) {
    p.gate.load(gate, row / tokens, p.gate.choice_of(row / tokens, row % tokens), column);
  };
  if constexpr (GATE && !PER_ROW) load_gate(0);

  _Pragma("unroll 1") for (u32 first = thread / ACROSS; first < height; first += BATCH * ROWS) {
    Packed<N> y[BATCH], residual[BATCH], second_half[BATCH];
    UNROLL for (int b = 0; b < BATCH; ++b) {
      const u32 token = min(first + b * ROWS, height - 1), row = tile.row + token;
      if constexpr (RESIDUAL)
        residual[b] = Packed<N>::load((PER_ROW ? p.residual.row(row / tokens, row % tokens) : p.residual.row(0, row)) + column);
      y[b] = load_y<N>(token, chunk);
      if constexpr (SWIGLU) second_half[b] = load_y<N>(token, chunk + 8);
    }
    UNROLL for (int b = 0; b < BATCH; ++b) {
      const u32 row = tile.row + first + b * ROWS;
      if (first + b * ROWS >= height) break;
      float v[N], stream[N];
      y[b].to(v);
      if constexpr (GELU) UNROLL for (int i = 0; i < N; ++i) v[i] = gelu_tanh(v[i]);
      if constexpr (SWIGLU) apply_gate<SILU_GATE>(v, second_half[b]);
      if constexpr (GATE && PER_ROW) load_gate(row);
      if constexpr (RESIDUAL) {
        residual[b].to(stream);
        UNROLL for (int i = 0; i < N; ++i) v[i] = stream[i] + (GATE ? __fmul_rn(v[i], gate[i]) : v[i]);
      }
      writer.write(row, column, GELU || SWIGLU || RESIDUAL ? Packed<N>::from(v) : y[b]);
    }
  }
}

// All tiles but the last are this warpgroup's alone. Nothing hides the last, so the multipliers join in.
DEVICE void finish_tiles(const Params& p, Shared shared) {
  const u32 thread = threadIdx.x % 128, count = Tile::count(p);
  [[maybe_unused]] Ring<STAGES> ring;
  for (u32 n = 0; n < count; ++n) {
    const Tile tile(p, n);
    if constexpr (RESIDUAL && !PER_ROW)
      for (u32 i = thread; i < 2 * TOKENS && tile.row + i / 2 < u32(p.store.rows); i += 128)
        asm volatile("prefetch.global.L2 [%0];" :: "l"(p.residual.row(0, tile.row + i / 2) + tile.channel + i % 2 * 64));
#if PACKED
    expand_tile(p, shared, ring, tile.channel);
#endif
    while (!__any_sync(WARP, shared.full(Y_SLOT).passed(n % 2)) && prefetch_expansion(p)) {}
    shared.full(Y_SLOT).wait(n % 2);
    if (n + 1 == count) return finish<384>(p, tile, 256 + thread);
    finish<128>(p, tile, thread);
    __syncwarp();
    release<1>(shared.empty(Y_SLOT));
  }
}

// ptxas wants each instruction to fit the 128 registers that a thread starts with, so a wide tile takes two.
constexpr int PARTS = TOKENS / MMA_TOKENS;
static_assert(MMA_TOKENS <= 192 && PARTS * MMA_TOKENS == TOKENS);
#define MMA_OF(n, types, options) \
  "{.reg .pred add; setp.ne.u32 add, %98, 0; wgmma.mma_async.sync.aligned.m64n" #n types " {" \
  SUMS_##n "}, %96, %97, add, " options ";}"
#define MMA(n, types, options) MMA_OF(n, types, options)

// A tile's accumulators. The instruction names only the first MMA_TOKENS / 2 of each part.
using Sums = u32[PARTS][96];

// Takes `steps` stages from the ring: E4M3 ones that start the sums, or 16-bit ones that add to them.
template <bool IS_16BIT>
DEVICE void accumulate(Sums& sums, Shared shared, Ring<STAGES>& ring, u32 steps, u32 warp) {
  u32 previous = 0;
  _Pragma("unroll 1") for (u32 step = 0; step < steps; ++step, ring.advance()) {
    const u32 w = operand_at(shared.w(ring.stage) + warp / 4 * (W_BYTES / 2)), x = operand_at(shared.x(ring.stage));
    shared.full(ring.stage).wait(ring.lap);
    mma_begin();
    UNROLL for (int i = 0; i < 4; ++i)
      UNROLL for (int part = 0; part < PARTS; ++part) {
#define ISSUE(types, options) \
  asm volatile(MMA(MMA_TOKENS, types, options) : MMA_64("+r", sums[part]), MMA_32("+r", sums[part], 64) \
               : "l"(descriptor(w + 2 * i)), "l"(descriptor(x + 2 * i + part * MMA_TOKENS * 8)), "r"(IS_16BIT | i | step))
        if constexpr (!IS_16BIT) ISSUE("k32.f32.e4m3.e4m3", "1, 1");
        else if constexpr (HALF) ISSUE("k16.f32.f16.f16", "1, 1, 0, 0");
        else ISSUE("k16.f32.bf16.bf16", "1, 1, 0, 0");
      }
    mma_commit();
    mma_wait<1>();
    if (step) release<CLUSTER>(shared.empty(previous));
    previous = ring.stage;
  }
  UNROLL for (int part = 0; part < PARTS; ++part) mma_wait<0>(sums[part]);
  release<CLUSTER>(shared.empty(previous));
}

// They arrive while the tile is multiplied. With a copy for each warp, no barrier is needed.
DEVICE void fetch_token_scales(const Params& p, Shared shared, u32 row, u32 warp) {
  for (u32 token = threadIdx.x % 32; token < TOKENS; token += 32)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                 :: "r"(shared.base + SCALES_AT + 4 * (warp * TOKENS + token)), "l"(p.x_scale + min(row + token, u32(p.store.rows) - 1))
                 : "memory");
}

// Of each 16 tokens, a thread has sums for two neighbours and for the two that lie 8 further on.
DEVICE float4 token_scales(u32 warp, int sixteen) {
  if constexpr (!X_TOKEN_SCALES) return make_float4(1, 1, 1, 1);
  const float2* two = reinterpret_cast<const float2*>(memory + SCALES_AT + 4 * warp * TOKENS) + 8 * sixteen + threadIdx.x % 4;
  return make_float4(two[0].x, two[0].y, two[4].x, two[4].y);
}

DEVICE void multiply(const Params& p, Shared shared) {
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), count = Tile::count(p);
  Ring<STAGES> ring;
  for (u32 n = 0; n < count; ++n) {
    const Tile tile(p, n);
    const u32 channel = tile.channel + warp * 16 + lane / 4;
    const float x_scale = X_TOKEN_SCALES ? 1.0f : *p.x_scale;
    const float alpha = p.w_scale[W_ROW_SCALES ? channel : channel / u32(p.segment_channels)] * x_scale;
    const float other_alpha = W_ROW_SCALES ? p.w_scale[channel + 8] * x_scale : alpha;
    const u32 bias[2] = {p.bias ? p.bias[channel] : 0u, p.bias ? p.bias[channel + 8] : 0u};
    if constexpr (X_TOKEN_SCALES) fetch_token_scales(p, shared, tile.row, warp);
    Sums sums;
    accumulate<false>(sums, shared, ring, p.steps, warp);
    if constexpr (X_TOKEN_SCALES) {
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncwarp();
    }
    // Sums come in fours: two tokens of this thread's channel, then of the channel 8 further on.
    const float scale[2] = {alpha * p.factor, other_alpha * p.factor};
    const auto sum = [&](int i) -> u32& { return sums[i / (MMA_TOKENS / 2)][i % (MMA_TOKENS / 2)]; };
    const auto times = [&](int i, float4 s) { return __uint_as_float(sum(i)) * (i % 8 < 4 ? (i % 2 ? s.y : s.x) : (i % 2 ? s.w : s.z)); };
    if constexpr (LOW_RANK) {
      UNROLL for (int i = 0; i < TOKENS / 2; ++i) sum(i) = __float_as_uint(times(i, token_scales(warp, i / 8)) * scale[i / 2 % 2]);
      accumulate<true>(sums, shared, ring, p.rank_steps, warp);
    }

    const float offset[2] = {unpack(bias[0]).x, unpack(bias[1]).x};
    const u32 y = shared.base + y_offset(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
    float4 next = token_scales(warp, 0);  // a turn ahead, since no load may pass a store
    shared.empty(Y_SLOT).wait(n % 2 ^ 1);
    UNROLL for (int i = 0; i < TOKENS / 16; ++i) {
      const float4 now = next;
      if (i + 1 < TOKENS / 16) next = token_scales(warp, i + 1);
      const auto value = [&](int j) {
        return LOW_RANK ? __uint_as_float(sum(j)) + offset[j / 2 % 2] : fmaf(times(j, now), scale[j / 2 % 2], offset[j / 2 % 2]);
      };
      const auto pair = [&](int j) { return pack(value(8 * i + 2 * j), value(8 * i + 2 * j + 1)); };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   :: "r"(y + i * 16 * 256), "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3)) : "memory");
    }
    __syncwarp();
    release<1>(shared.full(Y_SLOT));
  }
  shared.full(Y_SLOT).wait((count - 1) % 2);
  finish<384>(p, Tile(p, count - 1), threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(512, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
gemm_fp8(const __grid_constant__ Params p) {
  const Shared shared;
  if (shared.base % 1024) __trap();  // the swizzles assume it
  if (const u32 slot = threadIdx.x; slot <= Y_SLOT) {  // arrivals count warps
    shared.full(slot).init(slot < STAGES ? 1 + 4 * PACKED : 8);
    shared.empty(slot).init(slot < STAGES ? 8 * CLUSTER : 4);
    publish_shared();
  }
  if (threadIdx.x == 0) *reinterpret_cast<u32*>(memory + TAKEN_AT) = 0;
  sync_cluster<CLUSTER>();
  if (threadIdx.x == 384) prefetch(p.x);
#if !PACKED
  if (threadIdx.x == 384) prefetch(p.w);
#endif
  await_predecessor();
  Writer(p.store).pad_rows();

  if (threadIdx.x < 256) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 168;");
    multiply(p, shared);
    while (prefetch_expansion(p)) {}
  } else if (threadIdx.x < 384) {
    finish_tiles(p, shared);
    while (prefetch_expansion(p)) {}
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
    if (threadIdx.x >= 416) {
      while (prefetch_expansion(p)) {}
    } else if (elected()) {
      load(p, shared);
    }
  }
  if constexpr (CLUSTER > 1) leave_cluster();
}
