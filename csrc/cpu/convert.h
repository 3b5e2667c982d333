// Conversions between register types, and between registers and the bits of narrow types.
#pragma once
#include "zip.h"

namespace restride {

using isa::round_high_half;

template <class H> RS_INLINE I32 low_words(Pair<H> v) {
  const I32 halves[] = {(I32)v.lo, (I32)v.hi};
  return unzip<2, 0>(halves);
}

template <class T, class V> RS_INLINE Vec<T> convert(V v) {
  if constexpr (sizeof(T) == 4 && sizeof(V) == RS_BYTES) {
    return __builtin_convertvector(v, Vec<T>);
  } else if constexpr (sizeof(V) == RS_BYTES) {
    auto lo = piece<0, W / 2>(v), hi = piece<1, W / 2>(v);
    return {isa::convert_half<T>(lo), isa::convert_half<T>(hi)};
  } else if constexpr (same<V, I64> && same<T, i32>) {
    return low_words(v);
  } else if constexpr (sizeof(T) == 8) {
    return {isa::convert_half<T>(v.lo), isa::convert_half<T>(v.hi)};
  } else {
    return joined<Vec<T>>(isa::convert_half<T>(v.lo), isa::convert_half<T>(v.hi));
  }
}

template <class T, class V> RS_INLINE Vec<T> bitcast(V v) { return (Vec<T>)v; }
template <class T, class H> RS_INLINE Vec<T> bitcast(Pair<H> v) { return {(Raw<T, W / 2>)v.lo, (Raw<T, W / 2>)v.hi}; }

// What W elements of T look like in memory.
template <class T> struct PackedOf { using type = Raw<Bits<T>, W>; };
template <> struct PackedOf<f64> { using type = F64; };
template <> struct PackedOf<i64> { using type = I64; };
template <class T> using Packed = typename PackedOf<T>::type;

template <class T> RS_INLINE Vec<T> unpack(Packed<T> bits) {
  if constexpr (sizeof(T) >= 4) return bits;
  else if constexpr (same<T, f16>) return isa::from_half(bits);
  else if constexpr (same<T, bf16>) return isa::from_bfloat(bits);
  else if constexpr (same<T, boolean>) return isa::extended<u8>(bits) != 0;
  else return isa::extended<T>(bits);
}

// The same for a narrow element in the low bits of each lane, whatever lies above it.
template <class T> RS_INLINE Vec<T> unpack_low(I32 words) {
  if constexpr (same<T, u8>) return words & 0xff;
  else if constexpr (same<T, bf16>) return (F32)(words << 16);
  else return unpack<T>(isa::truncated<Bits<T>>(words));
}

// Integers wrap and float16 rounds here; a bfloat16 must have been through `round_high_half`.
template <class T> RS_INLINE Packed<T> pack(Vec<T> v) {
  if constexpr (sizeof(T) >= 4) return v;
  else if constexpr (same<T, f16>) return isa::to_half(v);
  else if constexpr (same<T, bf16>) return isa::to_bfloat(v);
  else if constexpr (same<T, boolean>) return isa::truncated<u8>(v & 1);
  else return isa::truncated<T>(v);
}

// The value that storing as T and loading again would give.
template <class T> RS_INLINE Vec<T> narrow(Vec<T> v) {
  if constexpr (same<T, f16>) return isa::from_half(isa::to_half(v));
  else if constexpr (same<T, bf16>) return (F32)((U32)v & 0xffff0000);
  else if constexpr (same<T, u8>) return v & 0xff;
  else return v << (32 - 8 * sizeof(T)) >> (32 - 8 * sizeof(T));
}

}  // namespace restride
