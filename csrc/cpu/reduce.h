// Accumulators for reductions along a vector axis. Unused lanes count as the identity.
#pragma once
#include "memory.h"

namespace restride {

#define RS_COMBINER(name) \
  struct by_##name { template <class V> static RS_INLINE V of(V a, V b) { return v_##name(a, b); } };
RS_COMBINER(add) RS_COMBINER(mul) RS_COMBINER(min) RS_COMBINER(max) RS_COMBINER(and) RS_COMBINER(or)
RS_COMBINER(larger) RS_COMBINER(smaller)

// A horizontal reduction, with the result in every lane.
template <class By, int Step = 1, class V> RS_INLINE V across_lanes(V v) {
  if constexpr (Step < lanes_of<V>) return across_lanes<By, 2 * Step>(By::of(v, swapped<Step>(v)));
  else return v;
}
template <class By, class H> RS_INLINE Pair<H> across_lanes(Pair<H> v) {
  H total = across_lanes<By>(By::of(v.lo, v.hi));
  return {total, total};
}

template <class By, class V, bool = isa::HAS_NAN_MAX> struct Total {
  V identity, running = identity;
  RS_INLINE void take(V v, All) { running = By::of(running, v); }
  RS_INLINE void take(V v, int n) { take(v_where(active(n), v, identity), All{}); }
  RS_INLINE V result() { return across_lanes<By>(running); }
};

// Combines lane i into p[offsets[i] * stride], in order.
template <class By, class T, class I> RS_INLINE void scatter_by(T* p, Vec<T> v, I offsets, i64 stride, int n) {
  const auto* places = (const decltype(lane(offsets, 0))*)&offsets;
  RS_UNROLL for (int i = 0; i < n; i++) {
    T &total = p[places[i] * stride], term = ((const T*)&v)[i];
    if constexpr (same<By, by_add>) total += term;
    else if constexpr (same<By, by_mul>) total *= term;
    else total = (same<By, by_max> ? term > total : term < total) || term != term ? term : total;
  }
}

// An inclusive prefix scan of the lanes, starting from `carry`, which is updated to the last lane's result.
template <class By, int Step = 1, class V, int... I> RS_INLINE V scan(V v, V identity, V& carry, Seq<I...> lanes) {
  constexpr int N = sizeof...(I);
  if constexpr (Step < N) {
    return scan<By, 2 * Step>(By::of(shuffle<(I < Step ? N : I - Step)...>(v, identity), v), identity, carry, lanes);
  } else {
    const V before = carry;
    carry = By::of(before, shuffle<(I * 0 + N - 1)...>(v, v));
    return By::of(before, v);
  }
}
template <class By, class V> struct Scan {
  V identity, carry = identity;
  RS_INLINE V take(V v, int n) { return scan<By>(v_where(active(n), v, identity), identity, carry, CountTo<W>{}); }
};
template <class By, class H> struct Scan<By, Pair<H>> {
  Pair<H> identity;
  H carry = identity.lo;
  RS_INLINE H take(H v) { return scan<By>(v, identity.lo, carry, CountTo<W / 2>{}); }
  RS_INLINE Pair<H> take(Pair<H> v, int n) { return v = v_where(active(n), v, identity), Pair<H>{take(v.lo), take(v.hi)}; }
};

// Where max and min drop NaNs, a separate mask tracks them, so that the loop-carried dependency stays one instruction.
template <class By> struct Extreme {
  F32 identity, running = identity;
  I32 nans{};
  RS_INLINE void take(F32 v, All) { running = By::of(v, running), nans |= v != v; }
  RS_INLINE void take(F32 v, int n) { take(v_where(active(n), v, identity), All{}); }
  RS_INLINE F32 result() { return lane_bits(nans) ? splat<f32>(__builtin_nanf("")) : across_lanes<By>(running); }
};
template <> struct Total<by_max, F32, false> : Extreme<by_larger> {};
template <> struct Total<by_min, F32, false> : Extreme<by_smaller> {};

// Short runs are summed in float32 and the runs in float64, so the error does not grow with the length.
template <> struct Total<by_add, F32> {
  F32 running, other{};  // Two accumulators alternate, to hide the latency of addition.
  F64 settled{};
  int count = 0;
  bool has_settled = false;
  static constexpr int RUN = 32;
  RS_INLINE void take(F32 v, All on) {
    const F32 sum = other + v;
    other = running, running = sum;
    if (!on.counts_for || (count += on.counts_for) < RUN) return;
    settled = v_add(settled, convert<f64>(running + other)), running = other = F32{};
    count = 0, has_settled = true;
  }
  RS_INLINE void take(F32 v, int n) { take(v_where(active(n), v, F32{}), All{}); }
  RS_INLINE F32 result() {
    running += other;
    if (!has_settled) return across_lanes<by_add>(running);
    return convert<f32>(across_lanes<by_add>(v_add(settled, convert<f64>(running))));
  }
};

}  // namespace restride
