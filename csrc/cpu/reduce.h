// Accumulators for reductions along a vector axis. Unused lanes count as the identity.
#pragma once
#include "memory.h"

#pragma GCC visibility push(hidden)
namespace restride {

#define RS_COMBINER(name) \
  struct by_##name { template <class V> static RS_INLINE V of(V a, V b) { return v_##name(a, b); } };
RS_COMBINER(add) RS_COMBINER(mul) RS_COMBINER(min) RS_COMBINER(max) RS_COMBINER(and) RS_COMBINER(or)
RS_COMBINER(larger) RS_COMBINER(smaller)

// The result is in every lane.
template <class By, int Step = 1, class V> RS_INLINE V across_lanes(V v) {
  if constexpr (Step < lanes_of<V>) return across_lanes<By, 2 * Step>(By::of(v, swapped<Step>(v)));
  else return v;
}
template <class By, class H> RS_INLINE Pair<H> across_lanes(Pair<H> v) {
  H total = across_lanes<By>(By::of(v.lo, v.hi));
  return {total, total};
}

template <class By, class V> struct Total {
  V identity, running = identity;
  RS_INLINE void take(V v, All) { running = By::of(running, v); }
  RS_INLINE void take(V v, int n) { take(v_where(active(n), v, identity), All{}); }
  RS_INLINE V result() { return across_lanes<By>(running); }
};

// NaN is noted on the side, which keeps the chain from one vector to the next at one instruction.
template <class By> struct Extreme {
  F32 identity, running = identity;
  I32 nans{};
  RS_INLINE void take(F32 v, All) { running = By::of(v, running), nans |= v != v; }
  RS_INLINE void take(F32 v, int n) { take(v_where(active(n), v, identity), All{}); }
  RS_INLINE F32 result() { return lane_bits(nans) ? splat<f32>(__builtin_nanf("")) : across_lanes<By>(running); }
};
template <> struct Total<by_max, F32> : Extreme<by_larger> {};
template <> struct Total<by_min, F32> : Extreme<by_smaller> {};

// Short runs are summed in float32 and the runs in float64, so the error does not grow with the length.
template <> struct Total<by_add, F32> {
  F32 running;
  F64 settled{};
  u64 count = 0;
  static constexpr int RUN = 16;
  RS_INLINE void take(F32 v, All) {
    running += v;
    if (++count % RUN == 0) settled = v_add(settled, convert<f64>(running)), running = F32{};
  }
  RS_INLINE void take(F32 v, int n) { take(v_where(active(n), v, F32{}), All{}); }
  RS_INLINE F32 result() {
    if (count < RUN) return across_lanes<by_add>(running);
    return convert<f32>(across_lanes<by_add>(v_add(settled, convert<f64>(running))));
  }
};

}  // namespace restride
#pragma GCC visibility pop
