// Conversions between register types, and between registers and the bits of narrow types.
#pragma once
#include "shuffle.h"

#pragma GCC visibility push(hidden)
namespace restride {

#if RS_BYTES > 16 && !defined(__clang__)
#define RS_CONVERT(To, name, x) RS_INSTRUCTION(To, name, x)
#else
#define RS_CONVERT(To, name, x) __builtin_convertvector(x, To)
#endif

template <class H> RS_INLINE I32 low_words(Pair<H> v) {
  const I32 halves[] = {(I32)v.lo, (I32)v.hi};
  return unzip<2, 0>(halves);
}

template <class T, class V> RS_INLINE Vec<T> convert(V v) {
  using HalfF32 = Raw<f32, W / 2>;
  if constexpr (sizeof(T) == 4 && sizeof(V) == RS_BYTES) {
    return __builtin_convertvector(v, Vec<T>);
  } else if constexpr (sizeof(V) == RS_BYTES) {
    auto lo = piece<0, W / 2>(v), hi = piece<1, W / 2>(v);
    if constexpr (same<V, I32> && same<T, i64>)
      return {RS_CONVERT(HalfI64, "vpmovsxdq", lo), RS_CONVERT(HalfI64, "vpmovsxdq", hi)};
    else if constexpr (same<V, F32> && same<T, f64>)
      return {RS_CONVERT(HalfF64, "vcvtps2pd", lo), RS_CONVERT(HalfF64, "vcvtps2pd", hi)};
    else return {__builtin_convertvector(lo, Raw<T, W / 2>), __builtin_convertvector(hi, Raw<T, W / 2>)};
  } else if constexpr (same<V, I64> && same<T, i32>) {
    return low_words(v);
  } else if constexpr (same<V, F64> && same<T, f32>) {
    return joined<F32>(RS_CONVERT(HalfF32, "vcvtpd2ps", v.lo), RS_CONVERT(HalfF32, "vcvtpd2ps", v.hi));
  } else {
    auto lo = __builtin_convertvector(v.lo, Raw<T, W / 2>), hi = __builtin_convertvector(v.hi, Raw<T, W / 2>);
    if constexpr (sizeof(T) == 8) return {lo, hi};
    else return joined<Vec<T>>(lo, hi);
  }
}

template <class T, class V> RS_INLINE Vec<T> bitcast(V v) { return (Vec<T>)v; }
template <class T, class H> RS_INLINE Vec<T> bitcast(Pair<H> v) { return {(Raw<T, W / 2>)v.lo, (Raw<T, W / 2>)v.hi}; }

template <class B> RS_INLINE I32 extended(Raw<B, W> v) {
  if constexpr (same<B, u8>) return RS_CONVERT(I32, "vpmovzxbd", v);
  else if constexpr (same<B, i8>) return RS_CONVERT(I32, "vpmovsxbd", v);
  else if constexpr (same<B, u16>) return RS_CONVERT(I32, "vpmovzxwd", v);
  else return RS_CONVERT(I32, "vpmovsxwd", v);
}

// `Size` bytes from `Skip` on in each lane, moved to the front: within each 16 bytes, and then between those.
template <int Size, int Skip, int... I> RS_INLINE I32 part_of_lanes(I32 v, Seq<I...>) {
  using Bytes = Raw<u8, RS_BYTES>;
  const auto blocks = (I32)shuffle<(I / 16 * 16 + I % 16 / Size % 4 * 4 + I % 16 % Size + Skip)...>((Bytes)v, (Bytes)v);
  return permute(blocks, ramp() / Size * 4 + ramp() % Size);
}
template <int Size, int Skip> RS_INLINE I32 part_of_lanes(I32 v) { return part_of_lanes<Size, Skip>(v, CountTo<RS_BYTES>{}); }

template <class B> RS_INLINE Raw<B, W> truncated(I32 v) {
  using Narrow = Raw<B, W>;
#if RS_BYTES == 64
  if constexpr (sizeof(B) == 1) return RS_CONVERT(Narrow, "vpmovdb", v);
  else return RS_CONVERT(Narrow, "vpmovdw", v);
#elif RS_BYTES == 32
  return (Narrow)piece<0, 2 * sizeof(B)>(part_of_lanes<sizeof(B), 0>(v));
#else
  return __builtin_convertvector(__builtin_convertvector(v, Raw<u16, W>), Narrow);
#endif
}

RS_INLINE F32 from_half(Raw<u16, W> half) {
#if RS_BYTES > 16
  return RS_INSTRUCTION(F32, "vcvtph2ps", half);
#else
  // Moved to a float's place, a half is too small by 2^112; subnormals then come out right as well.
  I32 bits = extended<u16>(half), magnitude = (bits & 0x7fff) << 13;
  I32 scaled = magnitude >= 0x7c00 << 13 ? magnitude | 0x7f800000 : (I32)((F32)magnitude * 0x1p112f);
  return (F32)(scaled | (bits & 0x8000) << 16);
#endif
}

RS_INLINE Raw<u16, W> to_half(F32 v) {
#if RS_BYTES > 16
  using Halves = Raw<u16, W>;
  return RS_INSTRUCTION(Halves, "vcvtps2ph $0,", v);
#else
  I32 magnitude = (I32)v & 0x7fffffff;
  I32 subnormal = (I32)((F32)magnitude + 0.5f) - 0x3f000000;  // The addition rounds to a multiple of 2^-24.
  I32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  I32 huge = 0x7c00 | (0x200 & (magnitude > 0x7f800000));
  I32 half = magnitude < 113 << 23 ? subnormal : magnitude < 143 << 23 ? normal : huge;
  return truncated<u16>(half | ((I32)v >> 16 & 0x8000));
#endif
}

// A bfloat16 is the high half of a float32. AVX-512 moves it there or back, and rounds it, in fewer steps.
// Rounding leaves the low half undefined. `ShortNans` promises that it is 0 in every NaN.
#if RS_BYTES == 64
RS_INLINE F32 from_bfloat(Raw<u16, W> bits) {
  F32 v;
  asm("vpermw %g1, %2, %0%{%3%}%{z%}" : "=v"(v) : "v"(bits), "v"(ramp() << 16), "Yk"(0xaaaaaaaau));
  return v;
}
RS_INLINE Raw<u16, W> to_bfloat(F32 v) {
  Raw<u16, W> bits;
  asm("vpermw %1, %2, %g0" : "=v"(bits) : "v"(v), "v"(ramp() * 0x40004 + 0x30001));
  return bits;
}
template <bool ShortNans> RS_INLINE F32 round_high_half(F32 v) {
  constexpr int QUIET_NANS = 0x22;
  u16 may_rise;  // All but an even value and the tie above it.
  F32 up = v;
  asm("vptestmd %2, %1, %0" : "=Yk"(may_rise) : "v"(v), "v"(splat<i32>(0x17fff)));
  asm("vpaddd %1, %0, %0%{%2%}" : "+v"(up) : "v"(splat<i32>(0x8000)), "Yk"(may_rise));
  if (!ShortNans) asm("vfixupimmps $0, %2, %1, %0" : "+v"(up) : "v"(v), "v"(splat<i32>(QUIET_NANS)));
  return up;
}
#else
RS_INLINE F32 from_bfloat(Raw<u16, W> bits) { return (F32)(extended<u16>(bits) << 16); }
RS_INLINE Raw<u16, W> to_bfloat(F32 v) {
#if RS_BYTES == 32
  return (Raw<u16, W>)piece<0, 4>(part_of_lanes<2, 2>((I32)v));
#else
  return truncated<u16>((I32)((U32)v >> 16));
#endif
}
template <bool ShortNans> RS_INLINE F32 round_high_half(F32 v) {
  const U32 up = (U32)v + 0x7fff + ((U32)v >> 16 & 1);
  return (F32)(ShortNans ? up : v == v ? up : (U32)v | 0x400000);
}
#endif

// What W elements of T look like in memory.
template <class T> struct PackedOf { using type = Raw<Bits<T>, W>; };
template <> struct PackedOf<f64> { using type = F64; };
template <> struct PackedOf<i64> { using type = I64; };
template <class T> using Packed = typename PackedOf<T>::type;

template <class T> RS_INLINE Vec<T> unpack(Packed<T> bits) {
  if constexpr (sizeof(T) >= 4) return bits;
  else if constexpr (same<T, f16>) return from_half(bits);
  else if constexpr (same<T, bf16>) return from_bfloat(bits);
  else if constexpr (same<T, boolean>) return extended<u8>(bits) != 0;
  else return extended<T>(bits);
}

// The same for a narrow element in the low bits of each lane, whatever lies above it.
template <class T> RS_INLINE Vec<T> unpack_low(I32 words) {
  if constexpr (same<T, u8>) return words & 0xff;
  else if constexpr (same<T, bf16>) return (F32)(words << 16);
  else return unpack<T>(truncated<Bits<T>>(words));
}

// Integers wrap and float16 rounds here; a bfloat16 must have been through `round_high_half`.
template <class T> RS_INLINE Packed<T> pack(Vec<T> v) {
  if constexpr (sizeof(T) >= 4) return v;
  else if constexpr (same<T, f16>) return to_half(v);
  else if constexpr (same<T, bf16>) return to_bfloat(v);
  else if constexpr (same<T, boolean>) return truncated<u8>(v & 1);
  else return truncated<T>(v);
}

// The value that storing as T and loading again would give.
template <class T> RS_INLINE Vec<T> narrow(Vec<T> v) {
  if constexpr (same<T, f16>) return from_half(to_half(v));
  else if constexpr (same<T, bf16>) return (F32)((U32)v & 0xffff0000);
  else if constexpr (same<T, u8>) return v & 0xff;
  else return v << (32 - 8 * sizeof(T)) >> (32 - 8 * sizeof(T));
}

}  // namespace restride
#pragma GCC visibility pop
