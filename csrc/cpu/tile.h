// The register tile of every product. It works on words of 32 bits, each of which holds one or more terms of a sum.
// One operand is broadcast a word at a time, so it may lie in any layout. The other, the panel, is read in whole vectors.
#pragma once
#include "math.h"
#include "memory.h"

namespace restride {

// sums[r * pitch + c] = the sum over k of broadcast[r * row + k * step] * panel[k * stride + c], plus its old value if
// it is to `accumulate`. Meanwhile `upcoming` is prefetched, `pace` bytes for each k.
template <class Sum> struct Operands {
  Sum* sums;
  const i32 *broadcast, *panel;
  const char* upcoming;
  i64 pitch, row, step, stride, depth, pace;
  bool accumulate;
};

// What is fixed when a product is compiled. `Add` is a routine of the table in `_ir/tiles.py`, and takes the panel's word
// first if it is `Swapped`. A tile has R rows, and fetches `Lines` cache lines in each step.
template <auto Add, bool Swapped, int R, int Lines, bool UnitStep> struct Tiles {
  // V vectors wide. The rows from `rows` on repeat the last one, so `sums` must have room for them.
  template <int V, class Sum> static RS_OUTLINE void one(const Operands<Sum>& given, i64 rows) {
    using Vector = Vec<Sum>;
    Vector sums[R][V];
    const i32 *broadcast[R], *panel = given.panel;
    const char* upcoming = given.upcoming;
    const i64 step = UnitStep ? 1 : given.step, stride = given.stride, pace = given.pace, depth = given.depth;
    RS_UNROLL for (int r = 0; r < R; r++) {
      broadcast[r] = given.broadcast + smaller(r, rows - 1) * given.row;
      RS_UNROLL for (int v = 0; v < V; v++) sums[r][v] = Vector{};
    }
    _Pragma("GCC unroll 2") for (i64 k = 0, at = 0; k < depth; k++, at += step, panel += stride, upcoming += pace) {
      Vector line[V];
      RS_UNROLL for (int v = 0; v < V; v++) line[v] = read<Vector>(panel + v * W);
      RS_UNROLL for (int r = 0; r < R; r++) {
        const Vector word = (Vector)splat<i32>(read<i32>(broadcast[r] + at));
        RS_UNROLL for (int v = 0; v < V; v++) Swapped ? Add(sums[r][v], line[v], word) : Add(sums[r][v], word, line[v]);
      }
      RS_UNROLL for (int n = 0; n < Lines; n++) prefetch(upcoming + 64 * n);
    }
    Sum* place = given.sums;
    const i64 pitch = given.pitch;
    const bool accumulate = given.accumulate;
    RS_UNROLL for (int r = 0; r < R; r++, place += pitch)
      RS_UNROLL for (int v = 0; v < V; v++) write(place + v * W, accumulate ? read<Vector>(place + v * W) + sums[r][v] : sums[r][v]);
  }

  // Covers the vectors from `done` on, with the widest tiles first. Bit v of `Widths` is set if tiles of v vectors may be
  // needed. Each tile starts its prefetch `hop` bytes after the last.
  template <int Widths, int V, class Sum, class... Epilogue>
  static RS_INLINE void cover(Operands<Sum> at, i64 rows, i64 done, i64 vectors, i64 hop, Epilogue... epilogue) {
    if constexpr (Widths >> V & 1) {
      for (; done + V <= vectors; done += V, at.sums += V * W, at.panel += V * W) {
        Operands<Sum> tile = at;
        for (i64 left = rows; left > 0; left -= R) {
          if (!at.accumulate) (epilogue.fetch(rows - left, smaller(left, R), done * W, V * W), ...);
          one<V>(tile, left);
          tile.sums += R * at.pitch, tile.broadcast += R * at.row, tile.upcoming += hop;
        }
        at.upcoming = tile.upcoming;
      }
    }
    if constexpr (V > 1) cover<Widths, V - 1>(at, rows, done, vectors, hop, epilogue...);
  }
};

// Rows that the epilogue will read or write, one for each row of sums, with `itemsize` bytes for each column.
struct EpiloguePrefetch {
  const void* first;
  i64 row_bytes, itemsize;
  RS_INLINE void fetch(i64 row, i64 rows, i64 column, int columns) const {
    const char* at = (const char*)first + row * row_bytes + column * itemsize;
    for (; rows > 0; rows--, at += row_bytes)
      for (i64 byte = 0; byte < columns * itemsize; byte += 64) prefetch(at + byte);
  }
};

// What to prefetch during a block: `bytes` in one run, or with `row_bytes`, that many in each of a row for every k.
struct OperandPrefetch {
  const void* first;
  i64 bytes, row_bytes;
};

// A block of `rows` by `columns` sums. Strides count words. The prefetch is spread evenly over the tiles.
template <auto Add, bool Swapped, int R, int Widths, int Lines, bool UnitStep, class Sum, class... Epilogue>
RS_OUTLINE void multiply(Sum* sums, i64 pitch, bool accumulate, const void* broadcast, i64 row, i64 step, const void* panel, i64 stride,
                         i64 rows, i64 columns, i64 depth, OperandPrefetch next, Epilogue... epilogue) {
  constexpr int WIDEST = 31 - __builtin_clz(Widths);
  const i64 vectors = (columns + W - 1) / W, count = (rows + R - 1) / R * ((vectors + WIDEST - 1) / WIDEST);
  const i64 steps = larger(next.row_bytes ? count : count * depth, 1);
  const i64 share = next.bytes ? smaller((next.bytes + steps - 1) / steps, 64 * Lines) : 0;
  const i64 pace = next.row_bytes ? next.row_bytes : share, hop = next.row_bytes ? share : share * depth;
  const Operands<Sum> block{sums, (const i32*)broadcast, (const i32*)panel, (const char*)next.first, pitch, row, step, stride, depth, pace, accumulate};
  Tiles<Add, Swapped, R, Lines, UnitStep>::template cover<Widths, WIDEST>(block, rows, 0, vectors, hop, epilogue...);
}

}  // namespace restride
