// One of AdaLN's rows: a row of `values` plus a row of `table`, added in FP32.
// FLOAT_MODULATION says that the values are FP32, and not in the model's dtype.
// With INDEXED, `values` has a few rows in place of one for each token, and `index` picks among them.
#pragma once
#include "common.cuh"

struct ModulationRow {
#if FLOAT_MODULATION
  Rows<const float> values;  // a stride is zero where samples, or tokens, share the row
#else
  Rows<const u16> values;
#endif
  const float* table;  // or null
#if INDEXED
  Rows<const u32> index;  // of a 64-bit index, the low half
  i64 choices;
  DEVICE u32 choice_of(u32 batch, u32 token) const { return *index.row(batch, token); }
  DEVICE bool has(u32 choice) const { return choice < choices; }
#else
  DEVICE u32 choice_of(u32, u32 token) const { return token; }
  DEVICE bool has(u32) const { return true; }
#endif

  template <int N>
  DEVICE void load(float (&v)[N], u32 batch, u32 choice, u32 column) const {
    if (!has(choice)) __trap();  // as PyTorch's indexing does
    float fixed[N] = {};
    load_values(v, values.row(batch, choice) + column);
    if (table) load_values(fixed, table + column);
    UNROLL for (int i = 0; i < N; ++i) v[i] += fixed[i];
  }
};
