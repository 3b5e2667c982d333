// Math functions: those that models spend their time in are inline, and the rest come from the host's SLEEF, or
// from libm. The float32 coefficients are minimax fits; tests/emit/test_cpu_math.py holds the errors.
#pragma once
#include "arithmetic.h"
#include "host.h"

namespace restride {

struct Routine {
  const char *scalar_name, *vector_name;
  void *scalar, *vector;
};

// Calls SLEEF's vector function if the host has it, and otherwise libm's on each lane.
template <class V, class... More> RS_OUTLINE V call(Routine& routine, V a, More... more) {
  if (!__atomic_load_n(&routine.scalar, __ATOMIC_ACQUIRE)) {
    routine.vector = isa::HAS_SLEEF ? host->find_math(routine.vector_name) : nullptr;
    __atomic_store_n(&routine.scalar, host->find_math(routine.scalar_name), __ATOMIC_RELEASE);
  }
  if (routine.vector) return ((V(*)(V, More...))routine.vector)(a, more...);
  using T = decltype(lane(a, 0));
  for (int i = 0; i < lanes_of<V>; i++) a[i] = ((T(*)(T, decltype(lane(more, 0))...))routine.scalar)(a[i], more[i]...);
  return a;
}

// SLEEF's names hold the lane type, the lane count and the error bound, as in Sleef_logf8_u10.
#define RS_SLEEF_NAME(name, floats, doubles, ulps) (same<V, F32> ? "Sleef_" #name #floats ulps : "Sleef_" #name #doubles ulps)
#define RS_SLEEF(name, ulps) \
  W == 16 ? RS_SLEEF_NAME(name, f16, d8, ulps) : W == 8 ? RS_SLEEF_NAME(name, f8, d4, ulps) : RS_SLEEF_NAME(name, f4, d2, ulps)
#define RS_CALL(name, ulps, ...)                                                   \
  static Routine routine{same<V, F32> ? #name "f" : #name, RS_SLEEF(name, ulps)}; \
  return call(routine, __VA_ARGS__)
#define RS_MATH1(name, ulps) RS_UNARY(v_##name, RS_CALL(name, ulps, a))
#define RS_MATH2(name, ulps) RS_BINARY(v_##name, RS_CALL(name, ulps, a, b))

RS_MATH1(exp, "_u10") RS_MATH1(exp2, "_u10") RS_MATH1(expm1, "_u10")
RS_MATH1(log, "_u10") RS_MATH1(log2, "_u10") RS_MATH1(log10, "_u10") RS_MATH1(log1p, "_u10")
RS_MATH1(sin, "_u35") RS_MATH1(cos, "_u35") RS_MATH1(tan, "_u10")
RS_MATH1(asin, "_u10") RS_MATH1(acos, "_u10") RS_MATH1(atan, "_u10") RS_MATH1(tanh, "_u10")
RS_MATH1(erf, "_u10") RS_MATH1(erfc, "_u15") RS_MATH1(lgamma, "_u10")
RS_MATH2(pow, "_u10") RS_MATH2(atan2, "_u10") RS_MATH2(hypot, "_u05") RS_MATH2(nextafter, "")
// SLEEF's forms of those marked "-" fail on large arguments. The mark matches no symbol, so libm is used.
RS_MATH1(sinh, "-") RS_MATH1(cosh, "-") RS_MATH1(asinh, "-") RS_MATH1(acosh, "-") RS_MATH1(atanh, "_u10")
RS_MATH2(fmod, "-")

// a * b + c, fused where that is free.
template <class V> RS_INLINE V mad(V a, V b, V c) { return isa::HAS_FMA ? v_fma(a, b, c) : v_add(v_mul(a, b), c); }

template <class T, class... Rest> RS_INLINE Vec<T> polynomial(Vec<T> x, T highest, Rest... rest) {
  Vec<T> sum = splat<T>(highest);
  ((sum = mad(sum, x, splat<T>(rest))), ...);
  return sum;
}

constexpr f64 LOG2_E = 1.4426950408889634;

// NaN stays NaN.
RS_INLINE F32 at_most(F32 x, f32 limit) { return v_smaller(splat<f32>(limit), x); }

// e^x as 2^n * (1 + excess), where the second factor lies within a square root of 2 from 1.
struct Exponential {
  F32 rounded, excess;  // The first is n + ROUNDER + lift.
  RS_INLINE explicit Exponential(F32 x, f32 lift = 0) : rounded(mad(x, splat<f32>(LOG2_E), splat<f32>(ROUNDER + lift))) {
    const F32 n = rounded - (ROUNDER + lift), r = mad(n, splat<f32>(2.12194440e-4f), mad(n, splat<f32>(-0.693359375f), x));
    const F32 square = r * r;  // Estrin's scheme, since latency limits the speed.
    const F32 high = mad(square, splat<f32>(1.3814467e-3f), polynomial(r, 8.368781e-3f, 4.1668393e-2f));
    excess = mad(mad(high, square, polynomial(r, 1.666652e-1f, 4.9999994e-1f)), square, r);
  }
};
RS_INLINE F32 v_exp(F32 x) {
  constexpr f32 LEAST = -104, MOST = 89;
  if constexpr (isa::HAS_SCALE) {
    const Exponential e(at_most(x, MOST));
    return isa::scale_or_zero(e.excess + 1.f, e.rounded, x, LEAST);
  }
  constexpr f32 LIFT = 26;  // One power of 2 then reaches from the least subnormal up to e^70.
  const Exponential e(v_larger(splat<f32>(LEAST), x), LIFT);
  if (__builtin_expect(isa::lane_bits(x > 70.f), 0))
    return x > MOST ? splat<f32>(__builtin_inff()) : isa::scale_or_zero(e.excess + 1.f, e.rounded - LIFT, x, LEAST);
  return polynomial(e.excess, 0x1p-25f, 0x1p-25f) * (x < LEAST ? F32{} : half_power(e.rounded));
}

// The same bits as 1 + v_exp(x), as in a sigmoid. What would be subnormal is lost in the sum, so one factor can scale.
RS_INLINE F32 one_plus_exp(F32 x) {
  const Exponential e(at_most(v_larger(splat<f32>(-80.f), x), 89.f));
  return mad(polynomial(e.excess, 2.f, 2.f), half_power(e.rounded), splat<f32>(1.f));
}

// In float64, so that nearly every result rounds as eager's does. Recurrences magnify even the last bit.
RS_INLINE F32 v_tanh(F32 x) {
  F64 a = convert<f64>(v_larger(splat<f32>(-9.25f), at_most(x, 9.25f))), z = v_mul(a, a);
  F64 p = polynomial(z, 3.58134023870e-11, 1.09694958463e-7, 4.20173231910e-5, 4.41603478669e-3, 0.140917786435251, 1.);
  F64 q = polynomial(z, 2.89607743448e-9, 2.57996531251e-6, 4.98924286536e-4, 2.91664086960e-2, 0.474251119408415, 1.);
  return convert<f32>(v_div(v_mul(a, p), q));
}

RS_INLINE F32 v_erf(F32 x) {
  F32 z = at_most(x * x, 3.92f * 3.92f);  // From there on the quotient grows with x, past 1.
  F32 p = polynomial(z, 2.050085e-6f, 2.8488386e-4f, 3.7656538e-3f, 5.2748837e-2f, 1.9040728e-1f, 1.1283791f);
  F32 q = polynomial(z, 3.8091748e-5f, 1.162545e-3f, 1.4969289e-2f, 1.1410946e-1f, 5.020768e-1f, 1.f);
  return v_larger(splat<f32>(-1.f), at_most(x * p / q, 1.f));
}

// The forms below need fused multiply-adds, and cover the usual arguments. Only the other lanes take the host's
// result, so that no result depends on its neighbours.
#define RS_USUALLY_OF(V, Register, name, is_usual, value, ...)                                                 \
  if constexpr (!isa::HAS_FMA) return v_##name<Register>(__VA_ARGS__);                                         \
  const I32 usual = is_usual;                                                                                  \
  const V result = value;                                                                                      \
  return __builtin_expect(isa::lane_bits(~usual), 0) ? v_where(usual, result, v_##name<Register>(__VA_ARGS__)) : result
#define RS_USUALLY(name, is_usual, value) \
  RS_INLINE F32 v_##name(F32 x) { RS_USUALLY_OF(F32, F32, name, is_usual, value, x); }

RS_INLINE F32 exponential_less_one(F32 x) {
  if (!isa::lane_bits(x != 0.f)) return x;  // As in an ELU of positive numbers.
  const Exponential e(v_larger(splat<f32>(-20.f), x));
  const F32 power = 2.f * half_power(e.rounded);
  return v_copysign(mad(power, e.excess, power - 1.f), x);
}
RS_USUALLY(expm1, x < 88.f, exponential_less_one(x))

// The k that brings x / 2^k within a square root of 2 from 1.
RS_INLINE I32 nearest_exponent(F32 x) { return (I32)((U32)x - 0x3f3504f3) >> 23; }
RS_INLINE F32 over_power(F32 x, I32 k) { return (F32)((U32)x - ((U32)k << 23)); }

// `scale` times the natural logarithm of 2^k * (1 + f). Constants have two parts, so powers of the base come out whole.
RS_INLINE F32 logarithm(I32 exponent, F32 f, f64 scale) {
  const f64 step = scale / LOG2_E;
  const F32 k = convert<f32>(exponent), square = f * f;
  const F32 high = polynomial(f, -0.0763442963f, 0.127615497f, -0.131601945f, 0.142017618f, -0.166233569f);
  const F32 low = polynomial(f, 0.200012267f, -0.250008225f, 0.333333313f, -0.5f);
  const F32 tail = square * mad(high, square * square, low);
  const F32 small = mad(f, splat<f32>(scale - (f32)scale), k * (f32)(step - (f32)step));
  return mad(k, splat<f32>(step), mad(f, splat<f32>(scale), mad(tail, splat<f32>(scale), small)));
}
RS_INLINE F32 logarithm(F32 x, f64 scale) {
  const I32 k = nearest_exponent(x);
  return logarithm(k, over_power(x, k) - 1.f, scale);
}
RS_INLINE F32 logarithm_of_one_plus(F32 x) {
  const I32 k = nearest_exponent(x + 1.f);
  const F32 shrink = over_power(splat<f32>(1.f), k);
  return v_copysign(logarithm(k, mad(x, shrink, shrink - 1.f), 1), x);
}
RS_INLINE I32 is_positive_normal(F32 x) { return (U32)x - 0x00800000 < 0x7f000000; }
RS_USUALLY(log, is_positive_normal(x), logarithm(x, 1))
RS_USUALLY(log2, is_positive_normal(x), logarithm(x, LOG2_E))
RS_USUALLY(log10, is_positive_normal(x), logarithm(x, 0.4342944819032518))
RS_USUALLY(log1p, (x > -1.f) & (x < 1e37f), logarithm_of_one_plus(x))

// The sine of |x| plus some quarter turns, with its sign flipped where `sign` has that bit.
RS_INLINE F32 sine(F32 x, u32 quarters, U32 sign) {
  const F32 size = v_abs(x), rounded = mad(size, splat<f32>(0.636619772f), splat<f32>(ROUNDER)), n = rounded - ROUNDER;
  const F32 near = mad(n, splat<f32>(0x1.777a5cp-25f), mad(n, splat<f32>(-0x1.921fb6p+0f), size));
  const F32 r = mad(n, splat<f32>(0x1.ee59dap-50f), near), z = r * r;
  const F32 odd = mad(polynomial(z, -0.000195135392f, 0.00833214819f, -0.166666538f), z * r, r);
  const F32 even = polynomial(z, 2.44311632e-5f, -0.0013887299f, 0.0416666456f, -0.5f, 1.f);
  const U32 quadrant = (U32)rounded - (U32)splat<f32>(ROUNDER) + quarters;
  return (F32)((U32)((quadrant & 1) == 0 ? odd : even) ^ (((quadrant << 30) ^ sign) & 0x80000000));
}
RS_USUALLY(sin, v_abs(x) < 32768.f, sine(x, 0, (U32)x))
RS_USUALLY(cos, v_abs(x) < 32768.f, sine(x, 1, U32{}))

// float64. The coefficients are those of the Taylor series.
using HalfU64 = Raw<u64, W / 2>;
constexpr f64 WIDE_ROUNDER = 0x1.8p52, LN2_HIGH = 0x1.62e42fefp-1, LN2_LOW = 0x1.473de6af278edp-34;

// The sum of x^k / (k + From)! up to the term with To!.
template <int From, int To> RS_INLINE HalfF64 exponential_series(HalfF64 x, f64 coefficient) {
  if constexpr (From == To) return coefficient - HalfF64{};
  else return mad(exponential_series<From + 1, To>(x, coefficient / (From + 1)), x, coefficient - HalfF64{});
}
// The sum of z^k * 2 / (2k + From) up to the term over To.
template <int From, int To> RS_INLINE HalfF64 artanh_series(HalfF64 z) {
  if constexpr (From == To) return 2. / From - HalfF64{};
  else return mad(artanh_series<From + 2, To>(z), z, 2. / From - HalfF64{});
}

// e^x, where that is a normal number.
template <int Degree> RS_INLINE HalfF64 exponential(HalfF64 x) {
  const HalfF64 rounded = mad(x, LOG2_E - HalfF64{}, WIDE_ROUNDER - HalfF64{}), n = WIDE_ROUNDER - rounded;
  const HalfF64 r = mad(n, LN2_LOW - HalfF64{}, mad(n, LN2_HIGH - HalfF64{}, x));
  return (HalfF64)((HalfU64)exponential_series<0, Degree>(r, 1) + ((HalfU64)rounded << 52));
}
RS_INLINE F64 v_exp(F64 x) {
  RS_USUALLY_OF(F64, HalfF64, exp, v_lt(v_abs(x), splat<f64>(708)), (F64{exponential<13>(x.lo), exponential<13>(x.hi)}), x);
}

// With x = 2^k * (1 + f), log(1 + f) is 2 * artanh(f / (2 + f)). Its first term, f, is exact.
template <int Degree> RS_INLINE HalfF64 logarithm(HalfF64 x) {
  const HalfU64 biased = ((HalfU64)x + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd)) >> 52;
  const HalfF64 k = (HalfF64)(biased | 0x4330000000000000) - (0x1p52 + 1023);
  const HalfF64 f = (HalfF64)((HalfU64)x - ((biased - 1023) << 52)) - 1., s = f / (f + 2.), z = s * s;
  const HalfF64 tail = mad(s, mad(z, artanh_series<3, Degree>(z), -f), k * LN2_LOW);
  return mad(k, LN2_HIGH - HalfF64{}, f + tail);
}
RS_INLINE F64 v_log(F64 x) {
  const I32 is_normal = v_le(splat<f64>(0x1p-1022), x) & v_lt(x, splat<f64>(__builtin_inf()));
  RS_USUALLY_OF(F64, HalfF64, log, is_normal, (F64{logarithm<21>(x.lo), logarithm<21>(x.hi)}), x);
}

// In float64, so that nearly every result is rounded correctly.
RS_INLINE F32 power_of_size(F32 x, F32 y) {
  auto half = [](HalfF64 x, HalfF64 y) __attribute__((always_inline)) {
    return exponential<8>(v_larger(v_smaller(y * logarithm<13>(x), 200. - HalfF64{}), -200. - HalfF64{}));
  };
  const F64 base = convert<f64>(v_abs(x)), exponent = convert<f64>(y);
  return x == 0.f ? F32{} : convert<f32>(F64{half(base.lo, exponent.lo), half(base.hi, exponent.hi)});
}
RS_INLINE F32 v_pow(F32 x, F32 y) {
  const I32 is_whole = v_trunc(y) == y, is_odd = is_whole & (v_trunc(y * 0.5f) != y * 0.5f);
  const I32 is_finite = (v_abs(x) < __builtin_inff()) & (v_abs(y) < __builtin_inff());
  const I32 is_defined = (x > 0.f) | (x == 0.f ? y > 0.f : is_whole);
  RS_USUALLY_OF(F32, F32, pow, is_finite & is_defined, v_copysign(power_of_size(x, y), (F32)((I32)x & is_odd)), x, y);
}

}  // namespace restride
