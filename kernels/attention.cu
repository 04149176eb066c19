// 8-bit attention for Hopper, head width 128: out = softmax(Q K^T / sqrt(128)) V, then the store.
//
// Q and K are [batch, token, head * 128] bytes: E4M3 with one scale each or, with INT8, integers
// with a scale per query and per 32 keys. V comes as E4M3 tiles of 128 keys from attention_inputs.cu.
// SHARING neighbouring heads of Q read one head of K and V.
//
// A block is persistent and takes 128 queries at a time. One thread streams K and V through a ring,
// 256 keys a step (each block of a cluster fetches a share and multicasts it). Two warpgroups hold 64
// queries each in registers and take turns on the tensor cores: while one runs P V of its previous
// step and Q K^T of the next, the other does its softmax. The steps run on from one set of queries
// into the next, so the pipeline never drains.
//
// The chip runs this at its power limit, so every instruction saved is time saved:
// - No exponentials (softmax.cuh).
// - No row sums. V^T has eight rows of ones below it, so P V also yields the sum of the very
//   weights that were applied.
// - No separate rescaling. Hopper's FP8 accumulator keeps 14 bits, so each step's P V starts from
//   zero and joins an FP32 total by one FMA, which also moves the total to that step's level.
// - No transposition. V^T's rows are ordered so that a thread ends up with runs of 16 channels.
#define SPARSE 0
#include "attention_8bit.cuh"

struct Params {
  TensorMap q, k;
  const u8* v;
  // INT8: [batch, head, query], [batch, K's head, tile, 4] and [batch, K's head, 128]. Otherwise one each.
  const float *q_scale, *k_scale, *v_scale;
  const int* key_lengths;
  i64 batch, heads, queries, keys;
  Store store;

  DEVICE u32 tiles() const { return (u32(keys) + TILE - 1) / TILE; }
};

// A stage holds a step's K and the previous step's V; a set's first stage brings its Q too. The very
// first has no V before it, the last no K, and an odd tile no partner: each repeats one that is not used.
DEVICE void produce(const Params& p, Shared shared) {
  const u32 rank = blockIdx.x % CLUSTER, tiles = p.tiles();
  u32 v_tile = 0, v_last = 0;
  Ring<STAGES> ring;
  const auto fill = [&](u32 batch, u32 head, u32 tile, u32 extra_bytes) {
    const Barrier full = shared.full(ring.stage);
    shared.empty(ring.stage).wait(ring.lap ^ 1);
    full.arrive_expecting(4 * TILE_BYTES + extra_bytes);
    for (u32 half = rank; half < 2; half += CLUSTER) {
      const u8* source = p.v + u64(min(v_tile + half, v_last)) * TILE_BYTES;
      copy_bytes<CLUSTER>(shared.v(ring.stage) + half * V_PITCH, source, TILE_BYTES, full);
      copy_box<CLUSTER>(shared.k(ring.stage) + half * TILE_BYTES, p.k, head * 128, (tile + half) * TILE, batch, full);
    }
    ring.advance();
    return full;
  };
  u32 n = 0;
  for (;; ++n) {
    const Work work(p, n);
    if (!work.exists) break;
    const u32 keys = work.keys(p);
    _Pragma("unroll 1") for (u32 tile = 0; tile * TILE < keys; tile += 2) {
      const Barrier full = fill(work.batch, work.head / SHARING, tile, tile ? 0 : TILE_BYTES);
      v_tile = work.plane / SHARING * tiles + tile, v_last = work.plane / SHARING * tiles + tiles - 1;
      if (tile) continue;
      shared.q_empty().wait(n % 2 ^ 1);
      copy_box<1>(shared.q(), p.q, work.head * 128, work.first_query, work.batch, full);
    }
  }
  shared.q_empty().wait(n % 2 ^ 1);
  fill(0, 0, 0, 0);
}

// Normalizes and stores a thread's two rows, `row` and eight further.
DEVICE void finish(const Params& p, const Work& work, const float (&total)[66], u32 row) {
  const Writer writer(p.store);
  const float v_scale = INT8 ? 1.0f : *p.v_scale;
  const bool has_keys = work.has_keys(p);
  UNROLL for (int run = 0; run < 2; ++run) {
    const u32 channel = 64 * run + threadIdx.x % 4 * 16;
    float scale[16];
    if constexpr (INT8) load_values(scale, p.v_scale + work.plane / SHARING * 128 + channel);
    UNROLL for (int h = 0; h < 2; ++h) {
      const u32 query = work.first_query + row + 8 * h;
      const float gain = __fdividef(v_scale, total[64 + h]);
      float v[16];
      output(v, total, run, h, gain, scale);
      if (query < u32(p.queries))
        writer.write(work.batch * u32(p.queries) + query, work.head * 128 + channel, has_keys ? Packed<16>::from(v) : Packed<16>{});
    }
  }
}

DEVICE void consume(const Params& p, Shared shared) {
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32 - 4, 0), row = warp * 16 + lane / 4;
  const Turn turn{warp / 4};
  u32 q[16], weights[32] = {};  // the MMAs' A operands: Q, and P of the previous step
  float total[66] = {};         // 64 of the output, then the two row sums
  Softmax softmax = {};
  Ring<STAGES> ring;
  u32 set = 0, tile = 0, keys = p.keys;
#if INT8
  u32 first_tile = 0;
#else
  const float codes_per_score = CODES_PER_SCORE * *p.q_scale * *p.k_scale;
#endif
  if (turn.group) turn.pass();

  // No MMA is in flight where the loop closes; ptxas would serialize them all if one were.
  for (;; ring.advance()) {
    shared.full(ring.stage).wait(ring.lap);
    if (tile == 0) {
      take_queries(q, shared, warp);
      if constexpr (KEY_LENGTHS) keys = Work(p, set).keys(p);
#if INT8
      const Work work(p, set);
      const u32 plane = work.exists ? work.plane : 0;
      UNROLL for (int h = 0; h < 2; ++h)
        softmax.query_scale[h] = p.q_scale[u64(plane) * u32(p.queries) + min(work.first_query + row + 8 * h, u32(p.queries) - 1)];
      first_tile = plane / SHARING * p.tiles();
      softmax.begin();
#else
      softmax.begin(q, codes_per_score);
#endif
    }
#if INT8
    UNROLL for (int half = 0; half < 2; ++half)
      softmax.key_scale[half] = p.k_scale[u64(first_tile + min(tile + half, p.tiles() - 1)) * 4 + lane % 4];
#endif

    u32 product[68], scores[Softmax::REGISTERS];
    const u32 k = operand_at(shared.k(ring.stage));
    turn.take();
    mma_begin();
    issue_values(product, weights, k + 2 * TILE_BYTES / 16);
    issue_head(scores, q, k);
    mma_wait<1>(product);
    if (set | tile) {  // the branch also keeps ptxas from moving this below the tail, which needs the registers
      UNROLL for (int i = 0; i < 64; ++i) total[i] = fmaf(total[i], softmax.carry[i / 2 % 2], __uint_as_float(product[i]));
      UNROLL for (int h = 0; h < 2; ++h) total[64 + h] = fmaf(total[64 + h], softmax.carry[h], __uint_as_float(product[64 + 2 * h]));
    }
    mma_begin();
    issue_tail(scores, q, k);
    turn.pass();
    mma_wait<0>(scores);
    release<CLUSTER>(shared.empty(ring.stage));

    const int valid = int(keys) - int(tile * TILE);
    if (valid >= STEP) softmax.weigh<false>(weights, scores, 0);
    else softmax.weigh<true>(weights, scores, valid - int(lane % 4 * 2));

    if (tile == 0) {  // that product was the last of the previous set of queries
      if (set) finish(p, Work(p, set - 1), total, row);
      if (!Work(p, set).exists) break;
      UNROLL for (int i = 0; i < 66; ++i) total[i] = 0;
    }
    tile += 2;
    if (valid <= STEP) ++set, tile = 0;
  }
  if (!turn.group) turn.take();
}

extern "C" __global__ void __launch_bounds__(384, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
attention(const __grid_constant__ Params p) {
  const Shared shared;
  write_ones();
  shared.set_up();
  if (threadIdx.x == 0) prefetch(p.q), prefetch(p.k);
  await_predecessor();
  Writer(p.store).pad_rows();

  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x < 32 && elected()) produce(p, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consume(p, shared);
  }
  if constexpr (CLUSTER > 1) leave_cluster();
}
