// 8-bit attention for Hopper, head width 128: out = softmax(Q K^T / sqrt(128)) V, then the store.
//
// Q and K are [batch, token, head * 128] bytes: E4M3 with one scale each or, with INT8, integers
// with a scale per query and per 32 keys. V comes as E4M3 tiles from attention_inputs.cu.
//
// A block is persistent and takes 128 queries at a time. One thread streams 128-key tiles through
// a ring (each block of a cluster fetches a share and multicasts it). Two warpgroups of 64 queries
// take turns on the tensor cores; in a turn, a warpgroup issues Q K^T for one tile and P V for the
// tile before, and does its softmax while those and the other's run. The stream of tiles runs on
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
  const u8* v = p.v;
  u32 step = 0;
  for (u32 n = 0;; ++n) {
    const Work work(p, n);
    const u32 batch = work.exists ? work.batch : 0;
    for (u32 tile = 0; tile < tiles; ++tile, ++step) {
      const u32 stage = step % STAGES;
      const Barrier full = shared.full(stage);
      const bool with_q = tile == 0 && work.exists;
      shared.empty(stage).wait(step / STAGES % 2 ^ 1);
      full.arrive_expecting((with_q ? 3 : 2) * TILE_BYTES);
      copy_box<CLUSTER>(shared.k(stage) + rank * SHARE, p.k, work.head * 128, tile * TILE + rank * (TILE / CLUSTER),
                        batch, full);
      copy_bytes<CLUSTER>(shared.v(stage) + rank * SHARE, v + rank * SHARE, SHARE, full);
      if (!work.exists) return;
      v = p.v + (u64(work.plane) * tiles + tile) * TILE_BYTES;
      if (with_q) {
        shared.q_empty(n % 2).wait(n / 2 % 2 ^ 1);
        copy_box<1>(shared.q(n % 2), p.q, work.head * 128, work.first_query, batch, full);
      }
    }
  }
}

#if INT8
#define QK_MMA(add) "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" MMA_FIRST_64 "}, %64, %65, " add ";"
#else
#define QK_MMA(add) "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" MMA_FIRST_64 "}, %64, %65, " add ", 1, 1;"
#endif
#define PV_MMA(add) \
  "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" MMA_FIRST_64 ", %64, %65, %66, %67}, " \
  "{%68, %69, %70, %71}, %72, " add ", 1, 1;"

DEVICE void issue_scores(u32 (&s)[64], u64 q, u64 k) {
  asm volatile(QK_MMA("0") : MMA_64("=r", s) : "l"(q), "l"(k));
  UNROLL for (int i = 1; i < 4; ++i) asm volatile(QK_MMA("1") : MMA_64("+r", s) : "l"(q + 2 * i), "l"(k + 2 * i));
  mma_commit();
}

DEVICE void issue_values(u32 (&o)[68], const u32 (&p)[16], u64 v) {
  asm volatile(PV_MMA("0") : MMA_64("=r", o), MMA_4("=r", o, 64) : MMA_4("r", p, 0), "l"(v));
  UNROLL for (int i = 1; i < 4; ++i)
    asm volatile(PV_MMA("1") : MMA_64("+r", o), MMA_4("+r", o, 64) : MMA_4("r", p, 4 * i), "l"(v + 2 * i));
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
      float top;
      if constexpr (INT8 && !RAGGED) {
        int most[2] = {int(s[2 * h]), int(s[2 * h + 1])};
        UNROLL for (int i = 1; i < 16; ++i) most[i % 2] = max(max(most[i % 2], int(s[4 * i + 2 * h])), int(s[4 * i + 2 * h + 1]));
        top = __int2float_rn(max(most[0], most[1]));
      } else {
        float most[2] = {score(2 * h), score(2 * h + 1)};
        UNROLL for (int i = 2; i < 32; ++i) most[i % 2] = fmaxf(most[i % 2], score(i / 2 * 4 + 2 * h + i % 2));
        top = fmaxf(most[0], most[1]);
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
  _Pragma("unroll 2") for (u32 row = lane / 8; row < 16; row += 4) {
    const u32 query = work.first_query + first_row + row, column = lane % 8 * 16;
    if (query < u32(p.queries))
      writer.write(work.batch * u32(p.queries) + query, work.head * 128 + column,
                   Packed<16>::load(staging + row * OUT_PITCH + 2 * column));
  }
  __syncwarp();
}

DEVICE void consume(const Params& p, Shared shared, u8* memory, u32 tiles) {
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32 - 4, 0), group = warp / 4;
  const auto await_turn = [&] { if (TURNS) asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory"); };
  const auto pass_turn = [&] { if (TURNS) asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory"); };
  if (group == 1) pass_turn();

  float total[66] = {};  // 64 of the output, then the two row sums
  u32 weights[16] = {};  // P of the previous tile, as the MMA's A operand
  Softmax softmax = {};
  u32 step = 0;
  for (u32 n = 0;; ++n) {
    const Work work(p, n);
    const u64 q = operand_at(shared.q(n % 2) + group * (TILE_BYTES / 2));
    const float* k_scale = p.k_scale + (INT8 && work.exists ? u64(work.plane) * tiles * 4 + lane % 4 : 0);
    float q_scale[2];
    UNROLL for (int h = 0; h < 2; ++h) {
      const u32 query = min(work.first_query + warp * 16 + lane / 4 + 8 * h, u32(p.queries) - 1);
      q_scale[h] = p.q_scale[INT8 && work.exists ? u64(work.plane) * u32(p.queries) + query : 0];
      q_scale[h] *= INT8 ? CODES_PER_SCORE : CODES_PER_SCORE * *k_scale;
    }
    float next_key_scale = INT8 ? *k_scale : 1.0f;
    softmax.reset();

    _Pragma("unroll 1") for (u32 tile = 0; tile < tiles; ++tile, ++step) {
      const u32 stage = step % STAGES;
      const float to_codes[2] = {q_scale[0] * next_key_scale, q_scale[1] * next_key_scale};
      if (INT8 && tile + 1 < tiles) next_key_scale = k_scale[4 * tile + 4];
      u32 scores[64], product[68], codes[32];
      shared.full(stage).wait(step / STAGES % 2);
      await_turn();
      mma_begin();
      issue_scores(scores, q, operand_at(shared.k(stage)));
      issue_values(product, weights, operand_at(shared.v(stage)));
      pass_turn();

      const float carry[2] = {softmax.carry[0], softmax.carry[1]};
      const int valid = int(p.keys) - int(tile * TILE);
      mma_wait<1>(scores);
      if (valid >= TILE) softmax.weigh<false>(codes, scores, to_codes, 0);
      else softmax.weigh<true>(codes, scores, to_codes, valid - int(lane % 4 * 2));

      mma_wait<0>(product);
      if (CLUSTER == 1 && lane == 0) shared.empty(stage).arrive();
      if (CLUSTER > 1 && lane < CLUSTER) shared.empty(stage).arrive_in(lane);
      // The keys stay in the order in which the accumulator holds them; V^T is laid out to match.
      UNROLL for (int i = 0; i < 16; ++i)
        weights[i] = __byte_perm(codes[i / 2 * 4 + i % 2], codes[i / 2 * 4 + i % 2 + 2], 0x6420);
      UNROLL for (int i = 0; i < 64; ++i) total[i] = fmaf(total[i], carry[i / 2 % 2], __uint_as_float(product[i]));
      UNROLL for (int h = 0; h < 2; ++h) total[64 + h] = fmaf(total[64 + h], carry[h], __uint_as_float(product[64 + 2 * h]));

      if (tile == 0) {  // that product was the last of the previous set of queries
        if (n) finish(p, Work(p, n - 1), total, memory + OUT_AT + warp * 16 * OUT_PITCH, warp * 16);
        if (!work.exists) {
          if (group == 0) await_turn();  // takes the turn that the other warpgroup passed last
          return;
        }
        UNROLL for (int i = 0; i < 66; ++i) total[i] = 0;
      }
    }
    if (lane == 0) shared.q_empty(n % 2).arrive();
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
  await_predecessor();
  Writer(p.store).pad_rows();

  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 0) produce(p, shared, tiles);
    if constexpr (CLUSTER > 1) sync_cluster<CLUSTER>();  // a block must outlive its peer's signals
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consume(p, shared, memory, tiles);
    if constexpr (CLUSTER > 1) sync_cluster<CLUSTER>();
  }
}
