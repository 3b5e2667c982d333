// The IR's arithmetic. Each op is written for one register and then applied to both halves of a pair.
#pragma once
#include "convert.h"

namespace restride {

template <class V> using MaskOf = decltype(V{} < V{});

#define RS_UNARY(name, ...)                                  \
  template <class V> RS_INLINE V name(V a) { __VA_ARGS__; } \
  template <class H> RS_INLINE Pair<H> name(Pair<H> a) { return {name(a.lo), name(a.hi)}; }
#define RS_BINARY(name, ...)                                      \
  template <class V> RS_INLINE V name(V a, V b) { __VA_ARGS__; } \
  template <class H> RS_INLINE Pair<H> name(Pair<H> a, Pair<H> b) { return {name(a.lo, b.lo), name(a.hi, b.hi)}; }
#define RS_COMPARISON(name, op)                                     \
  template <class V> RS_INLINE I32 name(V a, V b) { return a op b; } \
  template <class H> RS_INLINE I32 name(Pair<H> a, Pair<H> b) { return low_words(I64{(HalfI64)(a.lo op b.lo), (HalfI64)(a.hi op b.hi)}); }

RS_COMPARISON(v_eq, ==)
RS_COMPARISON(v_ne, !=)
RS_COMPARISON(v_lt, <)
RS_COMPARISON(v_le, <=)

template <class V> RS_INLINE V v_where(I32 mask, V a, V b) { return mask ? a : b; }
template <class H> RS_INLINE Pair<H> v_where(I32 mask, Pair<H> a, Pair<H> b) {
  I64 both = convert<i64>(mask);
  return {both.lo ? a.lo : b.lo, both.hi ? a.hi : b.hi};
}

RS_BINARY(v_add, return a + b)
RS_BINARY(v_sub, return a - b)
RS_BINARY(v_mul, return a * b)
RS_BINARY(v_div, return a / b)
RS_BINARY(v_and, return a & b)
RS_BINARY(v_or, return a | b)
RS_BINARY(v_xor, return a ^ b)
RS_BINARY(v_shl, return a << b)
RS_BINARY(v_shr, return a >> b)
RS_UNARY(v_neg, return -a)
RS_UNARY(v_not, return ~a)

RS_UNARY(v_round, return isa::v_round(a))
RS_UNARY(v_floor, return isa::v_floor(a))
RS_UNARY(v_ceil, return isa::v_ceil(a))
RS_UNARY(v_trunc, return isa::v_trunc(a))
RS_UNARY(v_sqrt, return isa::v_sqrt(a))
RS_BINARY(short_product, return isa::short_product(a, b))
RS_BINARY(v_larger, return isa::v_larger(a, b))
RS_BINARY(v_smaller, return isa::v_smaller(a, b))
RS_BINARY(v_max, return isa::v_max(a, b))
RS_BINARY(v_min, return isa::v_min(a, b))

template <class V> RS_INLINE MaskOf<V> sign_bits() { return (MaskOf<V>)-V{}; }
RS_UNARY(v_abs, if constexpr (is_float<V>) return (V)((MaskOf<V>)a & ~sign_bits<V>()); else return a < 0 ? -a : a)
RS_BINARY(v_copysign, return (V)((MaskOf<V>)v_abs(a) | ((MaskOf<V>)b & sign_bits<V>())))

// Integer division traps on a divisor of 0 and on INT_MIN / -1, so both are avoided. It has no vector instruction, but
// float64 division is exact for 32-bit operands.
template <class V> RS_INLINE V quotient(V a, V b) {
  V safe = b == 0 || b == -1 ? V{} + 1 : b, q;
  if constexpr (same<V, I32>) q = convert<i32>(v_div(convert<f64>(a), convert<f64>(safe)));
  else q = a / safe;
  return b == -1 ? -a : q;
}
RS_BINARY(v_quot, return quotient(a, b))
RS_BINARY(v_rem, return a - quotient(a, b) * b)

using isa::v_fma;
template <class H> RS_INLINE Pair<H> v_fma(Pair<H> a, Pair<H> b, Pair<H> c) {
  return {v_fma(a.lo, b.lo, c.lo), v_fma(a.hi, b.hi, c.hi)};
}

// Division as a product with a two-float reciprocal. It rounds correctly for the operands that `is_small_quotient` admits.
RS_INLINE F32 small_quotient(F32 x, f32 divisor) {
  const f32 high = 1 / divisor, low = 1.0 / divisor - high;
  return isa::HAS_FMA ? v_fma(x, splat<f32>(high), x * low) : x / divisor;
}

// Floor division of indices. An empty tensor may give a divisor of 0, and then nothing uses the result.
RS_INLINE i64 floor_div(i64 a, i64 b) { return b <= 0 ? 0 : a / b - (a % b < 0); }
template <class V> RS_INLINE V v_floor_div(V a, V b) {
  V q = v_quot(a, b), less = v_sub(q, v_quot(b, b));
  return v_where(v_lt(a, v_mul(q, b)), less, q);
}

}  // namespace restride
