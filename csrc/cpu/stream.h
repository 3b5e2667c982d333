// Streaming (non-temporal) stores bypass the caches, which spares reading the output's lines from memory first.
#pragma once
#include "packed.h"

namespace restride {

constexpr int LINE = 64;
template <class T, int N> constexpr int ALIGNMENT = smaller(N * sizeof(T), LINE);
template <int N = W, class T> RS_INLINE bool is_aligned(const T* p) { return (u64)p % ALIGNMENT<T, N> == 0; }
template <class T> RS_INLINE void prefetch_if_misaligned(const T* p) { if (!is_aligned(p)) prefetch(p); }
template <int N, class T> RS_INLINE i64 until_aligned(const T* p) { return -(u64)p % ALIGNMENT<T, N> / sizeof(T); }

// A cache line that gets both streaming and ordinary stores is many times slower. So N elements are streamed only if they
// are aligned and their run of stores covers the whole line. The run has `before` elements before p, and `left` from p on.
template <int N, class T> RS_INLINE bool may_stream(const T* p, i64 before, i64 left) {
  const i64 place = (u64)p % LINE / sizeof(T);
  const bool is_covered = ALIGNMENT<T, N> == LINE || (before >= place && place + left >= (i64)(LINE / sizeof(T)));
  return isa::HAS_STREAMING_STORES && is_aligned<N>(p) && is_covered;
}

template <class T, class On> RS_INLINE void stream(T* p, Vec<T> v, On on, i64 before = LINE, i64 left = LINE) {
  if (!same<On, All> || !may_stream<W>(p, before, left)) store(p, v, on);
  else if constexpr (sizeof(T) == 8) isa::write_streaming(p, v.lo), isa::write_streaming(p + W / 2, v.hi);
  else isa::write_streaming(p, pack<T>(v));
}
template <class T> RS_INLINE void stream_packed(T* p, Full<T> v, int n, i64 before = LINE, i64 left = LINE) {
  if (n == PACKED<T> && may_stream<PACKED<T>>(p, before, left)) isa::write_streaming(p, v);
  else store_packed(p, v, n);
}
using isa::end_streaming;

}  // namespace restride

// Steps of N elements, with a peeled partial one in front, which aligns the stores that begin at `first`.
#define RS_ALIGNED(N, whole, i, start, stop, first, ...)             \
  {                                                                  \
    i64 i = start, part = until_aligned<N>(first);                   \
    if (part > (stop) - i) part = (stop) - i;                        \
    for (bool is_last = false;; is_last = true, part = (stop) - i) { \
      if (const int on = part) {                                     \
        __VA_ARGS__                                                  \
      }                                                              \
      if (is_last) break;                                            \
      for (i += part; i + N <= stop; i += N) {                       \
        constexpr auto on = whole;                                   \
        __VA_ARGS__                                                  \
      }                                                              \
    }                                                                \
  }
#define RS_ALIGNED_VECTORS(...) RS_ALIGNED(W, All{}, __VA_ARGS__)
#define RS_ALIGNED_PACKED(T, ...) RS_ALIGNED(PACKED<T>, PACKED<T>, __VA_ARGS__)
