// The register tile of every product. It works on words of 32 bits, each of which holds one or more terms of a sum.
// One operand is broadcast a word at a time, so it may lie in any layout. The other, the panel, is read in whole vectors.
#pragma once
#include "groups.h"
#include "math.h"

namespace restride {

// sums[r * pitch + c] = the sum over k of broadcast[r * row + k * step] * panel[k * stride + c], plus its old value if
// it is to `accumulate`. Each of the `groups` has `depth` steps. Meanwhile `upcoming` is prefetched, `pace` bytes a step,
// unless it starts past `last`.
template <class Sum, class G> struct Operands {
  Sum* sums;
  const i32 *broadcast, *panel;
  const char *upcoming, *last;
  i64 pitch, row, step, stride, depth, pace;
  bool accumulate;
  G groups;
};

// How the words of a step meet the routine: the broadcast one first, the panel's first, or with two broadcast words
// first, for the low and the high nibbles of the panel's.
enum WordOrder { BROADCAST_FIRST, PANEL_FIRST, NIBBLES };

// What is fixed when a product is compiled. `Add` is a routine of the table in `_ir/tiles.py`. A tile has R rows, and
// fetches `Lines` cache lines in each step. With `UnitStep`, the broadcast words of a row follow each other.
template <auto Add, WordOrder order, int R, int Lines, bool UnitStep> struct Tiles {
  static constexpr int PARTS = order == NIBBLES ? 2 : 1;

  template <int V, class Vector> static RS_INLINE void step(Vector (&sums)[R][V], const i32* const (&broadcast)[R], i64 at, const i32* panel) {
    RS_UNROLL for (int part = 0; part < PARTS; part++) {
      Vector line[V];
      RS_UNROLL for (int v = 0; v < V; v++) {
        const U32 words = read<U32>(panel + v * W);
        line[v] = (Vector)(order == NIBBLES ? words >> 4 * part & 0x0f0f0f0f : words);
      }
      RS_UNROLL for (int r = 0; r < R; r++) {
        const Vector word = (Vector)splat<i32>(read<i32>(broadcast[r] + at + part));
        RS_UNROLL for (int v = 0; v < V; v++) order == PANEL_FIRST ? Add(sums[r][v], line[v], word) : Add(sums[r][v], word, line[v]);
      }
    }
  }

  // V vectors wide. The rows from `rows` on repeat the last one, so `sums` must have room for them.
  template <int V, class Sum, class G> static RS_OUTLINE void one(const Operands<Sum, G>& given, i64 rows) {
    constexpr bool GROUPED = G::IS_SCALED;
    using Vector = Vec<typename Either<GROUPED, i32, Sum>::type>;
    const i32 *broadcast[R], *panel = given.panel;
    const char* upcoming = given.upcoming;
    const i64 hop = UnitStep ? PARTS : given.step, stride = given.stride, depth = given.depth, pitch = given.pitch;
    const i64 pace = upcoming > given.last ? 0 : given.pace;
    const G groups = given.groups;
    groups.find(broadcast, given.broadcast, given.row, rows);
    for (i64 g = 0, at = 0; g < groups.count; g++) {
      Vector sums[R][V];
      RS_UNROLL for (int r = 0; r < R; r++)
        RS_UNROLL for (int v = 0; v < V; v++)
          if constexpr (GROUPED) sums[r][v] = groups.start.at(smaller(r, rows - 1), v, g);
          else sums[r][v] = Vector{};
      for (i64 run = 0; run < groups.runs; run++, at += groups.gap) {
        _Pragma("GCC unroll 2") for (i64 k = 0; k < depth; k++, at += hop, panel += stride, upcoming += pace) {
          step(sums, broadcast, at, panel);
          RS_UNROLL for (int n = 0; n < Lines; n++) prefetch(upcoming + 64 * n);
        }
      }
      // The totals stay in the first cache, and leave the registers to the sums.
      Sum* place = given.sums;
      const bool accumulate = given.accumulate || g;
      RS_UNROLL for (int r = 0; r < R; r++, place += pitch)
        RS_UNROLL for (int v = 0; v < V; v++) {
          Sum* total = place + v * W;
          if constexpr (GROUPED) {
            const F32 sum = convert<f32>(sums[r][v]), scale = groups.scale.at(smaller(r, rows - 1), v, g);
            write(total, accumulate ? mad(sum, scale, read<F32>(total)) : sum * scale);
          } else {
            write(total, accumulate ? read<Vector>(total) + sums[r][v] : sums[r][v]);
          }
        }
    }
  }

  // Covers the vectors from `done` on, with the widest tiles first. Bit v of `Widths` is set if tiles of v vectors may be
  // needed. Each tile starts its prefetch `hop` bytes after the last.
  template <int Widths, int V, class Sum, class G, class... Epilogue>
  static RS_INLINE void cover(Operands<Sum, G> at, i64 rows, i64 done, i64 vectors, i64 hop, Epilogue... epilogue) {
    if constexpr (Widths >> V & 1) {
      for (; done + V <= vectors; done += V, at.sums += V * W, at.panel += V * W, at.groups = at.groups.moved(0, V * W)) {
        Operands<Sum, G> tile = at;
        for (i64 left = rows; left > 0; left -= R) {
          if (!at.accumulate) (epilogue.fetch(rows - left, smaller(left, R), done * W, V * W), ...);
          one<V>(tile, left);
          tile.sums += R * at.pitch, tile.broadcast += R * at.row, tile.upcoming += hop, tile.groups = tile.groups.moved(R, 0);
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

// A block of `rows` by `columns` sums. Strides count words. A run's prefetch is spread evenly over the tiles.
// Of rows, each tile fetches the next line until none is left, since fetching a line again can evict the operands.
template <auto Add, WordOrder order, int R, int Widths, int Lines, bool UnitStep, class Sum, class G, class... Epilogue>
RS_OUTLINE void multiply(Sum* sums, i64 pitch, bool accumulate, const void* broadcast, i64 row, i64 step, const void* panel, i64 stride,
                         i64 rows, i64 columns, i64 depth, G groups, OperandPrefetch next, Epilogue... epilogue) {
  constexpr int WIDEST = 31 - __builtin_clz(Widths);
  const i64 vectors = (columns + W - 1) / W, count = (rows + R - 1) / R * ((vectors + WIDEST - 1) / WIDEST);
  const i64 terms = depth * groups.count * groups.runs, steps = larger(count * terms, 1);
  const i64 share = next.bytes ? smaller((next.bytes + steps - 1) / steps, 64 * Lines) : 0;
  const i64 pace = next.row_bytes ? next.row_bytes : share, hop = next.row_bytes ? 64 : share * terms;
  const char *first = (const char*)next.first, *last = first + next.bytes + 62;  // A run may start at a line's end.
  const Operands<Sum, G> block{sums, (const i32*)broadcast, (const i32*)panel, first, last,
                               pitch, row, step, stride, depth, pace, accumulate, groups};
  Tiles<Add, order, R, Lines, UnitStep>::template cover<Widths, WIDEST>(block, rows, 0, vectors, hop, epilogue...);
}

}  // namespace restride
