// The expansion of expand.cuh as a kernel of its own. A block takes one piece.
#include "expand.cuh"

using Params = Expansion;

extern "C" __global__ void __launch_bounds__(256) expand(const __grid_constant__ Params p) {
  await_predecessor();
  expand_part<TO_E4M3, SCALED>(p, blockIdx.x, threadIdx.x / 32);
}
