// Each operation that an instruction set may override, in plain vector C++. This is what an override must compute.
#pragma once
#include "shuffle.h"

namespace restride::portable {

constexpr bool HAS_FMA = false;               // A fused multiply-add costs no more than a multiply.
constexpr bool HAS_PERMUTE = false;           // One instruction shuffles lanes by run-time indices, or shuffles bytes.
constexpr bool HAS_SLOW_CROSSING = false;     // A register is two halves of 16 bytes, and shuffles across them are slow.
constexpr bool HAS_NAN_MAX = false;           // `v_max` and `v_min` are one instruction each.
constexpr bool HAS_SCALE = false;             // `scale_or_zero` takes exponents however low.
constexpr bool HAS_SLEEF = false;             // Torch may hold SLEEF's math functions for these registers.
constexpr bool HAS_STREAMING_STORES = false;  // `write_streaming` bypasses the caches.

// Bit i is set if lane i is.
RS_INLINE u32 lane_bits(I32 mask) {
  u32 bits = 0;
  RS_UNROLL for (int i = 0; i < W; i++) bits |= mask[i] & 1 << i;
  return bits;
}

// Lane i is lane index[i] % W of v.
template <class V> RS_INLINE V permute(V v, I32 index) {
#ifdef __clang__
  V r;
  RS_UNROLL for (int i = 0; i < W; i++) r[i] = v[index[i] & (W - 1)];
  return r;
#else
  return __builtin_shuffle(v, index);
#endif
}

// Lane i is lane index[i] % (2 * W) of a and b laid end to end.
RS_INLINE I32 permute_two(I32 a, I32 b, I32 index) { return (index & W) != 0 ? isa::permute(b, index) : isa::permute(a, index); }

// The low three bytes of each lane, packed at the front of the register.
struct LowTriples {
  static constexpr int at(int i, int) { return i / 3 % W * 4 + i % 3; }
};
template <class V> RS_INLINE V pack_triples(V v) { return (I32)rearranged<LowTriples>((Bytes)v); }

// The inverse: lane i starts with bytes 3i to 3i + 2.
struct SpreadTriples {
  static constexpr int at(int i, int) { return i / 4 * 3 + i % 4; }
};
template <class V> RS_INLINE V spread_triples(V v) { return (I32)rearranged<SpreadTriples>((Bytes)v); }

// The first two give b if either operand is NaN, and the others give NaN.
template <class V> RS_INLINE V v_larger(V a, V b) { return a > b ? a : b; }
template <class V> RS_INLINE V v_smaller(V a, V b) { return a < b ? a : b; }
template <class V> RS_INLINE V v_max(V a, V b) { return a == a ? isa::v_larger(a, b) : a; }
template <class V> RS_INLINE V v_min(V a, V b) { return a == a ? isa::v_smaller(a, b) : a; }

#define RS_EACH_LANE(name, ...)                                          \
  RS_UNROLL for (int i = 0; i < lanes_of<V>; i++) {                      \
    if constexpr (same<V, F32>) a[i] = __builtin_##name##f(__VA_ARGS__); \
    else a[i] = __builtin_##name(__VA_ARGS__);                           \
  }                                                                      \
  return a
template <class V> RS_INLINE V v_round(V a) { RS_EACH_LANE(rint, a[i]); }
template <class V> RS_INLINE V v_floor(V a) { RS_EACH_LANE(floor, a[i]); }
template <class V> RS_INLINE V v_ceil(V a) { RS_EACH_LANE(ceil, a[i]); }
template <class V> RS_INLINE V v_trunc(V a) { RS_EACH_LANE(trunc, a[i]); }
template <class V> RS_INLINE V v_sqrt(V a) { RS_EACH_LANE(sqrt, a[i]); }
template <class V> RS_INLINE V v_fma(V a, V b, V c) { RS_EACH_LANE(fma, a[i], b[i], c[i]); }
RS_INLINE void add_product(F32& sum, F32 a, F32 b) { sum = isa::HAS_FMA ? isa::v_fma(a, b, sum) : a * b + sum; }

// Adds to each lane the products of its two 16-bit integers in `a` and in `b`.
RS_INLINE void add_pair_dots(I32& sums, I32 a, I32 b) { sums += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16); }
// The even or the odd bytes, widened to 16 bits.
RS_INLINE I32 even_signed_bytes(I32 v) { return (I32)((Raw<i16, 2 * W>)v << 8 >> 8); }
template <class T, bool Odd> RS_INLINE I32 alternate_bytes(I32 v) {
  using Pairs = Raw<typename Either<same<T, i8>, i16, u16>::type, 2 * W>;
  return Odd ? (I32)((Pairs)v >> 8) : same<T, i8> ? isa::even_signed_bytes(v) : v & 0x00ff00ff;
}
// Adds to each lane the products of its four bytes, exactly. Those of `a` are signed.
template <class B> RS_INLINE void add_widened_dots(I32& sums, I32 a, I32 b) {
  isa::add_pair_dots(sums, alternate_bytes<i8, false>(a), alternate_bytes<B, false>(b));
  isa::add_pair_dots(sums, alternate_bytes<i8, true>(a), alternate_bytes<B, true>(b));
}
RS_INLINE void add_signed_dots(I32& sums, I32 a, I32 b) { add_widened_dots<i8>(sums, a, b); }
RS_INLINE void add_mixed_dots(I32& sums, I32 a, I32 b) { add_widened_dots<u8>(sums, a, b); }
RS_INLINE void add_nibble_dots(I32& sums, I32 a, I32 b) { add_mixed_dots(sums, a, b); }  // Each byte of `b` is below 16.

// Each lane of `a` is within the range of an i32.
RS_INLINE HalfI64 short_product(HalfI64 a, HalfI64 b) { return a * b; }

// e * 2^n, or 0 where x < least. n is whole, from -160 to 128, and has x's sign. The 0 comes without an underflow, which
// can be slow.
RS_INLINE F32 scale_or_zero(F32 e, F32 n_plus_rounder, F32 x, f32 least) {
  const U32 lift = (U32)x >> 2 & 64 << 23;  // 2^64 where x is negative, so that both factors are normal.
  return e * (F32)((U32)half_power(n_plus_rounder) + lift) * (x < least ? F32{} : (F32)((U32)splat<f32>(2) - lift));
}

// W / 2 lanes, to or from a 64-bit type.
template <class T, class H> RS_INLINE Raw<T, W / 2> convert_half(H v) { return __builtin_convertvector(v, Raw<T, W / 2>); }

// Between 8- or 16-bit integers and 32-bit lanes.
template <class B> RS_INLINE I32 extended(Raw<B, W> v) { return __builtin_convertvector(v, I32); }
template <class B> RS_INLINE Raw<B, W> truncated(I32 v) {
  return __builtin_convertvector(__builtin_convertvector(v, Halves), Raw<B, W>);
}

// Shifted into a float32's fields, a float16 is too small by 2^112. Multiplying by that also normalizes subnormals.
RS_INLINE F32 from_half(Halves half) {
  I32 bits = isa::extended<u16>(half), magnitude = (bits & 0x7fff) << 13;
  I32 scaled = magnitude >= 0x7c00 << 13 ? magnitude | 0x7f800000 : (I32)((F32)magnitude * 0x1p112f);
  return (F32)(scaled | (bits & 0x8000) << 16);
}
RS_INLINE Halves to_half(F32 v) {
  I32 magnitude = (I32)v & 0x7fffffff;
  I32 subnormal = (I32)((F32)magnitude + 0.5f) - 0x3f000000;  // The addition rounds to a multiple of 2^-24.
  I32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  I32 huge = 0x7c00 | (0x200 & (magnitude > 0x7f800000));
  I32 half = magnitude < 113 << 23 ? subnormal : magnitude < 143 << 23 ? normal : huge;
  return isa::truncated<u16>(half | ((I32)v >> 16 & 0x8000));
}

// A bfloat16 is the high half of a float32. `to_bfloat` drops the low half without rounding.
RS_INLINE F32 from_bfloat(Halves bits) { return (F32)(isa::extended<u16>(bits) << 16); }
RS_INLINE Halves to_bfloat(F32 v) { return isa::truncated<u16>((I32)((U32)v >> 16)); }

// Rounds to the nearest bfloat16, and leaves the low half undefined. `ShortNans` promises that it is 0 in every NaN.
template <bool ShortNans> RS_INLINE F32 round_high_half(F32 v) {
  const U32 up = (U32)v + 0x7fff + ((U32)v >> 16 & 1);
  return (F32)(ShortNans ? up : up | (U32)(v != v));
}

// Partial loads and stores: only the first `bytes` of a vector touch memory, and a load zeroes the rest.
RS_INLINE void copy_short(void* to, const void* from, int bytes) {
  int done = 0;
  RS_UNROLL for (int size = RS_BYTES; size; size /= 2)  // The test of `size` only steers GCC's branch layout.
    if (size <= RS_BYTES && bytes & size) __builtin_memcpy((char*)to + done, (const char*)from + done, size), done += size;
}
template <class V> RS_INLINE V read_part(const void* p, int bytes) {
  V v{};
  copy_short(&v, p, bytes);
  return v;
}
template <class V> RS_INLINE void write_part(void* p, V v, int bytes) { copy_short(p, &v, bytes); }

// A non-temporal store of one vector to an aligned address. Other threads may see it only after `end_streaming`.
template <class V> RS_INLINE void write_streaming(void* p, V v) { write(p, v); }
RS_INLINE void end_streaming() {}

}  // namespace restride::portable
