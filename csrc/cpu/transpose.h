// Transposing a block into a local tile, for elements of any size.
#pragma once
#include "memory.h"

#pragma GCC visibility push(hidden)
namespace restride {

// Interleaves the low or high halves of each 16 bytes, which every instruction set does cheaply.
template <int High, class V, int... I> RS_INLINE V zip_within(V a, V b, Seq<I...>) {
  constexpr int N = sizeof...(I), E = 16 / sizeof(a[0]);
  return shuffle<(I / E * E + High * E / 2 + I % E / 2 + I % 2 * N)...>(a, b);
}

template <int E, int Pitch, class B, class V, int... Part> RS_INLINE void store_pieces(B* tile, V v, Seq<Part...>) {
  (write(tile + Part * E * Pitch, piece<Part, E>(v)), ...);
}

// E source rows at a time are transposed within each 16 bytes, and those pieces go to their places in the tile.
template <int Pitch, class B, class V, int E> RS_INLINE void transpose_strip(B* tile, V (&a)[E]) {
  RS_UNROLL for (int round = 1; round < E; round *= 2) {
    V b[E];
    RS_UNROLL for (int k = 0; k < E / 2; k++) {
      b[2 * k] = zip_within<0>(a[k], a[k + E / 2], CountTo<lanes_of<V>>{});
      b[2 * k + 1] = zip_within<1>(a[k], a[k + E / 2], CountTo<lanes_of<V>>{});
    }
    RS_UNROLL for (int k = 0; k < E; k++) a[k] = b[k];
  }
  RS_UNROLL for (int k = 0; k < E; k++) store_pieces<E, Pitch>(tile + k * Pitch, a[k], CountTo<RS_BYTES / 16>{});
}

template <int Pitch, class B> RS_OUTLINE void transpose_bits(B* tile, const B* source, i64 stride, i64 rows, i64 columns) {
  constexpr int E = 16 / sizeof(B), N = RS_BYTES / sizeof(B);
  using V = Raw<B, N>;
  for (i64 column = 0; column < columns; column += E) {
    const B* from[E];
    RS_UNROLL for (int k = 0; k < E; k++) from[k] = source + (column + k < columns ? column + k : column) * stride;
    V a[E];
    i64 row = 0;
    for (; row + N <= rows; row += N) {
      RS_UNROLL for (int k = 0; k < E; k++) a[k] = read<V>(from[k] + row);
      transpose_strip<Pitch>(tile + row * Pitch + column, a);
    }
    if (row < rows) {
      RS_UNROLL for (int k = 0; k < E; k++) a[k] = read_part<V>(from[k] + row, (rows - row) * sizeof(B));
      transpose_strip<Pitch>(tile + row * Pitch + column, a);
    }
  }
}

// tile[row * Pitch + column] = source[row + column * stride]. The tile is padded to 64 bytes both ways.
template <int Pitch, class T> RS_INLINE void transpose(T* tile, const T* source, i64 stride, i64 rows, i64 columns) {
  using B = typename IntOf<sizeof(T)>::type;
  transpose_bits<Pitch>((B*)tile, (const B*)source, stride, rows, columns);
}

}  // namespace restride
#pragma GCC visibility pop
