// What the 8-bit and the 16-bit attention kernels share: shared memory, the order of the work, and the turns.
#pragma once
#include "hopper.cuh"

constexpr int TILE = 128, TILE_BYTES = TILE * 128;  // tokens; a tile of 128-byte rows
constexpr int STAGES = 3;

extern __shared__ __align__(1024) u8 memory[];

// A ring of stages, each two tiles of K and then V; a set of queries; and their barriers.
template <int STAGE_BYTES, int Q_BYTES>
struct Layout {
  static constexpr int Q_AT = STAGES * STAGE_BYTES, BARRIERS_AT = Q_AT + Q_BYTES;
  static_assert(BARRIERS_AT + 8 * (2 * STAGES + 1) <= SHARED_BYTES);

  u32 base = shared_address(memory);
  DEVICE u32 k(u32 stage) const { return base + stage * STAGE_BYTES; }
  DEVICE u32 v(u32 stage) const { return k(stage) + 2 * TILE_BYTES; }
  DEVICE u32 q() const { return base + Q_AT; }
  DEVICE Barrier full(u32 stage) const { return {base + BARRIERS_AT + 8 * stage}; }
  DEVICE Barrier empty(u32 stage) const { return full(STAGES + stage); }
  DEVICE Barrier q_empty() const { return full(2 * STAGES); }

  // Every thread calls it. It also publishes whatever they have written to shared memory.
  DEVICE void set_up() const {
    if (base % 1024) __trap();  // the swizzles assume it
    if (threadIdx.x < STAGES) full(threadIdx.x).init(1), empty(threadIdx.x).init(8 * CLUSTER);
    if (threadIdx.x == 0) q_empty().init(8);
    publish_shared();
    sync_cluster<CLUSTER>();
  }
};

// A block's n-th set of queries. Neighbouring blocks share a head, whose keys then stay in L2.
struct Work {
  u32 batch, head, plane, first_query;
  bool exists;

  template <typename Params>
  DEVICE Work(const Params& p, u32 n) {
    const u32 per_head = (u32(p.queries) + TILE * CLUSTER - 1) / (TILE * CLUSTER) * CLUSTER;
    const u32 index = blockIdx.x + n * gridDim.x;
    plane = index / per_head, first_query = index % per_head * TILE;
    batch = plane / u32(p.heads), head = plane % u32(p.heads);
    exists = batch < u32(p.batch);
  }

  // With KEY_LENGTHS a sample sees only its first keys. One that has none visits the first, and stores zeros.
  // That key may hold a NaN, so the zeros cannot come from a multiplication.
  template <typename Params>
  DEVICE u32 keys(const Params& p) const {
    return KEY_LENGTHS && exists ? min(max(p.key_lengths[batch], 1), int(p.keys)) : u32(p.keys);
  }
  template <typename Params>
  DEVICE bool has_keys(const Params& p) const { return !KEY_LENGTHS || p.key_lengths[batch] > 0; }
};

// The right to issue MMAs, which the two warpgroups hand back and forth through named barriers.
// Left to themselves they get in each other's way, and lose an eighth of the speed.
struct Turn {
  u32 group;
  DEVICE void take() const { asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory"); }
  DEVICE void pass() const { asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory"); }
};

// A warp's 16 rows of N / 16 swizzled tiles, as the MMA's A operand. Their place is then free for the next set.
template <int N, typename Shared>
DEVICE void take_queries(u32 (&q)[N], Shared shared, u32 warp) {
  const u32 lane = threadIdx.x % 32, row = shared.q() + (warp * 16 + lane % 16) * 128;
  UNROLL for (int i = 0; i < N / 4; ++i)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : MMA_4("=r", q, 4 * i)
                 : "r"(row + i / 4 * TILE_BYTES + ((i % 4 * 2 + lane / 16) ^ lane % 8) * 16) : "memory");
  publish_shared();  // a barrier alone does not order these reads before the copy engine's writes
  __syncwarp();
  release<1>(shared.q_empty());
}
