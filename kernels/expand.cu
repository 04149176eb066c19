// The expansion of expand.cuh as a kernel of its own. A block takes one piece.
#include "expand.cuh"

static_assert(sizeof(Expansion) == PARAMS_BYTES);

extern "C" __global__ void __launch_bounds__(256) expand(const __grid_constant__ Expansion p) {
  await_predecessor();
  expand_part<TO_E4M3, SCALED>(p, blockIdx.x, threadIdx.x / 32);
}
