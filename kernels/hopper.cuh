// Hopper's asynchronous machinery: transaction barriers, bulk copies, clusters and warpgroup MMA.
#pragma once
#include "common.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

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

// A barrier over all threads of the cluster.
template <int BLOCKS>
DEVICE void sync_cluster() {
  if constexpr (BLOCKS == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Makes barrier initializations and ordinary shared stores visible to the copy engine and the MMA.
DEVICE void publish_shared() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// An MMA operand of 128-byte rows in the 128-byte swizzle, from byte `address` of its first row on.
DEVICE u64 operand_at(u32 address) {
  return u64(0x40000000u | 1024 / 16) << 32 | (1 << 16 | (address & 0x3ffff) / 16);
}

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING groups are in flight, and keeps reads of `result` from moving above.
template <int PENDING, int N>
DEVICE void mma_wait(u32 (&result)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(result[i]) :: "memory");
}

// Accumulators as asm operands. In a thread's array, element 4 i + 2 h + e is
// row (lane / 4 + 8 h) of its warp's 16, column 8 i + 2 (lane % 4) + e.
#define MMA_4(kind, d, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define MMA_16(kind, d, i) MMA_4(kind, d, i), MMA_4(kind, d, i + 4), MMA_4(kind, d, i + 8), MMA_4(kind, d, i + 12)
#define MMA_64(kind, d) MMA_16(kind, d, 0), MMA_16(kind, d, 16), MMA_16(kind, d, 32), MMA_16(kind, d, 48)
#define MMA_FIRST_64                                                                                     \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
  "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, " \
  "%42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
