// One step of attention's running softmax. Each lane has a query, so nothing is combined across lanes.
#pragma once
#include "math.h"
#include "memory.h"

namespace restride {

// e^x for x <= 0. What would be subnormal is 0, since products with subnormals are slow.
RS_INLINE F32 exp_below_zero(F32 x) { return scaled_exp(isa::HAS_SCALE ? x : v_larger(splat<f32>(-87.f), x), x, -87.f); }

// Turns `keys` rows of scores into weights, relative to each query's largest score so far, which `tops` follows.
// `totals`, and the `values` rows of `results`, are scaled to match.
RS_OUTLINE inline void running_softmax(f32* scores, f32* tops, f32* totals, f32* results, i64 pitch, i64 keys, i64 queries, i64 values) {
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
