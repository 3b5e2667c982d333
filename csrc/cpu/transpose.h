// Transposing a tile of W x W elements in registers, for elements of any size.
#pragma once
#include "memory.h"

#pragma GCC visibility push(hidden)
namespace restride {

// Interleaves the low or high halves of each block of E lanes.
template <int E, int High, class V, int... I> RS_INLINE V zip_within(V a, V b, Seq<I...>) {
  return shuffle<(I / E * E + High * E / 2 + I % E / 2 + I % 2 * sizeof...(I))...>(a, b);
}

// The even or odd blocks of a, then of b.
template <int E, int Odd, class V, int... I> RS_INLINE V unzip_blocks(V a, V b, Seq<I...>) {
  return shuffle<((I / E * 2 + Odd) * E + I % E)...>(a, b);
}

// First within blocks of 16 bytes and then between them: those are the shuffles that every processor does cheaply.
template <class V, int N> RS_INLINE void transpose_square(V (&a)[N]) {
  constexpr int BLOCK = 16 / sizeof(a[0][0]), E = BLOCK < N ? BLOCK : N;
  constexpr CountTo<N> lanes;
  V b[N];
  RS_UNROLL for (int round = 1; round < N; round *= 2) {
    RS_UNROLL for (int k = 0; k < N / 2; k++) {
      if (round < E) {
        const int group = k / (E / 2) * E, j = k % (E / 2);
        b[group + 2 * j] = zip_within<E, 0>(a[group + j], a[group + j + E / 2], lanes);
        b[group + 2 * j + 1] = zip_within<E, 1>(a[group + j], a[group + j + E / 2], lanes);
      } else if constexpr (E < N) {
        const int first = k / E * 2 * E + k % E;
        b[k] = unzip_blocks<E, 0>(a[first], a[first + E], lanes);
        b[k + N / 2] = unzip_blocks<E, 1>(a[first], a[first + E], lanes);
      }
    }
    RS_UNROLL for (int k = 0; k < N; k++) a[k] = b[k];
  }
}

// Lane i of a[k] becomes p[k + i * stride], for k below `rows` and i below `columns`.
template <class V, int N, class T> RS_INLINE void load_square(V (&a)[N], const T* p, i64 stride, int rows, int columns) {
  if (rows >= N && columns >= N) {
    RS_UNROLL for (int i = 0; i < N; i++) a[i] = read<V>(p), prefetch(p), p += stride;
  } else {
    RS_UNROLL for (int i = 0; i < N; i++) a[i] = i < columns ? read_part<V>(p, clamp(rows, N) * sizeof(T)) : V{}, prefetch(p), p += stride;
  }
  transpose_square(a);
}

template <class T, bool Paired = sizeof(T) == 8> struct Tile {
  Packed<T> lines[W];
  RS_INLINE Tile(const T* p, i64 stride, int rows, int columns) { load_square(lines, p, stride, rows, columns); }
  RS_INLINE Vec<T> operator[](int k) const { return unpack<T>(lines[k]); }
};

template <class T> struct Tile<T, true> {
  static constexpr int H = W / 2;
  Raw<T, H> quarters[4][H];
  RS_INLINE Tile(const T* p, i64 stride, int rows, int columns) {
    for (int q = 0; q < 4; q++)
      load_square(quarters[q], p + q / 2 * H + q % 2 * H * stride, stride, rows - q / 2 * H, columns - q % 2 * H);
  }
  RS_INLINE Vec<T> operator[](int k) const { return {quarters[k / H * 2][k % H], quarters[k / H * 2 + 1][k % H]}; }
};

}  // namespace restride
#pragma GCC visibility pop
