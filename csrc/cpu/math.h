// Math functions: the three that models spend their time in are inline for float32, and the rest come from the
// host's SLEEF, or from libm. The coefficients are minimax fits; tests/emit/test_cpu_math.py holds the errors.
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

}  // namespace restride
