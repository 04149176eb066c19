// One tensor gates another, and the result is stored:
//
//   out = round(round(squash(gate)) * x)     SQUASH: SiLU for SwiGLU, or the sigmoid
//
// Each input comes in runs of 64 columns that start `run_stride` apart: 64 in a tensor of its own, and
// 128 where the two take turns. A block takes one row, and each thread CHUNKS runs of 16 columns, so
// that with TOKEN_SCALES the row is still in registers when its maximum is known.
#include "store.cuh"

static_assert(THREADS % 32 == 0);

struct Params {
  Rows<const u16> gate, x;
  i64 tokens, width, run_stride;
  Store store;
};

extern "C" __global__ void __launch_bounds__(THREADS) gated(const __grid_constant__ Params p) {
  const u32 batch = blockIdx.y, token = blockIdx.x, row = batch * u32(p.tokens) + token, width = p.width;
  const auto column = [](int chunk) { return 16 * (chunk * THREADS + threadIdx.x); };
  await_predecessor();

  Packed<16> y[CHUNKS] = {}, x[CHUNKS] = {};
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    if (column(c) >= width) continue;
    const u32 at = column(c) / 64 * u32(p.run_stride) + column(c) % 64;
    y[c] = Packed<16>::load(p.gate.row(batch, token) + at), x[c] = Packed<16>::load(p.x.row(batch, token) + at);
  }
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    float v[16];
    y[c].to(v);
    apply_gate<SQUASH>(v, x[c]);
    y[c] = Packed<16>::from(v);
  }
  const Writer writer = TOKEN_SCALES ? token_writer<THREADS / 32>(p.store, row, y) : Writer(p.store);
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    if (column(c) < width) writer.write(row, column(c), y[c]);
    else writer.pad_columns(row, column(c));
  }
  writer.pad_rows();
}
