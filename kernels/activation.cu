// The elementwise producer, and with no option the standalone quantizer:
//
//   out = round(round(gelu_tanh(round(x + addend))) * smoothing)     ADD, GELU, SMOOTH
//
// A warp covers 512 columns of ROWS rows, 16 columns a thread, and loads them all before it computes.
#include "store.cuh"

constexpr int WARPS = 8, ROWS = 2;

struct Params {
  Rows<const u16> x, addend;
  const float* smoothing;
  i64 tokens, width, strips;
  Store store;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ void __launch_bounds__(32 * WARPS) activation(const __grid_constant__ Params p) {
  const u32 batch = blockIdx.y, tokens = p.tokens;
  const u32 column = blockIdx.x % u32(p.strips) * 512 + threadIdx.x % 32 * 16;
  const u32 first = (blockIdx.x / u32(p.strips) * WARPS + threadIdx.x / 32) * ROWS;
  const bool active = column < p.width;
  await_predecessor();

  Packed<16> x[ROWS], addend[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) {
    if (!active || first + r >= tokens) break;
    x[r] = Packed<16>::load(p.x.row(batch, first + r) + column);
    if constexpr (ADD) addend[r] = Packed<16>::load(p.addend.row(batch, first + r) + column);
  }
  const Writer writer(p.store);

  UNROLL for (int r = 0; r < ROWS; ++r) {
    if (first + r >= tokens) break;
    const u32 row = batch * tokens + first + r;
    if (!active) {
      writer.pad_columns(row, column);
      continue;
    }
    float v[16], other[16];
    x[r].to(v);
    if constexpr (ADD) {
      addend[r].to(other);
      UNROLL for (int i = 0; i < 16; ++i) v[i] += other[i];
    }
    if constexpr (GELU) {
      if constexpr (ADD) round_values(v);
      UNROLL for (int i = 0; i < 16; ++i) v[i] = gelu_tanh(v[i]);
    }
    if constexpr (SMOOTH) {
      if constexpr (ADD || GELU) round_values(v);
      load_values(other, p.smoothing + column);
      UNROLL for (int i = 0; i < 16; ++i) v[i] *= other[i];
    }
    writer.write(row, column, ADD || GELU || SMOOTH ? Packed<16>::from(v) : x[r]);
  }
  writer.pad_rows();
}
