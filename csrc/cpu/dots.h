// The accumulators of N dot products whose vectors run along the summed axis.
#pragma once
#include "math.h"
#include "reduce.h"

namespace restride {

// Lanes whose bit `Bit` is clear get a's lane plus its neighbour across that bit, and the others get b's.
template <int Bit, int... I> RS_INLINE F32 fold_two(F32 a, F32 b, Seq<I...>) {
  return shuffle<(I & Bit ? W + I : I)...>(a, b) + shuffle<(I & Bit ? W + (I ^ Bit) : I ^ Bit)...>(a, b);
}

template <int N> struct Dots {
  F32 sums[(N + 3) / 4 * 4]{};
  template <int I> RS_INLINE void take(F32 a, F32 b, All) { isa::add_product(sums[I], a, b); }
  template <int I> RS_INLINE void take(F32 a, F32 b, int n) {
    take<I>(v_where(active(n), a, F32{}), v_where(active(n), b, F32{}), All{});
  }
  // In the first lane. Four neighbours are folded together, and the compiler shares that work among their results.
  template <int I> RS_INLINE F32 result() const {
    constexpr CountTo<W> lanes;
    const F32* four = sums + I / 4 * 4;
    const F32 folded = fold_two<2>(fold_two<1>(four[0], four[1], lanes), fold_two<1>(four[2], four[3], lanes), lanes);
    return swapped<I % 4>(across_lanes<by_add, 4>(folded));
  }
};

}  // namespace restride
