// The IR's operations that C++ has no operator for, or one with undefined cases.
#pragma once

template <class To, class From>
INLINE To bitcast(From x) {
  static_assert(sizeof(To) == sizeof(From), "a bitcast keeps the size");
  union { From from; To to; } both = {x};
  return both.to;
}

INLINE f32 widen(bf16 x) { return bitcast<f32>(u32(x.bits) << 16); }

#ifndef RESTRIDE_CONVERTS_BF16
INLINE bf16 to_bf16(f32 x) {
  u32 bits = bitcast<u32>(x);
  return {u16(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
#endif

// Integers wrap, which only unsigned arithmetic promises.
INLINE u32 wrapping(i32 x) { return u32(x); }
INLINE u64 wrapping(i64 x) { return u64(x); }
INLINE f32 wrapping(f32 x) { return x; }
INLINE f64 wrapping(f64 x) { return x; }

template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T quot(T a, T b) { return b == 0 ? 0 : b == -1 ? T(0 - wrapping(a)) : a / b; }
template <class T> INLINE T rem(T a, T b) { return b == 0 || b == -1 ? 0 : a % b; }

// n / d for n below 2^31 (2^63), by a d known at launch: Granlund and Montgomery's multiply and shift.
INLINE u32 divide(u32 n, i64 magic, i64 shift) { return (__umulhi(n, u32(magic)) + n) >> u32(shift); }
INLINE u64 divide(u64 n, i64 magic, i64 shift) { return (__umul64hi(n, u64(magic)) + n) >> u32(shift); }

// All ones for a negative index, else 0. Flooring division of a negative n is ~(~n / d).
INLINE u32 sign_mask(u32 n) { return u32(i32(n) >> 31); }
INLINE u64 sign_mask(u64 n) { return u64(i64(n) >> 63); }
