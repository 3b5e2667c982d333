// Loads and stores. None touches memory outside the lanes in use, and none assumes alignment.
#pragma once
#include "arithmetic.h"

#pragma GCC visibility push(hidden)
namespace restride {

template <class V> RS_INLINE V read(const void* p) {
  V v;
  __builtin_memcpy(&v, p, sizeof v);
  return v;
}
template <class V> RS_INLINE void write(void* p, V v) { __builtin_memcpy(p, &v, sizeof v); }

// As an operand in memory. Unlike an array, it lets the compiler merge equal reads.
template <int Bytes> struct UnalignedOf { typedef u8 type __attribute__((vector_size(Bytes), aligned(1))); };
template <int Bytes> using Unaligned = typename UnalignedOf<Bytes>::type;

// The first `bytes` of a vector; a load zeroes the rest.
#if RS_BYTES == 64
RS_INLINE u64 low_bits(int count) {
  u64 bits;
  asm("bzhi %q2, %1, %0" : "=r"(bits) : "r"(~0ull), "r"((u64)count) : "cc");
  return __builtin_constant_p(count) ? (count >= 64 ? ~0ull : (1ull << count) - 1) : bits;
}
// The narrowest register that is known to do: a wide one straddles cache lines even with its idle lanes.
#define RS_NARROWEST(V, bytes, move)                                                  \
  if (__builtin_constant_p(bytes) && bytes <= 16) move("x");                          \
  else if (__builtin_constant_p(bytes) && bytes <= 32 && sizeof(V) > 32) move("t"); \
  else move("")
template <class V> RS_INLINE V read_part(const void* p, int bytes) {
  V v;
#define RS_READ(width) asm("vmovdqu8 %1, %" width "0%{%2%}%{z%}" : "=v"(v) : "m"(*(const Unaligned<sizeof(V)>*)p), "Yk"(low_bits(bytes)))
  RS_NARROWEST(V, bytes, RS_READ);
  return v;
}
template <class V> RS_INLINE void write_part(void* p, V v, int bytes) {
#define RS_WRITE(width) asm("vmovdqu8 %" width "1, %0%{%2%}" : "+m"(*(char(*)[sizeof(V)])p) : "v"(v), "Yk"(low_bits(bytes)))
  RS_NARROWEST(V, bytes, RS_WRITE);
}
#else
RS_INLINE void copy_short(void* to, const void* from, int bytes) {
  int done = 0;
  RS_UNROLL for (int size = 32; size; size /= 2)
    if (size <= RS_BYTES && bytes & size) __builtin_memcpy((char*)to + done, (const char*)from + done, size), done += size;
}
template <class V> RS_INLINE V read_part(const void* p, int bytes) {
  V v{};
#if RS_BYTES == 32  // Put together in a register: a load of what was stored in pieces would wait for them.
  I32 words;
  if (__builtin_constant_p(bytes) && bytes % 8 == 0) {  // A masked load takes up to twice as long.
    auto at = [=](int k) { return 8 * k < bytes ? read<i64>((const i64*)p + k) : 0; };
    words = (I32)HalfI64{at(0), at(1), at(2), at(3)};
  } else {
    asm("vmaskmovps %1, %2, %0" : "=x"(words) : "m"(*(const Unaligned<32>*)p), "x"(active(bytes / 4)));
  }
  if (const int rest = sizeof(v[0]) < 4 ? bytes & 3 : 0) {
    const u8* last = (const u8*)p + bytes - rest;
    words = ramp() == bytes / 4 ? splat<i32>(last[0] | last[rest / 2] << rest / 2 * 8 | last[rest - 1] << (rest - 1) * 8) : words;
  }
  v = (V)piece<0, sizeof v / 4>(words);
#else
  copy_short(&v, p, bytes);
#endif
  return v;
}
template <class V> RS_INLINE void write_part(void* p, V v, int bytes) { copy_short(p, &v, bytes); }
#endif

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

// The hardware follows only a few streams, and stores that miss wait for each other.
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

// Up to a register's worth of bytes, as 32-bit words.
RS_INLINE I32 read_words(const void* p, int bytes) {
  return __builtin_constant_p(bytes) && bytes == RS_BYTES ? read<I32>(p) : (I32)read_part<Raw<u8, RS_BYTES>>(p, bytes);
}

}  // namespace restride
#pragma GCC visibility pop
