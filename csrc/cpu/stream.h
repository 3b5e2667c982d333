// Streaming (non-temporal) stores bypass the caches, which spares reading the output's lines from memory first.
#pragma once
#include "memory.h"

namespace restride {

constexpr int LINE = 64;
template <class T> constexpr int ALIGNMENT = W * sizeof(T) < LINE ? W * sizeof(T) : LINE;
template <class T> RS_INLINE bool is_aligned(const T* p) { return (u64)p % ALIGNMENT<T> == 0; }
template <class T> RS_INLINE i64 until_aligned(const T* p) { return -(u64)p % ALIGNMENT<T> / sizeof(T); }

// A cache line that gets both streaming and ordinary stores is many times slower. So a vector is streamed only if it is
// aligned and its run of stores covers the whole line. The run has `before` elements before p, and `left` from p on.
template <class T, class On> RS_INLINE void stream(T* p, Vec<T> v, On on, i64 before = LINE, i64 left = LINE) {
  if constexpr (isa::HAS_STREAMING_STORES && same<On, All>) {
    if (is_aligned(p) && (ALIGNMENT<T> == LINE || ((u64)p % LINE ? before >= W : left >= 2 * W))) {
      if constexpr (sizeof(T) == 4) return isa::write_streaming(p, v);
      else return isa::write_streaming(p, v.lo), isa::write_streaming(p + W / 2, v.hi);
    }
  }
  store(p, v, on);
}
using isa::end_streaming;

}  // namespace restride

// RS_VECTORS with a peeled partial vector in front, which aligns the stores that begin at `first`.
#define RS_ALIGNED_VECTORS(i, start, stop, first, ...)                  \
  {                                                                     \
    i64 i = start, part = until_aligned(first);                         \
    if (part > (stop) - i) part = (stop) - i;                           \
    for (bool is_last = false;; is_last = true, part = (stop) - i) {    \
      if (const int on = part) {                                        \
        __VA_ARGS__                                                     \
      }                                                                 \
      if (is_last) break;                                               \
      for (i += part; i + W <= stop; i += W) {                          \
        constexpr All on;                                               \
        __VA_ARGS__                                                     \
      }                                                                 \
    }                                                                   \
  }
