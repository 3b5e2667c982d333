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

template <class Start, class Scale> struct Groups {
  i64 count;
  Start start;
  Scale scale;
  RS_INLINE Groups moved(i64 rows, i64 columns) const { return {count, start.moved(rows, columns), scale.moved(rows, columns)}; }
};
template <class Start, class Scale> Groups(i64, Start, Scale) -> Groups<Start, Scale>;

// A sum that is one group, and is not scaled.
struct Ungrouped {
  static constexpr i64 count = 1;
  RS_INLINE Ungrouped moved(i64, i64) const { return {}; }
};

}  // namespace restride
