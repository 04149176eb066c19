// Sparse 8-bit attention for Hopper, head width 128. It is attention.cu's pipeline, walking a route.
//
// surgery/ops/attention/sparse_layout.py defines slots, blocks, tiles and routes, and sparse_kernels.py
// writes them. Q and K are rows of 128 bytes in the slots' order. A block of V^T is the 8 KB image of
// its place in shared memory, in the 64-byte swizzle. Pooled keys and values form blocks like any others.
//
// A step names four blocks, their scales, and the keys that do not count: the pooled keys of chosen
// blocks, and whatever lies past a sample's length. So this kernel reads no lengths. The tail comes
// first, and one multiplication of the total then makes each pooled key count for 64.
//
// The blocks of a cluster share a route, and each fetches a share of it for all.
#define SPARSE 1
#include "attention_8bit.cuh"

constexpr int BLOCK = V_KEYS, BLOCK_BYTES = BLOCK * 128;

struct alignas(64) Step {
  uint4 blocks;
  float4 key_scales;
  Hidden hidden[4];  // by lane % 4
};

struct Params {
  TensorMap q, k;
  const u8* v;
  const float *q_scale, *k_scale, *v_scale;  // INT8: [batch, head, slot], none and [batch, K's head, 128]. Otherwise one each.
  const int* order;
  const Step* routes;
  i64 batch, heads, sharing, tokens, slots;
  i64 sparse_tiles, dense_tiles, tail_steps, sparse_steps, dense_steps;  // of one head
  Store store;
};

// A block's n-th set of 128 queries. The dense tiles of all heads come first: they take the longest,
// and would otherwise fall to the same few blocks in every head.
struct Route {
  u32 plane, first_slot, first_step, steps;
  bool exists;

  DEVICE Route(const Params& p, u32 n) {
    const u32 planes = u32(p.batch) * u32(p.heads), sparse = p.sparse_tiles, dense = p.dense_tiles;
    const u32 index = (blockIdx.x + n * gridDim.x) / CLUSTER;
    const bool is_dense = index < planes * dense;
    const u32 among = is_dense ? index : index - planes * dense, tiles = is_dense ? dense : sparse;
    const u32 tile = among % tiles, of_sparse = sparse * u32(p.sparse_steps);
    exists = among / tiles < planes;
    plane = exists ? among / tiles : 0;
    steps = is_dense ? p.dense_steps : p.sparse_steps;
    first_slot = ((is_dense * sparse + tile) * CLUSTER + blockIdx.x % CLUSTER) * TILE;
    first_step = plane * (of_sparse + dense * u32(p.dense_steps)) + is_dense * of_sparse + tile * steps;
  }
};

// A stage holds a step's K and the previous step's V; a set's first stage brings its Q too. The very
// first has no V before it and the last no K, so they fetch block 0, which is not used.
DEVICE void produce(const Params& p, Shared shared) {
  uint4 previous = {};
  Ring<STAGES> ring;
  const auto fill = [&](uint4 blocks, u32 extra_bytes) {
    const Barrier full = shared.full(ring.stage);
    shared.empty(ring.stage).wait(ring.lap ^ 1);
    full.arrive_expecting(8 * BLOCK_BYTES + extra_bytes);
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i % CLUSTER != blockIdx.x % CLUSTER) continue;
      copy_bytes<CLUSTER>(shared.v(ring.stage) + i * V_PITCH, p.v + u64((&previous.x)[i]) * BLOCK_BYTES, BLOCK_BYTES, full);
      copy_box<CLUSTER>(shared.k(ring.stage) + i * BLOCK_BYTES, p.k, 0, 0, (&blocks.x)[i], full);
    }
    previous = blocks;
    ring.advance();
    return full;
  };
  u32 n = 0;
  for (;; ++n) {
    const Route route(p, n);
    if (!route.exists) break;
    _Pragma("unroll 1") for (u32 step = 0; step < route.steps; ++step) {
      const Barrier full = fill(p.routes[route.first_step + step].blocks, step ? 0 : TILE_BYTES);
      if (step) continue;
      shared.q_empty().wait(n % 2 ^ 1);
      copy_box<1>(shared.q(), p.q, 0, route.first_slot, route.plane, full);
    }
  }
  shared.q_empty().wait(n % 2 ^ 1);
  fill({}, 0);
}

// Normalizes a thread's two slots, `row` and eight further, and stores them where their tokens belong.
DEVICE void finish(const Params& p, const Route& route, const float (&total)[66], u32 row) {
  const Writer writer(p.store);
  const u32 sample = route.plane / u32(p.heads), head = route.plane % u32(p.heads);
  const u32 ordered = sample * (u32(p.heads) + u32(p.heads) / u32(p.sharing)) + head;
  const int* order = p.order + u64(ordered) * u32(p.slots) + route.first_slot + row;
  const u32 tokens[2] = {u32(order[0]), u32(order[8])};
  const float v_scale = INT8 ? 1.0f : *p.v_scale;
  UNROLL for (int run = 0; run < 2; ++run) {
    const u32 channel = 64 * run + threadIdx.x % 4 * 16;
    float scale[16];
    if constexpr (INT8) load_values(scale, p.v_scale + route.plane / u32(p.sharing) * 128 + channel);
    UNROLL for (int h = 0; h < 2; ++h) {
      const float gain = total[64 + h] == 0 ? 0 : __fdividef(v_scale, total[64 + h]);  // 0: the sample has no keys
      float v[16];
      output(v, total, run, h, gain, scale);
      if (tokens[h] < u32(p.tokens)) writer.write(sample * u32(p.tokens) + tokens[h], head * 128 + channel, Packed<16>::from(v));
    }
  }
}

DEVICE void consume(const Params& p, Shared shared) {
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32 - 4, 0), row = warp * 16 + lane / 4;
  const Turn turn{warp / 4};
  u32 q[16], weights[32] = {};
  float total[66] = {};
  Softmax softmax = {};
  Ring<STAGES> ring;
  u32 set = 0, step = 0, steps = 0, first_step = 0;
#if !INT8
  const float codes_per_score = CODES_PER_SCORE * *p.q_scale * *p.k_scale;
#endif
  if (turn.group) turn.pass();

  // No MMA is in flight where the loop closes; ptxas would serialize them all if one were.
  for (;; ring.advance()) {
    shared.full(ring.stage).wait(ring.lap);
    if (step == 0) {
      take_queries(q, shared, warp);
      const Route route(p, set);
      first_step = route.first_step, steps = route.steps;
#if INT8
      const float* scales = p.q_scale + u64(route.plane) * u32(p.slots) + route.first_slot + row;
      UNROLL for (int h = 0; h < 2; ++h) softmax.query_scale[h] = scales[8 * h];
      softmax.begin();
#else
      softmax.begin(q, codes_per_score);
#endif
    }
    const Step& listed = p.routes[first_step + step];
    const Hidden hidden = listed.hidden[lane % 4];
#if INT8
    load_values(softmax.key_scale, &listed.key_scales.x);
#endif

    u32 product[68], scores[Softmax::REGISTERS];
    const u32 k = operand_at(shared.k(ring.stage));
    turn.take();
    mma_begin();
    issue_values(product, weights, k + 2 * TILE_BYTES / 16);
    issue_head(scores, q, k);
    mma_wait<1>(product);
    if (set | step) {  // the branch also keeps ptxas from moving this below the tail, which needs the registers
      UNROLL for (int i = 0; i < 64; ++i) total[i] = fmaf(total[i], softmax.carry[i / 2 % 2], __uint_as_float(product[i]));
      UNROLL for (int h = 0; h < 2; ++h) total[64 + h] = fmaf(total[64 + h], softmax.carry[h], __uint_as_float(product[64 + 2 * h]));
    }
    mma_begin();
    issue_tail(scores, q, k);
    turn.pass();
    mma_wait<0>(scores);
    release<CLUSTER>(shared.empty(ring.stage));

    if (__any_sync(WARP, hidden.bits[0] | hidden.bits[1])) softmax.weigh<true>(weights, scores, hidden);
    else softmax.weigh<false>(weights, scores, 0);
    // Without a tail this multiplies a total of zero.
    if (step == u32(p.tail_steps)) softmax.carry[0] *= BLOCK, softmax.carry[1] *= BLOCK;

    if (step == 0) {  // that product was the last of the previous set of queries
      if (set) finish(p, Route(p, set - 1), total, row);
      if (!Route(p, set).exists) break;
      UNROLL for (int i = 0; i < 66; ++i) total[i] = 0;
    }
    if (++step == steps) ++set, step = 0;
  }
  if (!turn.group) turn.take();
}

extern "C" __global__ void __launch_bounds__(384, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
attention_sparse(const __grid_constant__ Params p) {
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
