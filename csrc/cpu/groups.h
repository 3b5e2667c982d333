// A sum in groups: each group's integer sum has a start of its own, and is scaled as it joins the float total.
#pragma once
#include "memory.h"

namespace restride {

// Tables with a value for each group, and for each row or each column of a tile. `moved` is the table of another tile.
template <class T> struct ByRow {
  const T* first;
  i64 row, group;
  RS_INLINE Vec<T> at(i64 r, int, i64 g) const { return load_one(first + r * row + g * group); }
  RS_INLINE ByRow moved(i64 rows, i64) const { return {first + rows * row, row, group}; }
};
template <class T> struct ByColumn {
  const T* first;
  i64 group;
  RS_INLINE Vec<T> at(i64, int v, i64 g) const { return load(first + v * W + g * group, All{}); }
  RS_INLINE ByColumn moved(i64, i64 columns) const { return {first + columns, group}; }
};
struct Zeros {
  RS_INLINE I32 at(i64, int, i64) const { return I32{}; }
  RS_INLINE Zeros moved(i64, i64) const { return {}; }
};
template <class T> ByRow(const T*, i64, i64) -> ByRow<T>;
template <class T> ByColumn(const T*, i64) -> ByColumn<T>;

// How a tile finds its broadcast words: rows are evenly spaced, and each has one run of them.
struct EvenRows {
  static constexpr i64 runs = 1, gap = 0;
  template <int R> static RS_INLINE void find(const i32* (&starts)[R], const i32* first, i64 row, i64 rows) {
    RS_UNROLL for (int r = 0; r < R; r++) starts[r] = first + smaller(r, rows - 1) * row;
  }
};

template <class Start, class Scale> struct Groups : EvenRows {
  static constexpr bool IS_SCALED = true;
  RS_INLINE Groups(i64 count, Start start, Scale scale) : count(count), start(start), scale(scale) {}
  i64 count;
  Start start;
  Scale scale;
  RS_INLINE Groups moved(i64 rows, i64 columns) const { return {count, start.moved(rows, columns), scale.moved(rows, columns)}; }
};

// A sum that is one group, and is not scaled.
struct Ungrouped : EvenRows {
  static constexpr bool IS_SCALED = false;
  static constexpr i64 count = 1;
  RS_INLINE Ungrouped moved(i64, i64) const { return {}; }
};

// The same over a convolution's pixels. A row has `runs` of words with a `gap` after each, and `skip` words lie between
// one line of `length` rows and the next. The tile's first row is at `column` of a line, past `skipped` such words.
struct Windowed {
  static constexpr bool IS_SCALED = false;
  static constexpr i64 count = 1;
  i64 runs, gap, length, skip, column = 0, skipped = 0;
  template <int R> RS_INLINE void find(const i32* (&starts)[R], const i32* first, i64 row, i64 rows) const {
    i64 left = length - column;
    starts[0] = first + skipped;
    RS_UNROLL for (int r = 1; r < R; r++) {
      const bool ends_line = !--left;
      starts[r] = starts[r - 1] + (r < rows ? row + (ends_line ? skip : 0) : 0);
      if (ends_line) left = length;
    }
  }
  RS_INLINE Windowed moved(i64 rows, i64) const {
    Windowed next = *this;
    for (next.column += rows; next.column >= length; next.column -= length) next.skipped += skip;
    return next;
  }
};

}  // namespace restride
