// Quantizes each token with a scale of its own, for producers that never see a whole row.
//
// A block takes one row, and keeps it in registers between finding its maximum and storing it:
// each thread has CHUNKS runs of 16 columns. So the row is read once.
#include "store.cuh"

static_assert(TOKEN_SCALES && THREADS % 32 == 0);

struct Params {
  Rows<const u16> x;
  i64 tokens, width;
  Store store;
};

extern "C" __global__ void __launch_bounds__(THREADS) quantize_tokens(const __grid_constant__ Params p) {
  const u32 row = blockIdx.y * u32(p.tokens) + blockIdx.x, width = p.width;
  const auto column = [](int chunk) { return 16 * (chunk * THREADS + threadIdx.x); };
  const u16* source = p.x.row(blockIdx.y, blockIdx.x);
  await_predecessor();

  Packed<16> x[CHUNKS];
  UNROLL for (int c = 0; c < CHUNKS; ++c) x[c] = column(c) < width ? Packed<16>::load(source + column(c)) : Packed<16>{};
  const Writer writer = token_writer<THREADS / 32>(p.store, row, x);
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    if (column(c) < width) writer.write(row, column(c), x[c]);
    else writer.pad_columns(row, column(c));
  }
  writer.pad_rows();
}
