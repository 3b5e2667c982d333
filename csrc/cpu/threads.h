// Sharing a kernel's outer loops among threads, as a kernel sees it. `runtime/team.h` has the rest.
#pragma once
#include "base.h"

namespace restride {

// A range of the flattened iterations of nested loops, relative to the start of the current loop.
struct Share {
  i64 begin, end;
  // `below` is the number of flattened indices in one step of this loop.
  RS_INLINE i64 first(i64 below) const { return begin > 0 ? begin / below : 0; }
  RS_INLINE i64 stop(i64 below, i64 extent) const { return end >= below * extent ? extent : (end + below - 1) / below; }
  RS_INLINE Share within(i64 i, i64 below) const { return {begin - i * below, end - i * below}; }
};

// The indices that nobody has taken yet from one thread's part, on a cache line of their own.
struct alignas(64) Part { i64 next, end; };

// Work stealing. A thread takes chunks of its own part, which may still be in its cache from the last kernel, and then
// steals from its neighbours'. Cores differ in speed and rows in cost, so a static split would wait for the slowest.
struct Shares {
  static constexpr i64 NEIGHBOURS = 3;
  Part* parts;
  i64 count, least, at, stop;  // Visits the parts [at, stop) modulo `count`. A chunk has `least` indices or more.
  RS_OUTLINE bool take(Share& share) {
    for (; at < stop; at++) {
      Part& part = parts[at < count ? at : at - count];
      for (i64 begin = __atomic_load_n(&part.next, __ATOMIC_RELAXED); begin < part.end;) {
        const i64 left = part.end - begin, end = begin + (left < 2 * least ? left : larger(left / 3, least));
        if (__atomic_compare_exchange_n(&part.next, &begin, end, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
          return share = {begin, end}, true;
      }
    }
    return false;
  }
};

using Task = int (*)(const i64* args, Shares);
struct Team;

}  // namespace restride
