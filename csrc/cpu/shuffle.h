// Shuffles whose pattern is known at compile time, for which the compilers choose the instructions.
#pragma once
#include "vector.h"

namespace restride {

template <int Size> struct IntOf { using type = i64; };
template <> struct IntOf<1> { using type = i8; };
template <> struct IntOf<2> { using type = i16; };
template <> struct IntOf<4> { using type = i32; };

// Lane i is lane I[i] of a and b laid end to end.
template <int... I, class V> RS_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Raw<typename IntOf<sizeof(a[0])>::type, sizeof...(I)>{I...});
#endif
}

// Lane i is lane Map::at(i, N) of v, which has N lanes.
template <class Map, class V, int... I> RS_INLINE V rearranged(V v, Seq<I...>) { return shuffle<Map::at(I, sizeof...(I))...>(v, v); }
template <class Map, class V> RS_INLINE V rearranged(V v) { return rearranged<Map>(v, CountTo<lanes_of<V>>{}); }

// Lane i is lane Map::at(i, N) of K registers laid end to end.
template <class Map, int K, int J = 1, class V, int... I> RS_INLINE V collect(V r, const V* in, Seq<I...> lanes) {
  constexpr int N = sizeof...(I);
  r = shuffle<(Map::at(I, N) / N == J ? N + Map::at(I, N) % N : J == 1 ? Map::at(I, N) % N : I)...>(r, in[J]);
  if constexpr (J + 1 < K) return collect<Map, K, J + 1>(r, in, lanes);
  else return r;
}
template <class Map, int K, class V> RS_INLINE V collect(const V* in) {
  return collect<Map, K>(in[0], in, CountTo<lanes_of<V>>{});
}

template <int Mask, class V, int... I> RS_INLINE V swapped(V v, Seq<I...>) { return shuffle<(I ^ Mask)...>(v, v); }
// Lane i is lane i ^ Mask.
template <int Mask, class V> RS_INLINE V swapped(V v) { return swapped<Mask>(v, CountTo<lanes_of<V>>{}); }
template <class V> RS_INLINE V reversed(V v) { return swapped<lanes_of<V> - 1>(v); }
template <class H> RS_INLINE Pair<H> reversed(Pair<H> v) { return {reversed(v.hi), reversed(v.lo)}; }

// GCC 12.2 folds a piece of `(I32)F32{x, x, ...}` into a statement whose use of x it then overlooks. It moves that out of
// the loop that loads x, and crashes. So a piece is taken only from a constant, or from a vector of unknown origin.
template <class V> RS_INLINE V opaque(V v) {
#if !defined(__clang__) && __GNUC__ < 13
  if (!__builtin_constant_p(v)) RS_HIDE(v);
#endif
  return v;
}

// `piece` is the Part-th run of `Count` lanes, and `joined` concatenates two half registers.
#if defined(__clang__) || __GNUC__ >= 12
template <int From, class V, int... I> RS_INLINE auto lanes_from(V a, V b, Seq<I...>) {
  return __builtin_shufflevector(a, b, (From + I)...);
}
template <int Part, int Count, class V> RS_INLINE auto piece(V v) {
  if constexpr (Count < lanes_of<V>) v = opaque(v);
  return lanes_from<Part * Count>(v, v, CountTo<Count>{});
}
template <class V, class H> RS_INLINE V joined(H lo, H hi) { return lanes_from<0>(lo, hi, CountTo<lanes_of<V>>{}); }
#else
template <int Part, int Count, class V> RS_INLINE auto piece(V v) {
  if constexpr (Count < lanes_of<V>) v = opaque(v);
  return read<Raw<decltype(lane(v, 0)), Count>>((char*)&v + Part * Count * sizeof v[0]);
}
template <class V, class H> RS_INLINE V joined(H lo, H hi) { return bits_as<V>(Pair<H>{lo, hi}); }
#endif

}  // namespace restride
