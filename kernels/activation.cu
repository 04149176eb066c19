// A GEMM's epilogue as a kernel of its own, and with no option the plain quantizer:
//
//   y   = round(gelu_tanh(x))             GELU
//   y   = round(residual + y * gate)      RESIDUAL, GATE; the gate goes through SQUASH
//   out = round(y * smoothing)            SMOOTH
//
// A warp covers 512 columns of ROWS rows, 16 columns a thread, and loads them all before it computes.
#include "modulation.cuh"
#include "store.cuh"

constexpr int WARPS = 8, ROWS = 2;

struct Params {
  Rows<const u16> x, residual;
  ModulationRow gate;
  const float* smoothing;
  i64 tokens, width, strips;
  Store store;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) activation(const __grid_constant__ Params p) {
  const u32 batch = blockIdx.y, tokens = p.tokens;
  const u32 column = blockIdx.x % u32(p.strips) * 512 + threadIdx.x % 32 * 16;
  const u32 first = (blockIdx.x / u32(p.strips) * WARPS + threadIdx.x / 32) * ROWS;
  const bool active = column < p.width;
  await_predecessor();

  Packed<16> x[ROWS], residual[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) {
    if (!active || first + r >= tokens) break;
    x[r] = Packed<16>::load(p.x.row(batch, first + r) + column);
    if constexpr (RESIDUAL) residual[r] = Packed<16>::load(p.residual.row(batch, first + r) + column);
  }
  const Writer writer(p.store);
  float gate[16] = {};

  UNROLL for (int r = 0; r < ROWS; ++r) {
    if (first + r >= tokens) break;
    const u32 row = batch * tokens + first + r;
    if (!active) {
      writer.pad_columns(row, column);
      continue;
    }
    float v[16], other[16];
    x[r].to(v);
    if constexpr (GELU) UNROLL for (int i = 0; i < 16; ++i) v[i] = gelu_tanh(v[i]);
    if constexpr (RESIDUAL) {
      if constexpr (GELU) round_values(v);
      if (GATE && (r == 0 || p.gate.values.token_stride)) {
        p.gate.load(gate, batch, p.gate.choice_of(batch, first + r), column);
        squash<SQUASH>(gate);
      }
      residual[r].to(other);
      UNROLL for (int i = 0; i < 16; ++i) v[i] = other[i] + (GATE ? __fmul_rn(v[i], gate[i]) : v[i]);
    }
    if constexpr (SMOOTH) {
      if constexpr (GELU || RESIDUAL) round_values(v);
      load_values(other, p.smoothing + column);
      UNROLL for (int i = 0; i < 16; ++i) v[i] *= other[i];
    }
    writer.write(row, column, GELU || RESIDUAL || SMOOTH ? Packed<16>::from(v) : x[r]);
  }
  writer.pad_rows();
}
