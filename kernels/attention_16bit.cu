// 16-bit attention for Hopper, head width 128: out = softmax(Q K^T / sqrt(128)) V, then the store.
//
// Q, K and V are [batch, token, head * 128] in the model's dtype, and are read where they lie. Scores
// and sums are FP32, and P is rounded to that dtype, as in FlashAttention. The roles and the stream
// of steps are those of attention.cu, with 128 keys a step. SHARING neighbouring heads of Q read one
// head of K and V.
//
// Softmax gives the same result whatever is subtracted from the scores; the maximum serves only to
// keep the weights in range. So it is found for a row's first step and then left alone. The sum of
// a step's weights, which is needed anyway, tells if it has become too low, and only then is the step
// done again. That spares nearly every step the search and the rescaling: a third of its arithmetic.
#include "attention.cuh"
#include "store.cuh"

constexpr int STAGE_BYTES = 4 * TILE_BYTES;  // K's two halves of 64 channels, then V's
using Shared = Layout<STAGE_BYTES, 2 * TILE_BYTES>;

constexpr float OCTAVES_PER_SCORE = 1.4426950409f * 0.0883883476f;  // log2(e) / sqrt(128)
constexpr float MAX_WEIGHT = 0x1p15f;                               // FP16 holds it

struct Params {
  TensorMap q, k, v;
  const int* key_lengths;
  i64 batch, heads, queries, keys;
  Store store;
};

// A stage holds a step's K and the previous step's V; a set's first stage brings its Q too.
DEVICE void produce(const Params& p, Shared shared) {
  uint3 previous = {};  // column, token and sample
  Ring<STAGES> ring;
  const auto fill = [&](uint3 at, u32 extra_bytes) {
    const Barrier full = shared.full(ring.stage);
    shared.empty(ring.stage).wait(ring.lap ^ 1);
    full.arrive_expecting(STAGE_BYTES + extra_bytes);
    for (u32 half = blockIdx.x % CLUSTER; half < 2; half += CLUSTER) {
      copy_box<CLUSTER>(shared.v(ring.stage) + half * TILE_BYTES, p.v, previous.x + 64 * half, previous.y, previous.z, full);
      copy_box<CLUSTER>(shared.k(ring.stage) + half * TILE_BYTES, p.k, at.x + 64 * half, at.y, at.z, full);
    }
    previous = at;
    ring.advance();
    return full;
  };
  u32 n = 0;
  for (;; ++n) {
    const Work work(p, n);
    if (!work.exists) break;
    _Pragma("unroll 1") for (u32 key = 0, keys = work.keys(p); key < keys; key += TILE) {
      const Barrier full = fill({work.head / SHARING * 128, key, work.batch}, key ? 0 : 2 * TILE_BYTES);
      if (key) continue;
      shared.q_empty().wait(n % 2 ^ 1);
      for (u32 half = 0; half < 2; ++half)
        copy_box<1>(shared.q() + half * TILE_BYTES, p.q, work.head * 128 + 64 * half, work.first_query, work.batch, full);
    }
  }
  shared.q_empty().wait(n % 2 ^ 1);
  fill({}, 0);
}

#if HALF
#define TYPES "f16.f16"
#else
#define TYPES "bf16.bf16"
#endif
#define MMA(add, transposed) \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPES " {" SUMS_128 "}, {%64, %65, %66, %67}, %68, " add ", 1, 1, " transposed ";"

// V's rows are keys, so the MMA reads it transposed, and is told how far apart its two halves lie.
DEVICE void issue_values(u32 (&o)[64], const u32 (&weights)[32], u32 v) {
  const u32 operand = operand_at(v) + (TILE_BYTES / 16 - 1 << 16);
  UNROLL for (int i = 0; i < 8; ++i)
    asm volatile(MMA("1", "1") : MMA_64("+r", o) : MMA_4("r", weights, 4 * i), "l"(descriptor(operand + i * 128)));
}

DEVICE void issue_scores(u32 (&s)[64], const u32 (&q)[32], u32 k) {
  const u32 operand = operand_at(k);
  asm volatile(MMA("0", "0") : MMA_64("=r", s) : MMA_4("r", q, 0), "l"(descriptor(operand)));
  UNROLL for (int i = 1; i < 8; ++i)
    asm volatile(MMA("1", "0") : MMA_64("+r", s)
                 : MMA_4("r", q, 4 * i), "l"(descriptor(operand + i / 4 * (TILE_BYTES / 16) + i % 4 * 2)));
}

DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// The running softmax of a thread's two rows. `sum` covers its own columns.
struct Softmax {
  float level[2], sum[2];

  DEVICE void begin() { level[0] = level[1] = -3e38f, sum[0] = sum[1] = 0; }

  // Lifts the level to this step's highest score, and takes what was summed so far along.
  DEVICE void lift(const u32 (&s)[64], u32 (&o)[64]) {
    UNROLL for (int h = 0; h < 2; ++h) {
      float top = __uint_as_float(s[2 * h]);
      UNROLL for (int j = 1; j < 32; ++j) top = fmaxf(top, __uint_as_float(s[j / 2 * 4 + 2 * h + j % 2]));
      top = fmaxf(top, __shfl_xor_sync(WARP, top, 1));
      top = fmaxf(top, __shfl_xor_sync(WARP, top, 2));
      top = fmaxf(level[h], __fmul_rn(top, OCTAVES_PER_SCORE));
      const float carry = power_of_two(level[h] - top);
      level[h] = top, sum[h] *= carry;
      UNROLL for (int j = 0; j < 32; ++j) {
        u32& value = o[j / 2 * 4 + 2 * h + j % 2];
        value = __float_as_uint(__uint_as_float(value) * carry);
      }
    }
  }

  DEVICE void weigh(u32 (&weights)[32], const u32 (&s)[64], u32 (&o)[64], bool first) {
    float own[2];
    _Pragma("unroll 1") for (bool lifted = first;; lifted = true) {
      if (lifted) lift(s, o);
      UNROLL for (int i = 0; i < 32; ++i) {
        const auto weight = [&](int e) { return power_of_two(fmaf(__uint_as_float(s[2 * i + e]), OCTAVES_PER_SCORE, -level[i % 2])); };
        const float even = weight(0), odd = weight(1);
        weights[i] = pack(even, odd);
        own[i % 2] = i < 2 ? even + odd : own[i % 2] + (even + odd);
      }
      if (lifted || __all_sync(WARP, own[0] + own[1] < MAX_WEIGHT)) break;
    }
    sum[0] += own[0], sum[1] += own[1];
  }
};

// Among four neighbouring lanes, lane t's element j changes places with lane j's element t.
DEVICE void transpose(u32 (&a)[4]) {
  UNROLL for (int step = 1; step < 4; step *= 2)
    UNROLL for (int j = 0; j < 4; ++j) {
      if (j & step) continue;
      const bool upper = threadIdx.x & step;
      const u32 other = __shfl_xor_sync(WARP, upper ? a[j] : a[j + step], step);
      a[j] = upper ? other : a[j], a[j + step] = upper ? a[j + step] : other;
    }
}

// Normalizes and stores a thread's two rows, `row` and eight further, as runs of 16 channels.
DEVICE void finish(const Params& p, const Work& work, const u32 (&o)[64], const float (&sum)[2], u32 row) {
  const Writer writer(p.store);
  const bool has_keys = work.has_keys(p);
  UNROLL for (int h = 0; h < 2; ++h) {
    const u32 query = work.first_query + row + 8 * h;
    const float gain = __fdividef(1, lane_sum<4>(sum[h]));
    UNROLL for (int run = 0; run < 2; ++run) {
      Packed<16> out;
      UNROLL for (int half = 0; half < 2; ++half) {
        u32 pairs[4];
        UNROLL for (int j = 0; j < 4; ++j) {
          const u32* two = o + 4 * (8 * run + 2 * j + half) + 2 * h;
          pairs[j] = pack(__uint_as_float(two[0]) * gain, __uint_as_float(two[1]) * gain);
        }
        transpose(pairs);
        UNROLL for (int j = 0; j < 4; ++j) out.pair[4 * half + j] = has_keys ? pairs[j] : 0;
      }
      if (query < u32(p.queries))
        writer.write(work.batch * u32(p.queries) + query, work.head * 128 + 64 * run + threadIdx.x % 4 * 16, out);
    }
  }
}

DEVICE void consume(const Params& p, Shared shared) {
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32 - 4, 0);
  const Turn turn{warp / 4};
  u32 q[32], weights[32] = {}, o[64] = {};
  Softmax softmax = {};
  Ring<STAGES> ring;
  u32 set = 0, key = 0, keys = p.keys;
  if (turn.group) turn.pass();

  for (;; ring.advance()) {
    shared.full(ring.stage).wait(ring.lap);
    if (key == 0) take_queries(q, shared, warp);
    u32 scores[64];
    turn.take();
    mma_begin();
    issue_values(o, weights, shared.v(ring.stage));
    issue_scores(scores, q, shared.k(ring.stage));
    mma_commit();
    turn.pass();
    mma_wait<0>(o), mma_wait<0>(scores);
    release<CLUSTER>(shared.empty(ring.stage));

    if (key == 0) {  // that product was the last of the previous set of queries
      if (set) finish(p, Work(p, set - 1), o, softmax.sum, warp * 16 + lane / 4);
      if (!Work(p, set).exists) break;
      UNROLL for (int i = 0; i < 64; ++i) o[i] = 0;
      softmax.begin();
      if constexpr (KEY_LENGTHS) keys = Work(p, set).keys(p);
    }
    const int valid = int(keys) - int(key);
    if (valid < TILE) {
      UNROLL for (int i = 0; i < 64; ++i)
        if (i / 4 * 8 + i % 2 >= valid - int(lane % 4 * 2)) scores[i] = 0xff800000u;  // minus infinity
    }
    softmax.weigh(weights, scores, o, key == 0);
    key += TILE;
    if (valid <= TILE) ++set, key = 0;
  }
  if (!turn.group) turn.take();
}

extern "C" __global__ void __launch_bounds__(384, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
attention_16bit(const __grid_constant__ Params p) {
  const Shared shared;
  shared.set_up();
  if (threadIdx.x == 0) prefetch(p.q), prefetch(p.k), prefetch(p.v);
  await_predecessor();
  Writer(p.store).pad_rows();

  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x < 32 && elected()) produce(p, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(p, shared);
  }
  if constexpr (CLUSTER > 1) leave_cluster();
}
