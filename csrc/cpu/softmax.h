// One step of attention's running softmax. Each lane has a query, so nothing is combined across lanes.
#pragma once
#include "math.h"
#include "memory.h"

namespace restride {

// e^(x * scale) for x <= 0, to within 3 ulp and a part in 10^7 of the exponent. What would be subnormal is 0, since
// products with subnormals are slow.
struct ExpBelowZero {
  F32 least, to_binary;
  RS_INLINE explicit ExpBelowZero(f64 scale) : least(splat<f32>(-87.5 / scale)), to_binary(splat<f32>(LOG2_E * scale)) {}
  RS_INLINE F32 operator()(F32 given) const {
    const F32 x = v_larger(least, given), n_plus_rounder = mad(x, to_binary, splat<f32>(ROUNDER));
    const F32 r = mad(x, to_binary, ROUNDER - n_plus_rounder);
    return polynomial(r, 2.6529455e-3f, 1.9343026e-2f, 1.1101467e-1f, 4.8044485e-1f, 1.386294f, 2.f) * half_power(n_plus_rounder);
  }
};

// Turns `keys` rows of scores, each times a positive `scale`, into weights. They are relative to each query's largest score
// so far, which `tops` follows. `totals`, and the `values` rows of `results`, are scaled to match.
RS_OUTLINE inline void running_softmax(f64 scale, f32* scores, f32* tops, f32* totals, f32* results, i64 pitch, i64 keys, i64 queries, i64 values) {
  const ExpBelowZero exp_below_zero(scale);
  for (i64 q = 0; q < queries; q += W) {
    const F32 before = read<F32>(tops + q);
    F32 top = before, other = before, total{};
    _Pragma("GCC unroll 4") for (i64 k = 0; k < keys; k++) {  // Two maxima alternate, to hide their latency.
      const F32 larger = v_larger(read<F32>(scores + k * pitch + q), other);
      other = top, top = larger;
    }
    top = v_larger(top, other);
    const F32 shift = top == -__builtin_inff() ? F32{} : top, fade = exp_below_zero(before - shift);
    _Pragma("GCC unroll 2") for (i64 k = 0; k < keys; k++) {
      const F32 weight = exp_below_zero(read<F32>(scores + k * pitch + q) - shift);
      write(scores + k * pitch + q, weight), total += weight;
    }
    write(tops + q, top), write(totals + q, read<F32>(totals + q) * fade + total);
    if (lane_bits(fade != 1.f))
      for (i64 v = 0; v < values; v++) write(results + v * pitch + q, read<F32>(results + v * pitch + q) * fade);
  }
}

}  // namespace restride
