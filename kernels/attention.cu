// 8-bit attention for Hopper, head width 128: out = softmax(Q K^T / sqrt(128)) V, then the store.
//
// Q and K are [batch, token, head * 128] bytes: E4M3 with one scale each or, with INT8, integers
// with a scale per query and per 32 keys. V comes as E4M3 tiles from attention_inputs.cu.
//
// A block is persistent and takes 128 queries at a time. One thread streams 128-key tiles through
// a ring (each block of a cluster fetches a share and multicasts it). Two warpgroups of 64 queries
// share the tensor cores, and each keeps an MMA of its own running under its arithmetic: P V of
// the previous tile under the softmax, and Q K^T of the next under the accumulation. They fall into
// alternation by themselves; barriers that enforce it measured slower. The stream of tiles runs on
// from one set of queries into the next, so the pipeline never drains.
//
// Three things keep the tensor cores the only bottleneck:
// - No exponential. An E4M3 byte is, to within 3%, eight times the logarithm of its value, so P's
//   byte is an affine function of the score: one FMA, and a conversion that rounds and clamps.
//   P's error is 3.1% RMS, where exp() and then rounding gives 2.7%.
// - No row sums. V^T has eight rows of ones below it, so P V also yields the sum of the very
//   weights that were applied.
// - No separate rescaling. Hopper's FP8 accumulator keeps 14 bits, so each tile's P V starts from
//   zero and joins an FP32 total by one FMA, which also moves the total to that tile's scale. Each
//   tile thus uses E4M3's whole range, however strong a key elsewhere is.
#include "hopper.cuh"
#include "store.cuh"

constexpr int TILE = 128, TILE_BYTES = TILE * 128, STAGES = 4;
constexpr int STAGE_BYTES = 2 * TILE_BYTES + 1024;  // K, V^T, the ones
constexpr int OUT_PITCH = 256 + 16;
constexpr int Q_AT = STAGES * STAGE_BYTES, OUT_AT = Q_AT + 2 * TILE_BYTES, BARRIERS_AT = OUT_AT + TILE * OUT_PITCH;
static_assert(1024 + BARRIERS_AT + 8 * (2 * STAGES + 2) <= SHARED_BYTES);

// Scores are measured in codes, eighths of an octave.
constexpr float CODES_PER_SCORE = 8 * 1.4426950409f * 0.0883883476f;  // 8 log2(e) / sqrt(128)
// The code of a tile's strongest key, 448. There the byte's deviation from 2^(code / 8) is the mean one.
constexpr float TOP_CODE = 126;
// A tile is scaled at most this far below the strongest so far, which bounds the total.
constexpr float MAX_DROP = 8 * 30;
constexpr float LOWEST = -3e38f;

struct Params {
  TensorMap q, k;
  const u8* v;
  // INT8: [batch, head, query], [batch, head, tile, 4] and [batch, head, 128]. Otherwise one each.
  const float *q_scale, *k_scale, *v_scale;
  i64 batch, heads, queries, keys;
  Store store;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

struct Shared {
  u32 base;
  DEVICE u32 k(u32 stage) const { return base + stage * STAGE_BYTES; }
  DEVICE u32 v(u32 stage) const { return k(stage) + TILE_BYTES; }
  DEVICE u32 q(u32 slot) const { return base + Q_AT + slot * TILE_BYTES; }
  DEVICE Barrier full(u32 stage) const { return {base + BARRIERS_AT + 8 * stage}; }
  DEVICE Barrier empty(u32 stage) const { return full(STAGES + stage); }
  DEVICE Barrier q_empty(u32 slot) const { return full(2 * STAGES + slot); }
};

// A block's n-th set of queries. Neighbouring blocks share a head, whose keys then stay in L2.
struct Work {
  u32 batch, head, plane, first_query;
  bool exists;

  DEVICE Work(const Params& p, u32 n) {
    const u32 per_head = (u32(p.queries) + TILE * CLUSTER - 1) / (TILE * CLUSTER) * CLUSTER;
    const u32 index = blockIdx.x + n * gridDim.x;
    plane = index / per_head, first_query = index % per_head * TILE;
    batch = plane / u32(p.heads), head = plane % u32(p.heads);
    exists = batch < u32(p.batch);
  }
};

// Step s holds K's tile s and V's tile s - 1; a set's first step brings its Q too. The first step
// has no V before it and the last no K: each repeats a tile whose product nobody reads.
DEVICE void produce(const Params& p, Shared shared, u32 tiles) {
  constexpr u32 SHARE = TILE_BYTES / CLUSTER;
  const u32 rank = blockIdx.x % CLUSTER;
  u32 v_tile = 0;
  Ring<STAGES> ring;
  const auto step = [&](u32 batch, u32 head, u32 tile, u32 extra_bytes) {
    const Barrier full = shared.full(ring.stage);
    shared.empty(ring.stage).wait(ring.lap ^ 1);
    full.arrive_expecting(2 * TILE_BYTES + extra_bytes);
    const u32 key = tile * TILE + rank * (TILE / CLUSTER);
    copy_box<CLUSTER>(shared.k(ring.stage) + rank * SHARE, p.k, head * 128, key, batch, full);
    copy_bytes<CLUSTER>(shared.v(ring.stage) + rank * SHARE, p.v + u64(v_tile) * TILE_BYTES + rank * SHARE, SHARE, full);
    ring.advance();
    return full;
  };
  for (u32 n = 0;; ++n) {
    const Work work(p, n);
    if (!work.exists) break;
    _Pragma("unroll 1") for (u32 tile = 0; tile < tiles; ++tile) {
      const Barrier full = step(work.batch, work.head, tile, tile ? 0 : TILE_BYTES);
      v_tile = work.plane * tiles + tile;
      if (tile) continue;
      shared.q_empty(n % 2).wait(n / 2 % 2 ^ 1);
      copy_box<1>(shared.q(n % 2), p.q, work.head * 128, work.first_query, work.batch, full);
    }
  }
  step(0, 0, 0, 0);
}

#if INT8
#define QK_MMA(add) "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" SUMS_128 "}, %64, %65, " add ";"
#else
#define QK_MMA(add) "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" SUMS_128 "}, %64, %65, " add ", 1, 1;"
#endif
#define PV_MMA(add) \
  "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" SUMS_136 "}, " \
  "{%68, %69, %70, %71}, %72, " add ", 1, 1;"

DEVICE void issue_scores(u32 (&s)[64], u32 q, u32 k) {
  mma_begin();
  asm volatile(QK_MMA("0") : MMA_64("=r", s) : "l"(descriptor(q)), "l"(descriptor(k)));
  UNROLL for (int i = 1; i < 4; ++i)
    asm volatile(QK_MMA("1") : MMA_64("+r", s) : "l"(descriptor(q + 2 * i)), "l"(descriptor(k + 2 * i)));
  mma_commit();
}

DEVICE void issue_values(u32 (&o)[68], const u32 (&p)[16], u32 v) {
  mma_begin();
  asm volatile(PV_MMA("0") : MMA_64("=r", o), MMA_4("=r", o, 64) : MMA_4("r", p, 0), "l"(descriptor(v)));
  UNROLL for (int i = 1; i < 4; ++i)
    asm volatile(PV_MMA("1") : MMA_64("+r", o), MMA_4("+r", o, 64) : MMA_4("r", p, 4 * i), "l"(descriptor(v + 2 * i)));
  mma_commit();
}

// The running softmax of a thread's two rows.
struct Softmax {
  float peak[2], level[2];  // the highest score so far, and the one that TOP_CODE stands for
  float carry[2];           // takes the total from the previous tile's level to this one's

  DEVICE void reset() { peak[0] = peak[1] = level[0] = level[1] = LOWEST; }

  // Scores to P's codes: codes[2 i + h] holds columns 8 i + 2 (lane % 4) and the next of row h, a
  // half each. RAGGED: the thread's columns from `valid` on lie past the last key.
  template <bool RAGGED>
  DEVICE void weigh(u32 (&codes)[32], const u32 (&s)[64], const float (&to_codes)[2], int valid) {
    const auto score = [&](int i) {
      const float value = INT8 ? __int2float_rn(s[i]) : __uint_as_float(s[i]);
      return RAGGED && i / 4 * 8 + i % 2 >= valid ? __uint_as_float(0xff800000u) : value;
    };
    UNROLL for (int h = 0; h < 2; ++h) {
      // Four chains a row, so that no instruction waits for the one before.
      const auto own = [&](int j) { return j / 2 * 4 + 2 * h + j % 2; };
      float top;
      if constexpr (INT8 && !RAGGED) {
        int most[4];
        UNROLL for (int j = 0; j < 32; ++j) most[j % 4] = j < 4 ? s[own(j)] : max(most[j % 4], int(s[own(j)]));
        top = __int2float_rn(max(max(most[0], most[1]), max(most[2], most[3])));
      } else {
        float most[4];
        UNROLL for (int j = 0; j < 32; ++j) most[j % 4] = j < 4 ? score(own(j)) : fmaxf(most[j % 4], score(own(j)));
        top = fmaxf(fmaxf(most[0], most[1]), fmaxf(most[2], most[3]));
      }
      top *= to_codes[h];
      top = fmaxf(top, __shfl_xor_sync(WARP, top, 1));
      top = fmaxf(top, __shfl_xor_sync(WARP, top, 2));
      peak[h] = fmaxf(peak[h], top);
      top = fmaxf(top, peak[h] - MAX_DROP);
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(carry[h]) : "f"((level[h] - top) * 0.125f));
      level[h] = top;
      // In units of 2^-24 a code is an FP16 subnormal, whose bits are the rounded integer.
      const float slope = to_codes[h] * 0x1p-24f, offset = (TOP_CODE - top) * 0x1p-24f;
      UNROLL for (int i = 0; i < 16; ++i)
        asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(codes[2 * i + h])
            : "f"(fmaf(score(4 * i + 2 * h), slope, offset)), "f"(fmaf(score(4 * i + 2 * h + 1), slope, offset)));
    }
  }
};

// Normalizes a warp's 16 rows, and turns them in shared memory so that a thread stores 16 columns.
DEVICE void finish(const Params& p, const Work& work, const float (&total)[66], u8* staging, u32 first_row) {
  const u32 lane = threadIdx.x % 32;
  const float v_scale = INT8 ? 1.0f : *p.v_scale;
  const float gain[2] = {__fdividef(v_scale, total[64]), __fdividef(v_scale, total[65])};
  UNROLL for (int i = 0; i < 16; ++i) {
    const u32 column = 8 * i + lane % 4 * 2;
    const float2 scale = INT8 ? *reinterpret_cast<const float2*>(p.v_scale + work.plane * 128 + column) : make_float2(1, 1);
    UNROLL for (int h = 0; h < 2; ++h)
      *reinterpret_cast<u32*>(staging + (lane / 4 + 8 * h) * OUT_PITCH + 2 * column) =
          pack(total[4 * i + 2 * h] * gain[h] * scale.x, total[4 * i + 2 * h + 1] * gain[h] * scale.y);
  }
  __syncwarp();
  const Writer writer(p.store);
  _Pragma("unroll 2") for (u32 i = 0; i < 4; ++i) {
    const u32 row = 4 * i + lane / 8, query = work.first_query + first_row + row, column = lane % 8 * 16;
    if (query < u32(p.queries))
      writer.write(work.batch * u32(p.queries) + query, work.head * 128 + column,
                   Packed<16>::load(staging + row * OUT_PITCH + 2 * column));
  }
  __syncwarp();
}

DEVICE void consume(const Params& p, Shared shared, u8* memory, u32 tiles) {
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32 - 4, 0);
  u32 weights[16] = {};  // P of the previous tile, as the MMA's A operand
  u32 product[68] = {};  // P V of the tile before that; `carry` takes the total to its level
  float carry[2] = {};
  float total[66] = {};  // 64 of the output, then the two row sums
  Softmax softmax = {};
  Ring<STAGES> ring;
  u32 set = 0, tile = 0;
  bool pending = false;  // whether `product` has yet to join the total

  const float* k_scale = p.k_scale;
  float q_scale[2], key_scale;
  const auto begin_set = [&] {  // only requests the scales: their first use is a whole MMA away
    const Work work(p, set);
    const u64 plane = INT8 && work.exists ? work.plane : 0;
    UNROLL for (int h = 0; h < 2; ++h) {
      const u32 query = min(work.first_query + warp * 16 + lane / 4 + 8 * h, u32(p.queries) - 1);
      q_scale[h] = p.q_scale[INT8 ? plane * u32(p.queries) + query : 0];
    }
    if constexpr (INT8) k_scale = p.k_scale + plane * tiles * 4 + lane % 4;
    key_scale = *k_scale;
    softmax.reset();
  };
  const auto accumulate = [&] {
    UNROLL for (int i = 0; i < 64; ++i) total[i] = fmaf(total[i], carry[i / 2 % 2], __uint_as_float(product[i]));
    UNROLL for (int h = 0; h < 2; ++h) total[64 + h] = fmaf(total[64 + h], carry[h], __uint_as_float(product[64 + 2 * h]));
  };
  begin_set();

  // No MMA is in flight where the loop closes; ptxas would serialize them all if one were.
  for (;; ring.advance()) {
    u32 scores[64], codes[32];
    const u32 q = operand_at(shared.q(set % 2) + warp / 4 * (TILE_BYTES / 2)), k = operand_at(shared.k(ring.stage));
    shared.full(ring.stage).wait(ring.lap);
    issue_scores(scores, q, k);
    mma_wait<1>(product);
    if (pending) accumulate();
    issue_values(product, weights, k + TILE_BYTES / 16);
    carry[0] = softmax.carry[0], carry[1] = softmax.carry[1];

    const int valid = int(p.keys) - int(tile * TILE);
    mma_wait<1>(scores);
    const float to_codes[2] = {CODES_PER_SCORE * key_scale * q_scale[0], CODES_PER_SCORE * key_scale * q_scale[1]};
    if (INT8 && valid > TILE) key_scale = k_scale[4 * tile + 4];
    if (valid >= TILE) softmax.weigh<false>(codes, scores, to_codes, 0);
    else softmax.weigh<true>(codes, scores, to_codes, valid - int(lane % 4 * 2));

    mma_wait<0>(product);
    release<CLUSTER>(shared.empty(ring.stage));
    // The keys stay in the order in which the accumulator holds them; V^T is laid out to match.
    UNROLL for (int i = 0; i < 16; ++i)
      weights[i] = __byte_perm(codes[i / 2 * 4 + i % 2], codes[i / 2 * 4 + i % 2 + 2], 0x6420);
    pending = tile > 0;
    if (tile == 0) {  // that product was the last of the previous set of queries
      accumulate();
      if (set) finish(p, Work(p, set - 1), total, memory + OUT_AT + warp * 16 * OUT_PITCH, warp * 16);
      if (!Work(p, set).exists) return;
      UNROLL for (int i = 0; i < 66; ++i) total[i] = 0;
    }
    if (++tile == tiles) {
      release<1>(shared.q_empty(set % 2));
      ++set, tile = 0;
      begin_set();
    }
  }
}

extern "C" __global__ void __launch_bounds__(384, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
attention(const __grid_constant__ Params p) {
  extern __shared__ u8 unaligned[];
  const Shared shared{(shared_address(unaligned) + 1023) / 1024 * 1024};
  u8* memory = unaligned + (shared.base - shared_address(unaligned));
  const u32 tiles = (u32(p.keys) + TILE - 1) / TILE;

  if (threadIdx.x < STAGES) shared.full(threadIdx.x).init(1), shared.empty(threadIdx.x).init(8 * CLUSTER);
  if (threadIdx.x < 2) shared.q_empty(threadIdx.x).init(8);
  for (u32 i = threadIdx.x; i < STAGES * 256; i += blockDim.x)
    reinterpret_cast<u32*>(memory + i / 256 * STAGE_BYTES + 2 * TILE_BYTES)[i % 256] = 0x38383838;  // 1.0
  publish_shared();
  sync_cluster<CLUSTER>();
  if (threadIdx.x == 0) prefetch(p.q), prefetch(p.k);
  await_predecessor();
  Writer(p.store).pad_rows();

  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x < 32 && elected()) produce(p, shared, tiles);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consume(p, shared, memory, tiles);
  }
  if constexpr (CLUSTER > 1) leave_cluster();
}
