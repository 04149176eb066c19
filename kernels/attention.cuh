// What the 8-bit and the 16-bit attention kernels share: the order of the work, and their warpgroups' turns.
#pragma once
#include "hopper.cuh"

constexpr int TILE = 128, TILE_BYTES = TILE * 128;  // tokens; a tile of 128-byte rows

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
};

// The right to issue MMAs, which the two warpgroups hand back and forth through named barriers.
// Left to themselves they get in each other's way, and lose an eighth of the speed.
struct Turn {
  u32 group;
  DEVICE void take() const { asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory"); }
  DEVICE void pass() const { asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory"); }
};

// A warp's 16 rows of N / 16 swizzled tiles, as the MMA's A operand.
template <int N>
DEVICE void load_queries(u32 (&q)[N], u32 tiles, u32 warp) {
  const u32 lane = threadIdx.x % 32, row = tiles + (warp * 16 + lane % 16) * 128;
  UNROLL for (int i = 0; i < N / 4; ++i)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : MMA_4("=r", q, 4 * i)
                 : "r"(row + i / 4 * TILE_BYTES + ((i % 4 * 2 + lane / 16) ^ lane % 8) * 16) : "memory");
}
