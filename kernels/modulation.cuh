// One of AdaLN's rows: a row of `values` plus a row of `table`, added in FP32.
// FLOAT_MODULATION says that the values are FP32, and not in the model's dtype.
#pragma once
#include "common.cuh"

struct ModulationRow {
#if FLOAT_MODULATION
  Rows<const float> values;  // a stride is zero where samples, or tokens, share the row
#else
  Rows<const u16> values;
#endif
  const float* table;  // or null

  template <int N>
  DEVICE void load(float (&v)[N], u32 batch, u32 token, u32 column) const {
    float fixed[N] = {};
    load_values(v, values.row(batch, token) + column);
    if (table) load_values(fixed, table + column);
    UNROLL for (int i = 0; i < N; ++i) v[i] += fixed[i];
  }
};
