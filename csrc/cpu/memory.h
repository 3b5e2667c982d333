// Loads and stores. None touches memory outside the lanes in use, and none assumes alignment.
#pragma once
#include "arithmetic.h"

namespace restride {

using isa::lane_bits, isa::read_part, isa::write_part;
RS_INLINE u32 lane_bits(int n) { return (1u << n) - 1; }

RS_INLINE int clamp(int n, int most) { return n < 0 ? 0 : n > most ? most : n; }

template <class T> RS_INLINE Vec<T> load(const T* p, All) {
  if constexpr (sizeof(T) == 8) return {read<Raw<T, W / 2>>(p), read<Raw<T, W / 2>>(p + W / 2)};
  else return unpack<T>(read<Packed<T>>(p));
}
template <class T> RS_INLINE Vec<T> load(const T* p, int n) {
  using Half = Raw<Bits<T>, W / 2>;
  if (__builtin_constant_p(n) && n == W) return load(p, All{});
  if constexpr (sizeof(T) == 8) return {read_part<Half>(p, clamp(n, W / 2) * 8), read_part<Half>(p + W / 2, clamp(n - W / 2, W / 2) * 8)};
  else return unpack<T>(read_part<Packed<T>>(p, n * sizeof(T)));
}

// One element in every lane.
template <class T> RS_INLINE Vec<T> load_one(const T* p) {
  if constexpr (same<T, f16>) return unpack<T>((u16)*p - Packed<T>{});
  else if constexpr (same<T, bf16>) return (F32)splat<i32>((u32)*p << 16);
  else if constexpr (same<T, boolean>) return splat<i32>(-(*p != 0));
  else return splat<T>(*p);
}

// Narrow elements that are only moved need not be widened.
template <class T> RS_INLINE void store_bits(T* p, Packed<T> bits, All) { write(p, bits); }
template <class T> RS_INLINE void store_bits(T* p, Packed<T> bits, int n) { write_part(p, bits, n * sizeof(T)); }

template <class T> RS_INLINE void store(T* p, Vec<T> v, All) {
  if constexpr (sizeof(T) == 8) write(p, v.lo), write(p + W / 2, v.hi);
  else write(p, pack<T>(v));
}
template <class T> RS_INLINE void store(T* p, Vec<T> v, int n) {
  if (__builtin_constant_p(n) && n == W) store(p, v, All{});
  else if (__builtin_constant_p(n) && n == 1) *p = (T)lane(pack<T>(v), 0);
  else if constexpr (sizeof(T) == 8) write_part(p, v.lo, clamp(n, W / 2) * 8), write_part(p + W / 2, v.hi, clamp(n - W / 2, W / 2) * 8);
  else write_part(p, pack<T>(v), n * sizeof(T));
}

// Software prefetch into L2, and into L1. The hardware prefetcher tracks only a few streams, and store misses serialize.
RS_INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }
RS_INLINE void prefetch_near(const void* p) { __builtin_prefetch(p, 0, 3); }

// Plain loops: the gather instructions are no faster on most processors.
template <class T, class I> RS_OUTLINE void gather_lanes(T* to, const T* p, const I* offsets, i64 stride, u32 lanes) {
  if (lanes == lane_bits(W)) RS_UNROLL for (int i = 0; i < W; i++) to[i] = p[offsets[i] * stride];
  else for (; lanes; lanes &= lanes - 1) to[__builtin_ctz(lanes)] = p[offsets[__builtin_ctz(lanes)] * stride];
}
template <class T, class I> RS_OUTLINE void scatter_lanes(T* p, const T* from, const I* offsets, i64 stride, u32 lanes) {
  for (; lanes; lanes &= lanes - 1) p[offsets[__builtin_ctz(lanes)] * stride] = from[__builtin_ctz(lanes)];
}

// Straight into a register: a vector load of lanes that were just stored one by one would wait for them all.
template <class Word, class T, class I, int... K> RS_INLINE Raw<Word, W / 2> gather_half(const T* p, const I* offsets, i64 stride, Seq<K...>) {
  return Raw<Word, W / 2>{read<Word>(p + offsets[K] * stride)...};
}
template <class Word, class T, class I, int... K> RS_INLINE Vec<Word> gather_all(const T* p, const I* offsets, i64 stride, Seq<K...>) {
  if constexpr (sizeof(Word) == 8) return {gather_half<Word>(p, offsets, stride, CountTo<W / 2>{}), gather_half<Word>(p, offsets + W / 2, stride, CountTo<W / 2>{})};
  else return unpack<Word>(Packed<Word>{read<Bits<Word>>(p + offsets[K] * stride)...});
}

// Lane i is p[offsets[i] * stride].
template <class T, class I, class On> RS_INLINE Vec<T> gather(const T* p, I offsets, i64 stride, On on) {
  using Offset = decltype(lane(offsets, 0));
  if constexpr (same<On, int>) {  // Unused lanes repeat the first, unless they are so many that a loop is faster.
    if (__builtin_constant_p(on) && 2 * on > W) return gather(p, v_where(active(on), offsets, splat<Offset>(lane(offsets, 0))), stride, All{});
  }
  if constexpr (same<On, All>) return gather_all<T>(p, (const Offset*)&offsets, stride, CountTo<W>{});
  Packed<T> bits{};
  gather_lanes((T*)&bits, p, (const Offset*)&offsets, stride, lane_bits(on));
  return unpack<T>(bits);
}
template <class T, class I, class On> RS_INLINE void scatter(T* p, Vec<T> v, I offsets, i64 stride, On on) {
  Packed<T> bits = pack<T>(v);
  scatter_lanes(p, (const T*)&bits, (const decltype(lane(offsets, 0))*)&offsets, stride, lane_bits(on));
}

// Lane i is the four bytes from p[offsets[i] * stride]. Unused lanes repeat the first.
template <class I, class On> RS_INLINE I32 gather_words(const u8* p, I offsets, i64 stride, On on) {
  using Offset = decltype(lane(offsets, 0));
  if constexpr (!same<On, All>) offsets = v_where(active(on), offsets, splat<Offset>(lane(offsets, 0)));
  return gather_all<i32>(p, (const Offset*)&offsets, stride, CountTo<W>{});
}
template <int N> RS_INLINE I32 byte_of(I32 words) { return (I32)((U32)words >> 8 * N) & 255; }

// Lane i is the two floats from p[offsets[i] * stride]. Unused lanes repeat the first.
template <class I, class On> RS_INLINE Pair<F32> gather_pairs(const f32* p, I offsets, i64 stride, On on) {
  using Offset = decltype(lane(offsets, 0));
  if constexpr (!same<On, All>) offsets = v_where(active(on), offsets, splat<Offset>(lane(offsets, 0)));
  const F64 pairs = gather_all<f64>(p, (const Offset*)&offsets, stride, CountTo<W>{});
  return {(F32)pairs.lo, (F32)pairs.hi};
}
template <int N, int... K> RS_INLINE F32 float_of(Pair<F32> pairs, Seq<K...>) { return shuffle<(2 * K + N)...>(pairs.lo, pairs.hi); }
template <int N> RS_INLINE F32 float_of(Pair<F32> pairs) { return float_of<N>(pairs, CountTo<W>{}); }

template <class T> RS_INLINE Vec<T> load(const T* p, I32 mask) {
  return lane_bits(mask) == lane_bits(W) ? load(p, All{}) : gather(p, ramp(), 1, mask);
}

// Up to a register's worth of bytes, as 32-bit words.
RS_INLINE I32 read_words(const void* p, int bytes) {
  return __builtin_constant_p(bytes) && bytes == RS_BYTES ? read<I32>(p) : (I32)read_part<Bytes>(p, bytes);
}

}  // namespace restride
