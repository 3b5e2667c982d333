// Loads and stores. None touches memory outside the lanes in use, and none assumes alignment.
#pragma once
#include "arithmetic.h"

#pragma GCC visibility push(hidden)
namespace restride {

// The first `bytes` of a vector; a load zeroes the rest.
#if RS_BYTES == 64
RS_INLINE u64 low_bits(int count) {
  u64 bits;
  asm("bzhi %q2, %1, %0" : "=r"(bits) : "r"(~0ull), "r"((u64)count) : "cc");
  return __builtin_constant_p(count) ? (count >= 64 ? ~0ull : (1ull << count) - 1) : bits;
}
template <class V> RS_INLINE V read_part(const void* p, int bytes) {
  V v;
  asm("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const char(*)[sizeof(V)])p), "Yk"(low_bits(bytes)));
  return v;
}
template <class V> RS_INLINE void write_part(void* p, V v, int bytes) {
  asm("vmovdqu8 %1, %0%{%2%}" : "+m"(*(char(*)[sizeof(V)])p) : "v"(v), "Yk"(low_bits(bytes)));
}
#else
RS_INLINE void copy_short(void* to, const void* from, int bytes) {
  int done = 0;
  RS_UNROLL for (int size = 32; size; size /= 2)
    if (size <= RS_BYTES && bytes & size) __builtin_memcpy((char*)to + done, (const char*)from + done, size), done += size;
}
template <class V> RS_INLINE V read_part(const void* p, int bytes) {
  V v{};
#if RS_BYTES == 32
  if constexpr (sizeof(V) == 32 && sizeof(v[0]) >= 4) {
    asm("vmaskmovps %1, %2, %0" : "=x"(v) : "m"(*(const char(*)[32])p), "x"(active(bytes / 4)));
    return v;
  }
#endif
  copy_short(&v, p, bytes);
  return v;
}
template <class V> RS_INLINE void write_part(void* p, V v, int bytes) { copy_short(p, &v, bytes); }
#endif

template <class V> RS_INLINE V read(const void* p) {
  V v;
  __builtin_memcpy(&v, p, sizeof v);
  return v;
}
template <class V> RS_INLINE void write(void* p, V v) { __builtin_memcpy(p, &v, sizeof v); }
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

// Past the caches if `wanted`, where that fills aligned vectors. `end_streaming` must follow.
template <class T, class On> RS_INLINE void stream(T* p, Vec<T> v, On on, bool wanted) {
#if RS_BYTES > 16
  if constexpr (same<On, All> && sizeof(T) == 4)
    if (wanted && (u64)p % RS_BYTES == 0) {
      asm("vmovntdq %1, %0" : "=m"(*(char(*)[RS_BYTES])p) : "v"(v));
      return;
    }
#endif
  store(p, v, on);
}
RS_INLINE void end_streaming(bool wanted) {
#if RS_BYTES > 16
  if (wanted) asm volatile("sfence" ::: "memory");
#endif
}

// Plain loops: the gather instructions are no faster on most processors.
template <class T, class I> RS_OUTLINE void gather_lanes(T* to, const T* p, const I* offsets, i64 stride, u32 lanes) {
  for (; lanes; lanes &= lanes - 1) to[__builtin_ctz(lanes)] = p[offsets[__builtin_ctz(lanes)] * stride];
}
template <class T, class I> RS_OUTLINE void scatter_lanes(T* p, const T* from, const I* offsets, i64 stride, u32 lanes) {
  for (; lanes; lanes &= lanes - 1) p[offsets[__builtin_ctz(lanes)] * stride] = from[__builtin_ctz(lanes)];
}

// Lane i is p[offsets[i] * stride].
template <class T, class I, class On> RS_INLINE Vec<T> gather(const T* p, I offsets, i64 stride, On on) {
  Packed<T> bits{};
  gather_lanes((T*)&bits, p, (const decltype(lane(offsets, 0))*)&offsets, stride, lane_bits(on));
  return unpack<T>(bits);
}
template <class T, class I, class On> RS_INLINE void scatter(T* p, Vec<T> v, I offsets, i64 stride, On on) {
  Packed<T> bits = pack<T>(v);
  scatter_lanes(p, (const T*)&bits, (const decltype(lane(offsets, 0))*)&offsets, stride, lane_bits(on));
}

template <class T> RS_INLINE Vec<T> load(const T* p, I32 mask) {
  return lane_bits(mask) == lane_bits(W) ? load(p, All{}) : gather(p, ramp(), 1, mask);
}

// Lane i is p[-i].
template <class T> RS_INLINE Vec<T> load_reversed(const T* p, All on) { return reversed(load(p - (W - 1), on)); }
template <class T> RS_INLINE Vec<T> load_reversed(const T* p, int n) {
  if constexpr (sizeof(T) == 8) return gather(p, ramp(), -1, n);
  else return permute(load(p - (n - 1), n), Vec<T>{}, n - 1 - ramp());
}

// Lane i is p[i * K + Position]. The first `Count` of every K elements exist, so neighbours share the loads.
template <int K, int Position, int Count, class T> RS_INLINE Vec<T> load_every(const T* p, int n) {
  Vec<T> parts[K];
  RS_UNROLL for (int k = 0; k < K; k++) parts[k] = load(p + k * W, clamp((n - 1) * K + Count - k * W, W));
  return unzip<K, Position>(parts);
}

// p[i * K + k] is lane i of parts[k].
template <int K, int Part = 0, class T> RS_INLINE void store_zipped(T* p, const Vec<T> (&parts)[K], int n) {
  store(p + Part * W, zip<K, Part>(parts), clamp(n * K - Part * W, W));
  if constexpr (Part + 1 < K) store_zipped<K, Part + 1>(p, parts, n);
}

// A gather whose offsets never fall. When they are close, as in a resize, two loads and a permute do it.
template <class T> RS_INLINE Vec<T> gather_ordered(const T* p, I32 offsets, i64 stride, int n) {
  constexpr int PER_WORD = sizeof(T) < 4 ? 4 / sizeof(T) : 1;
  const i64 first = offsets[0], span = (offsets[n - 1] - first) * stride + 1;
  if constexpr (sizeof(T) < 8 && RS_BYTES > 16) {
    if (stride > 0 && span <= 2 * W * PER_WORD) {
      const char* window = (const char*)(p + first * stride);
      const int bytes = span * sizeof(T);
      using Words = Raw<Bits<T>, W * PER_WORD>;
      I32 at = (offsets - (i32)first) * (i32)stride;
      I32 low = (I32)read_part<Words>(window, clamp(bytes, RS_BYTES)), high = low;
      if (bytes > RS_BYTES) high = (I32)read_part<Words>(window + RS_BYTES, bytes - RS_BYTES);
      if constexpr (sizeof(T) == 4) return (Vec<T>)permute(low, high, at);
      I32 word = permute(low, high, at >> (PER_WORD / 2)) >> (at & (PER_WORD - 1)) * (int)(8 * sizeof(T));
      if constexpr (same<T, u8>) return word & 0xff;
      else if constexpr (same<T, bf16>) return (F32)(word << 16);
      else if constexpr (sizeof(T) < 4) return unpack<T>(truncated<Bits<T>>(word));
    }
  }
  return gather(p, offsets, stride, n);
}

}  // namespace restride
#pragma GCC visibility pop
