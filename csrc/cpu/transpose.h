// Transposing a tile of W x W elements in registers, for elements of any size.
#pragma once
#include "stream.h"

namespace restride {

// Interleaves the low or high halves of each block of E lanes.
template <int E, int High, class V, int... I> RS_INLINE V zip_within(V a, V b, Seq<I...>) {
  return shuffle<(I / E * E + High * E / 2 + I % E / 2 + I % 2 * sizeof...(I))...>(a, b);
}

// The even or odd blocks of a, then of b.
template <int E, int Odd, class V, int... I> RS_INLINE V unzip_blocks(V a, V b, Seq<I...>) {
  return shuffle<((I / E * 2 + Odd) * E + I % E)...>(a, b);
}

// In registers of 16 bytes, a whole tile of bytes fits in one.
struct Transposed4x4 {
  static constexpr int at(int i, int) { return i % 4 * 4 + i / 4; }
};

// Shuffles within blocks of 16 bytes and then of whole blocks, which are the cheap kinds on every processor.
template <class V, int N> RS_INLINE void transpose_square(V (&a)[N]) {
  if constexpr (sizeof a == RS_BYTES && isa::HAS_PERMUTE) {
    const I32 rows{(i32)a[0], (i32)a[1], (i32)a[2], (i32)a[3]}, columns = (I32)rearranged<Transposed4x4>((Bytes)rows);
    RS_UNROLL for (int k = 0; k < N; k++) a[k] = (V)columns[k];
    return;
  }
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

// Lane i of a[k] becomes p[k + i * stride], for k below `lines` and i below `columns`. Prefetches `ahead` elements on.
template <class V, int N, class T> RS_INLINE void load_square(V (&a)[N], const T* p, i64 stride, int lines, int columns, i64 ahead) {
  if (lines >= N && columns >= N) {
    RS_UNROLL for (int i = 0; i < N; i++) a[i] = read<V>(p), prefetch(p + ahead), p += stride;
  } else {
    const int bytes = clamp(lines, N) * sizeof(T);
    RS_UNROLL for (int i = 0; i < N; i++) a[i] = i < columns ? prefetch(p + ahead), read_part<V>(p, bytes) : V{}, p += stride;
  }
  transpose_square(a);
}

// A transposed register tile. Lane i of `bits(row, position)` is p[row * Step + position + i * stride], for a position
// below `Count`.
template <class T, int Step, int Count> struct Tile {
  static constexpr int STEP = Step < 0 ? -Step : Step, HALVES = sizeof(T) == 8 ? 2 : 1, N = W / HALVES;
  Raw<Bits<T>, N> squares[STEP * HALVES][HALVES][N];
  int last;
  RS_INLINE Tile(const T* p, i64 stride, i64 rows, int columns, i64 ahead) : last(smaller(rows, W) - 1) {
    const int lines = last * STEP + Count;
    if (Step < 0) p += last * Step;
    RS_UNROLL for (int s = 0; s < STEP * HALVES; s++)
      RS_UNROLL for (int h = 0; h < HALVES; h++)
        if (s * N < lines) load_square(squares[s][h], p + s * N + h * N * stride, stride, lines - s * N, columns - h * N, ahead);
  }
  RS_INLINE Packed<T> bits(int row, int position) const {
    const int line = (Step < 0 ? last - row : row) * STEP + position;
    if constexpr (HALVES == 2) return {squares[line / N][0][line % N], squares[line / N][1][line % N]};
    else return squares[line / N][0][line % N];
  }
};

// Transposes the blocks of 16 bytes among as many registers as one has blocks.
template <class V, int N> RS_INLINE void transpose_blocks(V (&a)[N]) {
  constexpr CountTo<lanes_of<V>> lanes;
  V b[N];
  RS_UNROLL for (int round = 1; round < N; round *= 2) {
    RS_UNROLL for (int k = 0; k < N / 2; k++) {
      b[k] = unzip_blocks<lanes_of<V> / N, 0>(a[2 * k], a[2 * k + 1], lanes);
      b[k + N / 2] = unzip_blocks<lanes_of<V> / N, 1>(a[2 * k], a[2 * k + 1], lanes);
    }
    RS_UNROLL for (int k = 0; k < N; k++) a[k] = b[k];
  }
}

// Transposes the E x E squares that lie side by side in E registers.
template <class V, int E> RS_INLINE void transpose_within_blocks(V (&a)[E]) {
  constexpr CountTo<lanes_of<V>> lanes;
  V b[E];
  RS_UNROLL for (int round = 1; round < E; round *= 2) {
    RS_UNROLL for (int k = 0; k < E / 2; k++) {
      b[2 * k] = zip_within<E, 0>(a[k], a[k + E / 2], lanes);
      b[2 * k + 1] = zip_within<E, 1>(a[k], a[k + E / 2], lanes);
    }
    RS_UNROLL for (int k = 0; k < E; k++) a[k] = b[k];
  }
}

// Transposes a square whose rows are as long as a cache line. It fills whole registers, and is done with each line at once.
template <class T> RS_INLINE void transpose_lines(T* to, i64 to_pitch, const T* from, i64 from_pitch) {
  constexpr int SIDE = LINE / sizeof(T), N = RS_BYTES / sizeof(T), E = 16 / sizeof(T);
  using V = Raw<T, N>;
  V tiles[SIDE / E][SIDE / N][E];  // Each becomes E rows and N columns of the result.
  for (int j = 0; j < SIDE; j += N)
    for (int k = 0; k < E; k++)
      RS_UNROLL for (int i = 0; i < SIDE; i += N) {
        V a[N / E];
        RS_UNROLL for (int n = 0; n < N / E; n++) a[n] = read<V>(from + i + (j + n * E + k) * from_pitch);
        transpose_blocks(a);
        RS_UNROLL for (int n = 0; n < N / E; n++) tiles[i / E + n][j / N][k] = a[n];
      }
  for (int i = 0; i < SIDE; i += E)
    for (int j = 0; j < SIDE; j += N) {
      V a[E];
      RS_UNROLL for (int k = 0; k < E; k++) a[k] = tiles[i / E][j / N][k];
      transpose_within_blocks(a);
      T* row = to + i * to_pitch + j;
      RS_UNROLL for (int k = 0; k < E; k++, row += to_pitch) write(row, a[k]);
    }
}

// to[i * to_pitch + j] = from[i + j * from_pitch]. Both sides are at least a line long, and the last squares overlap.
template <class T> RS_OUTLINE void transpose_copy(T* to, i64 to_pitch, const T* from, i64 from_pitch, i64 rows, i64 columns) {
  using Word = typename IntOf<sizeof(T)>::type;
  constexpr int SIDE = LINE / sizeof(T);
  for (i64 row = 0; row < rows; row += SIDE)
    for (i64 column = 0; column < columns; column += SIDE) {
      const i64 i = smaller(row, rows - SIDE), j = smaller(column, columns - SIDE);
      transpose_lines((Word*)to + i * to_pitch + j, to_pitch, (const Word*)from + i + j * from_pitch, from_pitch);
    }
}

}  // namespace restride
