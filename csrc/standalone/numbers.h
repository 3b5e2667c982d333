// Python's arithmetic on numbers, where C++'s differs. `_standalone/numbers.py` writes the calls.
#pragma once
#include "../runtime/run.h"

namespace restride::python {

inline i64 floordiv(i64 a, i64 b) { return floor_quotient(a, b); }
template <class A, class B> double floordiv(A a, B b) { return __builtin_floor((double)a / b); }
template <class A, class B> auto mod(A a, B b) { return a - floordiv(a, b) * b; }

inline i64 pow(i64 base, i64 exponent) {
  i64 result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}
template <class A, class B> double pow(A base, B exponent) { return __builtin_pow(base, exponent); }

template <class A, class B> auto max(A a, B b) { return b > a ? b : a; }
template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
template <class A> A abs(A a) { return a < 0 ? -a : a; }

// As `scalar_bits` in `_ops/helper_calls.py`.
inline i64 bits(i64 value) { return value; }
inline i64 bits(bool value) { return value; }
inline i64 bits(double value) {
  i64 result;
  return __builtin_memcpy(&result, &value, sizeof result), result;
}

}  // namespace restride::python
