// Interleaving several vectors, and taking them apart again.
#pragma once
#include "isa.h"

namespace restride {

template <int K, int Position> struct Unzip {
  static constexpr int at(int i, int) { return i * K + Position; }
};
template <int K, int Part> struct Zip {
  static constexpr int at(int i, int n) { return (Part * n + i) % K * n + (Part * n + i) / K; }
};

// Where shuffles across a register's halves are slow, each half is zipped or unzipped by itself, and whole halves are
// exchanged. This is `Map` for each half of the registers.
template <class Map> struct InHalves {
  static constexpr int at(int i, int n) {
    const int half = n / 2, source = Map::at(i % half, half);
    return source / half * n + i / half * half + source % half;
  }
};

// Half A of a, then half B of b.
template <int A, int B, class V, int... I> RS_INLINE V halves(V a, V b, Seq<I...>) {
  constexpr int HALF = W / 4;
  return (V)shuffle<(I < HALF ? A * HALF + I : (B + 1) * HALF + I)...>((HalfF64)a, (HalfF64)b);
}
template <int A, int B, class V> RS_INLINE V halves(V a, V b) { return halves<A, B>(a, b, CountTo<W / 2>{}); }

// Every Kth element of K vectors, from Position on.
template <int K, int Position, class V, int... J> RS_INLINE V unzip_halves(const V* in, Seq<J...>) {
  const V paired[] = {halves<J % 2, (J + K) % 2>(in[J / 2], in[(J + K) / 2])...};
  return collect<InHalves<Unzip<K, Position>>, K>(paired);
}
template <int K, int Position, class V> RS_INLINE V unzip(const V* in) {
  if constexpr (K == 1) return in[0];
  else if constexpr (isa::HAS_SLOW_CROSSING) return unzip_halves<K, Position>(in, CountTo<K>{});
  else return collect<Unzip<K, Position>, K>(in);
}
template <int K, int Position, class H> RS_INLINE Pair<H> unzip(const Pair<H>* in) {
  return {unzip<K, Position>(&in->lo), unzip<K, Position>(&in->lo + K)};
}

// One of the K vectors that result from interleaving K vectors.
template <int K, int Part, class V> RS_INLINE V zip(const V* in) {
  constexpr int A = 2 * Part, B = A + 1;
  if constexpr (isa::HAS_SLOW_CROSSING) return halves<A / K, B / K>(collect<InHalves<Zip<K, A % K>>, K>(in), collect<InHalves<Zip<K, B % K>>, K>(in));
  else return collect<Zip<K, Part>, K>(in);
}
template <int K, int Part, class H> RS_INLINE Pair<H> zip(const Pair<H>* in) {
  H first[K], second[K];
  RS_UNROLL for (int k = 0; k < K; k++) {
    first[k] = 2 * Part < K ? in[k].lo : in[k].hi;
    second[k] = 2 * Part + 1 < K ? in[k].lo : in[k].hi;
  }
  return {zip<K, 2 * Part % K>(first), zip<K, (2 * Part + 1) % K>(second)};
}

}  // namespace restride
