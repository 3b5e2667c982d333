// The IR's arithmetic. Each op is written for one register and then applied to both halves of a pair.
#pragma once
#include "convert.h"

#pragma GCC visibility push(hidden)
namespace restride {

template <class V> constexpr bool is_float = same<V, F32> || same<V, HalfF64>;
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

// `a > b ? a : b` and `a < b ? a : b`, so b if either is NaN. GCC would not see that each is one instruction.
#if RS_BYTES > 16
#define RS_EXTREME(name, op)                                                            \
  V r;                                                                                  \
  if constexpr (same<V, F32>) asm(name "ps %2, %1, %0" : "=v"(r) : "v"(a), "v"(b));     \
  else if constexpr (is_float<V>) asm(name "pd %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); \
  else r = a op b ? a : b;                                                              \
  return r
#else
#define RS_EXTREME(name, op) return a op b ? a : b
#endif
RS_BINARY(v_larger, RS_EXTREME("vmax", >))
RS_BINARY(v_smaller, RS_EXTREME("vmin", <))
RS_BINARY(v_max, return a == a ? v_larger(a, b) : a)
RS_BINARY(v_min, return a == a ? v_smaller(a, b) : a)

template <class V> RS_INLINE MaskOf<V> sign_bits() { return (MaskOf<V>)-V{}; }
RS_UNARY(v_abs, if constexpr (is_float<V>) return (V)((MaskOf<V>)a & ~sign_bits<V>()); else return a < 0 ? -a : a)
RS_BINARY(v_copysign, return (V)((MaskOf<V>)v_abs(a) | ((MaskOf<V>)b & sign_bits<V>())))

// The hardware traps on 0 and on the lowest value over -1. Doubles divide 32-bit integers exactly, and in vectors.
template <class V> RS_INLINE V quotient(V a, V b) {
  V safe = b == 0 || b == -1 ? V{} + 1 : b, q;
  if constexpr (same<V, I32>) q = convert<i32>(v_div(convert<f64>(a), convert<f64>(safe)));
  else q = a / safe;
  return b == -1 ? -a : q;
}
RS_BINARY(v_quot, return quotient(a, b))
RS_BINARY(v_rem, return a - quotient(a, b) * b)

#define RS_EACH_LANE(name, ...)                                           \
  RS_UNROLL for (int i = 0; i < lanes_of<V>; i++) {                      \
    if constexpr (same<V, F32>) a[i] = __builtin_##name##f(__VA_ARGS__); \
    else a[i] = __builtin_##name(__VA_ARGS__);                              \
  }                                                                       \
  return a
#define RS_FLOAT_INSTRUCTION(name, immediate)                                 \
  if constexpr (same<V, F32>) return RS_INSTRUCTION(V, name "ps" immediate, a); \
  else return RS_INSTRUCTION(V, name "pd" immediate, a)

#if RS_BYTES == 64
#define RS_ROUND(f, mode) RS_FLOAT_INSTRUCTION("vrndscale", " $" #mode ",")
#elif RS_BYTES == 32
#define RS_ROUND(f, mode) RS_FLOAT_INSTRUCTION("vround", " $" #mode ",")
#else
#define RS_ROUND(f, mode) RS_EACH_LANE(f, a[i])
#endif
RS_UNARY(v_round, RS_ROUND(rint, 8))
RS_UNARY(v_floor, RS_ROUND(floor, 9))
RS_UNARY(v_ceil, RS_ROUND(ceil, 10))
RS_UNARY(v_trunc, RS_ROUND(trunc, 11))

#if RS_BYTES > 16
RS_UNARY(v_sqrt, RS_FLOAT_INSTRUCTION("vsqrt", ""))
template <class V> RS_INLINE V v_fma(V a, V b, V c) {
  if constexpr (same<V, F32>) asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "v"(c));
  else asm("vfmadd213pd %2, %1, %0" : "+v"(a) : "v"(b), "v"(c));
  return a;
}
#else
RS_UNARY(v_sqrt, RS_EACH_LANE(sqrt, a[i]))
template <class V> RS_INLINE V v_fma(V a, V b, V c) { RS_EACH_LANE(fma, a[i], b[i], c[i]); }
#endif
template <class H> RS_INLINE Pair<H> v_fma(Pair<H> a, Pair<H> b, Pair<H> c) {
  return {v_fma(a.lo, b.lo, c.lo), v_fma(a.hi, b.hi, c.hi)};
}

// Division without the divider, for operands that `is_small_quotient` has passed.
RS_INLINE F32 small_quotient(F32 x, f32 divisor) {
  const f32 high = 1 / divisor, low = 1.0 / divisor - high;
  return RS_BYTES > 16 ? v_fma(x, splat<f32>(high), x * low) : x / divisor;
}

// Floor division of indices. An empty tensor may give a divisor of 0, and then nothing uses the result.
RS_INLINE i64 floor_div(i64 a, i64 b) { return b <= 0 ? 0 : a / b - (a % b < 0); }
template <class V> RS_INLINE V v_floor_div(V a, V b) {
  V q = v_quot(a, b), less = v_sub(q, v_quot(b, b));
  return v_where(v_lt(a, v_mul(q, b)), less, q);
}

}  // namespace restride
#pragma GCC visibility pop
