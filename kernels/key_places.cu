// Where each key goes so that the kept ones come first, in their order, and how many those are.
// Attention then needs only that count in place of the mask. Keys past the mask's end are kept.
//
// A block takes one sample, and each thread a run of neighbouring keys.
#include "common.cuh"

constexpr int THREADS = 1024;

struct Params {
  Rows<const u8> kept;
  i64 masked, keys;
  u32 *places, *lengths;
};

// The sum over this lane and those before it.
DEVICE u32 running_sum(u32 value) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const u32 earlier = __shfl_up_sync(WARP, value, step);
    if (threadIdx.x % 32 >= step) value += earlier;
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS) key_places(const __grid_constant__ Params p) {
  __shared__ u32 of_warp[THREADS / 32];
  const u32 batch = blockIdx.x, keys = p.keys, run = (keys + THREADS - 1) / THREADS;
  const u32 start = min(threadIdx.x * run, keys), stop = min(start + run, keys);
  const auto is_kept = [&](u32 key) { return key >= p.masked || *p.kept.row(batch, key); };
  await_predecessor();

  u32 own = 0;
  for (u32 key = start; key < stop; ++key) own += is_kept(key);
  const u32 in_warp = running_sum(own);
  if (threadIdx.x % 32 == 31) of_warp[threadIdx.x / 32] = in_warp;
  __syncthreads();
  const u32 warp_total = of_warp[threadIdx.x % 32], by_warp = running_sum(warp_total);
  const u32 length = __shfl_sync(WARP, by_warp, 31);

  u32 kept = __shfl_sync(WARP, by_warp - warp_total, threadIdx.x / 32) + in_warp - own;  // before this key
  for (u32 key = start; key < stop; ++key) p.places[u64(batch) * keys + key] = is_kept(key) ? kept++ : length + key - kept;
  if (threadIdx.x == 0) p.lengths[batch] = length;
}
