// Hopper's asynchronous machinery: transaction barriers, bulk copies, clusters and warpgroup MMA.
#pragma once
#include "common.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

// True in one lane of a converged warp. The compiler knows it, and issues copies without a loop over lanes.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}" : "=r"(chosen));
  return chosen;
}

// An mbarrier, by its shared-memory address.
struct Barrier {
  u32 address;

  DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory"); }
  DEVICE void arrive_in(u32 block_rank) const {
    asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 " mbarrier.arrive.shared::cluster.b64 _, [remote];}" :: "r"(address), "r"(block_rank) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address), "r"(bytes) : "memory");
  }
  DEVICE bool passed(u32 parity) const {
    u32 done;
    asm volatile("{.reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done;}"
                 : "=r"(done) : "r"(address), "r"(parity) : "memory");
    return done;
  }
  DEVICE void wait(u32 parity) const {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 " @!done bra again;}" :: "r"(address), "r"(parity) : "memory");
  }
};

// Copies into shared memory that complete on a barrier. With BLOCKS > 1 the data lands at the same
// address, and signals the same barrier, in every block of the cluster.
template <int BLOCKS>
DEVICE void copy_box(u32 target, const TensorMap& map, u32 x, u32 y, u32 z, Barrier done) {
  if constexpr (BLOCKS == 1)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(target), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :: "r"(target), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address), "h"(u16((1 << BLOCKS) - 1))
                 : "memory");
}

template <int BLOCKS>
DEVICE void copy_bytes(u32 target, const void* source, u32 bytes, Barrier done) {
  if constexpr (BLOCKS == 1)
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(target), "l"(source), "r"(bytes), "r"(done.address) : "memory");
  else
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1], %2, [%3], %4;"
                 :: "r"(target), "l"(source), "r"(bytes), "r"(done.address), "h"(u16((1 << BLOCKS) - 1)) : "memory");
}

// Ends the set-up: after it, every block of the cluster has initialized its barriers.
template <int BLOCKS>
DEVICE void sync_cluster() {
  __syncthreads();
  if constexpr (BLOCKS > 1)
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A block must outlive the signals that its peers send it.
DEVICE void leave_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Orders this thread's shared accesses and barrier initializations before those of the copy engine and the MMA.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A position in a ring of SLOTS slots, and the parity of the lap.
template <int SLOTS>
struct Ring {
  u32 stage = 0, lap = 0;
  DEVICE void advance() {
    if (++stage == SLOTS) stage = 0, lap ^= 1;
  }
};

// A warp is done with a slot that every block of the cluster writes to.
template <int BLOCKS>
DEVICE void release(Barrier empty) {
  if (BLOCKS == 1 && threadIdx.x % 32 == 0) empty.arrive();
  if (BLOCKS > 1 && threadIdx.x % 32 < BLOCKS) empty.arrive_in(threadIdx.x % 32);
}

// An MMA operand whose rows are as long as their swizzle, by its address; adding 1 moves it 16 bytes.
DEVICE u32 operand_at(u32 address) { return 1 << 16 | (address & 0x3ffff) / 16; }

template <int ROW_BYTES = 128>
DEVICE u64 descriptor(u32 operand) {
  static_assert(ROW_BYTES == 128 || ROW_BYTES == 64);
  u64 both;  // the constant half: the swizzle, and the distance between groups of eight rows in units of 16 bytes
  if constexpr (ROW_BYTES == 128) asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(both) : "r"(operand));
  else asm("mov.b64 %0, {%1, 0x80000020};" : "=l"(both) : "r"(operand));
  return both;
}

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING groups are in flight.
template <int PENDING>
DEVICE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// The same, and keeps reads of `result` from moving above the wait.
template <int PENDING, int N>
DEVICE void mma_wait(u32 (&result)[N]) {
  mma_wait<PENDING>();
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(result[i]) :: "memory");
}

// Accumulators as asm operands. In a thread's array, element 4 i + 2 h + e is
// row (lane / 4 + 8 h) of its warp's 16, column 8 i + 2 (lane % 4) + e.
#define MMA_4(kind, d, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define MMA_16(kind, d, i) MMA_4(kind, d, i), MMA_4(kind, d, i + 4), MMA_4(kind, d, i + 8), MMA_4(kind, d, i + 12)
#define MMA_32(kind, d, i) MMA_16(kind, d, i), MMA_16(kind, d, i + 16)
#define MMA_64(kind, d) MMA_32(kind, d, 0), MMA_32(kind, d, 32)
// The operand list of an accumulator that is n columns wide.
#define SUMS_8 "%0, %1, %2, %3"
#define SUMS_16 SUMS_8 ", %4, %5, %6, %7"
#define SUMS_24 SUMS_16 ", %8, %9, %10, %11"
#define SUMS_32 SUMS_24 ", %12, %13, %14, %15"
#define SUMS_40 SUMS_32 ", %16, %17, %18, %19"
#define SUMS_48 SUMS_40 ", %20, %21, %22, %23"
#define SUMS_56 SUMS_48 ", %24, %25, %26, %27"
#define SUMS_64 SUMS_56 ", %28, %29, %30, %31"
#define SUMS_72 SUMS_64 ", %32, %33, %34, %35"
#define SUMS_80 SUMS_72 ", %36, %37, %38, %39"
#define SUMS_88 SUMS_80 ", %40, %41, %42, %43"
#define SUMS_96 SUMS_88 ", %44, %45, %46, %47"
#define SUMS_104 SUMS_96 ", %48, %49, %50, %51"
#define SUMS_112 SUMS_104 ", %52, %53, %54, %55"
#define SUMS_120 SUMS_112 ", %56, %57, %58, %59"
#define SUMS_128 SUMS_120 ", %60, %61, %62, %63"
#define SUMS_136 SUMS_128 ", %64, %65, %66, %67"
#define SUMS_144 SUMS_136 ", %68, %69, %70, %71"
#define SUMS_152 SUMS_144 ", %72, %73, %74, %75"
#define SUMS_160 SUMS_152 ", %76, %77, %78, %79"
#define SUMS_168 SUMS_160 ", %80, %81, %82, %83"
#define SUMS_176 SUMS_168 ", %84, %85, %86, %87"
#define SUMS_184 SUMS_176 ", %88, %89, %90, %91"
#define SUMS_192 SUMS_184 ", %92, %93, %94, %95"
