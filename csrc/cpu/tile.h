// The register tile of every product. One operand is broadcast an element at a time, so it may lie in any layout.
// The other, the panel, is read in whole vectors.
#pragma once
#include "math.h"
#include "memory.h"

namespace restride {

// sums[r * pitch + c] = the sum over k of lying[r * row + k * step] * panel[k * stride + c], plus its old value if `adds`.
// Meanwhile `soon` is prefetched, `pace` bytes for each k.
struct Operands {
  f32* sums;
  const f32 *lying, *panel;
  const char* soon;
  i64 pitch, row, step, stride, depth, pace;
  bool adds;
};

// R rows of V vectors. Those from `rows` on repeat the last one, so `sums` must have room for them.
template <int R, int V, bool UnitStep> RS_OUTLINE void register_tile(const Operands& given, i64 rows) {
  F32 sums[R][V];
  const f32 *lying[R], *panel = given.panel;
  const char* soon = given.soon;
  const i64 step = UnitStep ? 1 : given.step, stride = given.stride, pace = given.pace, depth = given.depth;
  RS_UNROLL for (int r = 0; r < R; r++) {
    lying[r] = given.lying + smaller(r, rows - 1) * given.row;
    RS_UNROLL for (int v = 0; v < V; v++) sums[r][v] = F32{};
  }
  _Pragma("GCC unroll 2") for (i64 k = 0, at = 0; k < depth; k++, at += step, panel += stride, soon += pace) {
    F32 line[V];
    RS_UNROLL for (int v = 0; v < V; v++) line[v] = read<F32>(panel + v * W);
    RS_UNROLL for (int r = 0; r < R; r++) {
      const F32 element = splat<f32>(lying[r][at]);
      RS_UNROLL for (int v = 0; v < V; v++) isa::add_product(sums[r][v], element, line[v]);
    }
    prefetch(soon);
  }
  f32* place = given.sums;
  const i64 pitch = given.pitch;
  const bool adds = given.adds;
  RS_UNROLL for (int r = 0; r < R; r++, place += pitch)
    RS_UNROLL for (int v = 0; v < V; v++) write(place + v * W, adds ? read<F32>(place + v * W) + sums[r][v] : sums[r][v]);
}

// Rows that the epilogue will read or write, one for each row of sums, with `itemsize` bytes for each column.
struct Later {
  const void* first;
  i64 row_bytes, itemsize;
  RS_INLINE void fetch(i64 row, i64 rows, i64 column, int columns) const {
    const char* at = (const char*)first + row * row_bytes + column * itemsize;
    for (; rows > 0; rows--, at += row_bytes)
      for (i64 byte = 0; byte < columns * itemsize; byte += 64) prefetch(at + byte);
  }
};

// What to prefetch during a block: `bytes` in one run, or with `row_bytes`, that many in each of a row for every k.
struct Soon {
  const void* first;
  i64 bytes, row_bytes;
};

// Covers `vectors` with the widest tiles first. Bit v of `Widths` is set if tiles of v vectors may be needed.
template <int R, int Widths, bool UnitStep, int V, class... L>
RS_INLINE void tiles(Operands at, i64 rows, i64 done, i64 vectors, i64 hop, L... later) {
  if constexpr (Widths >> V & 1) {
    for (; done + V <= vectors; done += V, at.sums += V * W, at.panel += V * W) {
      Operands tile = at;
      for (i64 left = rows; left > 0; left -= R) {
        if (!at.adds) (later.fetch(rows - left, smaller(left, R), done * W, V * W), ...);
        register_tile<R, V, UnitStep>(tile, left);
        tile.sums += R * at.pitch, tile.lying += R * at.row, tile.soon += hop;
      }
      at.soon = tile.soon;
    }
  }
  if constexpr (V > 1) tiles<R, Widths, UnitStep, V - 1>(at, rows, done, vectors, hop, later...);
}

// A block of `rows` by `columns` sums. The prefetch is spread evenly over its tiles.
template <int R, int Widths, bool UnitStep, class... L>
RS_OUTLINE void multiply(f32* sums, i64 pitch, bool adds, const f32* lying, i64 row, i64 step, const f32* panel, i64 stride,
                         i64 rows, i64 columns, i64 depth, Soon soon, L... later) {
  constexpr int WIDEST = 31 - __builtin_clz(Widths);
  const i64 vectors = (columns + W - 1) / W, count = (rows + R - 1) / R * ((vectors + WIDEST - 1) / WIDEST);
  const i64 steps = larger(soon.row_bytes ? count : count * depth, 1);
  const i64 share = soon.bytes ? smaller((soon.bytes + steps - 1) / steps, 64) : 0, pace = soon.row_bytes ? soon.row_bytes : share;
  const Operands block{sums, lying, panel, (const char*)soon.first, pitch, row, step, stride, depth, pace, adds};
  tiles<R, Widths, UnitStep, WIDEST>(block, rows, 0, vectors, soon.row_bytes ? share : share * depth, later...);
}

}  // namespace restride
