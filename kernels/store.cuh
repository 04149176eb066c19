// The end of every producer: 16 rounded values of one row go out in the forms chosen at compile time.
//
// DENSE writes them as they are. FORMAT adds E4M3 codes (1), or packed E2M1 codes with a swizzled
// block scale (2). Rows count over batch and tokens; columns count from the producer's first.
// The codes have one calibrated scale, or with TOKEN_SCALES each row gets its own from `token_writer`.
#pragma once
#include "formats.cuh"

constexpr int E4M3 = 1, NVFP4 = 2;

struct Store {
  u16* dense;
  u8* codes;
  u8* block_scales;
  float* scale;
  float factor;
  i64 rows;
  i64 dense_width, padded_width;  // of the whole operand
  i64 columns;                    // this producer's, with the operand's padding if it follows them
  i64 first_block;                // the pointers above include the column offset, but the scales cannot
};

struct Writer {
  const Store& to;
  Divisor by_scale;
  Nvfp4Quantizer nvfp4;

  DEVICE explicit Writer(const Store& store) : Writer(store, FORMAT && !TOKEN_SCALES ? store.factor * *store.scale : 1.0f) {}
  DEVICE Writer(const Store& store, float scale) : to(store), by_scale(scale), nvfp4(scale) {}

  DEVICE void write(u32 row, u32 column, const Packed<16>& x) const {
    if constexpr (DENSE) x.store(to.dense + u64(row) * u32(to.dense_width) + column);
    if constexpr (FORMAT == E4M3) {
      float v[16];
      x.to(v);
      UNROLL for (int i = 0; i < 16; ++i) v[i] = by_scale(v[i]);
      const auto four = [&](int i) { return encode_e4m3(v[i], v[i + 1], v[i + 2], v[i + 3]); };
      write_e4m3(row, column, make_uint4(four(0), four(4), four(8), four(12)));
    }
    if constexpr (FORMAT == NVFP4) write_nvfp4(row, column, nvfp4(x));
  }

  // Half a block, which only the unquantized form can take.
  DEVICE void write(u32 row, u32 column, const Packed<8>& x) const {
    x.store(to.dense + u64(row) * u32(to.dense_width) + column);
  }

  // For a thread whose column lies past the values: zeros, if that is the padding of K.
  DEVICE void pad_columns(u32 row, u32 column) const {
    if (column >= to.columns) return;
    if constexpr (FORMAT == E4M3) write_e4m3(row, column, uint4{});
    if constexpr (FORMAT == NVFP4) write_nvfp4(row, column, Nvfp4Block{});
  }

  // Zeros the scales of the rows that fill the last tile. Every thread of a 1-D block calls it once.
  DEVICE void pad_rows() const {
    if constexpr (FORMAT == NVFP4) {
      const u32 blocks = u32(to.columns) / 16, count = -u32(to.rows) % 128 * blocks;
      if (blockIdx.y) return;
      for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += u64(gridDim.x) * blockDim.x)
        *scale_of(u32(to.rows) + u32(i) / blocks, u32(i) % blocks) = 0;
    }
  }

 private:
  DEVICE u8* scale_of(u32 row, u32 block) const {
    return to.block_scales + swizzled(row, u32(to.first_block) + block, u32(to.padded_width) / 64);
  }
  DEVICE void write_e4m3(u32 row, u32 column, uint4 codes) const {
    *reinterpret_cast<uint4*>(to.codes + u64(row) * u32(to.padded_width) + column) = codes;
  }
  DEVICE void write_nvfp4(u32 row, u32 column, const Nvfp4Block& block) const {
    *reinterpret_cast<uint2*>(to.codes + u64(row) * (u32(to.padded_width) / 2) + column / 2) = block.codes;
    *scale_of(row, column / 16) = u8(block.scale);
  }
};

// The writer of a row that a block of WARPS warps holds in its threads' `x`, zeros where they have none.
// It stores the scale that maps the row's largest magnitude to the format's. All threads call this
// together, and a barrier has to come between two calls.
template <int WARPS, int N>
DEVICE Writer token_writer(const Store& to, u32 row, const Packed<16> (&x)[N]) {
  constexpr float SMALLEST_RANGE = 0x1p-64f, STEP = FORMAT == E4M3 ? 1.0f / 448 : 1.0f / (6 * 448);
  __shared__ u32 of_warp[WARPS];
  u32 largest = __float_as_uint(SMALLEST_RANGE);  // as integers, magnitudes keep their order and NaN is the largest
  UNROLL for (int c = 0; c < N; ++c) largest = max(largest, __float_as_uint(block_max(x[c])) & 0x7fffffff);
  largest = __reduce_max_sync(WARP, largest);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  const float scale = __uint_as_float(__reduce_max_sync(WARP, of_warp[min(threadIdx.x % 32, WARPS - 1)])) * STEP;
  if (threadIdx.x == 0) to.scale[row] = scale;
  return Writer(to, scale);
}
