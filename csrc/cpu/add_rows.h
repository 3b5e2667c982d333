// The sum of rows that indices choose, kept in registers.
#pragma once
#include "math.h"
#include "memory.h"

namespace restride {

// Rows lie `pitch` apart. `factors` is null for a plain sum.
template <class S, class T> struct ChosenRows {
  const T* table;
  i64 pitch;
  const i64* rows;
  const S* factors;
  i64 count;
};

// For as many vectors of columns as `width` needs, up to `Vectors`. It stores whole vectors.
template <int Vectors, class S, class T> RS_INLINE void add_columns(S* sums, ChosenRows<S, T> chosen, i64 width) {
  if constexpr (Vectors > 1)
    if (width <= (Vectors - 1) * W) return add_columns<Vectors - 1>(sums, chosen, width);
  // The last of several vectors overlaps the one before, which is faster than a partial load.
  const auto column = [=](int v) { return v == 0 || v < Vectors - 1 ? v * W : width - W; };
  Vec<S> totals[Vectors] = {};
  for (i64 n = 0; n < chosen.count; n++) {
    const T* row = chosen.table + chosen.rows[n] * chosen.pitch;
    RS_UNROLL for (int v = 0; v < Vectors; v++) {
      const Vec<S> term = Vectors > 1 ? load(row + column(v), All{}) : load(row, smaller(width, W));
      if (!chosen.factors) totals[v] = v_add(totals[v], term);
      else if constexpr (same<S, f32>) totals[v] = mad(term, load_one(chosen.factors + n), totals[v]);
      else totals[v] = v_add(totals[v], v_mul(term, load_one(chosen.factors + n)));
    }
  }
  RS_UNROLL for (int v = 0; v < Vectors; v++) store(sums + column(v), totals[v], All{});
}

template <int Vectors, class S, class T>
RS_INLINE void add_rows(S* sums, const T* table, i64 pitch, const i64* rows, i64 count, i64 width, const S* factors = nullptr) {
  add_columns<Vectors>(sums, ChosenRows<S, T>{table, pitch, rows, factors, count}, width);
}

}  // namespace restride
