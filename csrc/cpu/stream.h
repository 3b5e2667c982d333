// Stores that bypass the caches, which spares reading the output's lines from memory first.
#pragma once
#include "memory.h"

#pragma GCC visibility push(hidden)
namespace restride {

constexpr int LINE = 64;
template <class T> constexpr int ALIGNMENT = W * sizeof(T) < LINE ? W * sizeof(T) : LINE;
template <class T> RS_INLINE bool is_aligned(const T* p) { return (u64)p % ALIGNMENT<T> == 0; }
template <class T> RS_INLINE i64 until_aligned(const T* p) { return -(u64)p % ALIGNMENT<T> / sizeof(T); }

// Streams an aligned vector, if its run has the whole line: the run has `before` elements before p, and `left` from p on.
// Anything else is an ordinary store. A line that gets both kinds takes many times as long.
template <class T, class On> RS_INLINE void stream(T* p, Vec<T> v, On on, i64 before = LINE, i64 left = LINE) {
#if RS_BYTES > 16
  if constexpr (same<On, All>) {
    auto put = [](void* p, auto v) __attribute__((always_inline)) { asm("vmovntdq %1, %0" : "=m"(*(char(*)[RS_BYTES])p) : "v"(v)); };
    if (is_aligned(p) && (ALIGNMENT<T> == LINE || ((u64)p % LINE ? before >= W : left >= 2 * W))) {
      if constexpr (sizeof(T) == 4) return put(p, v);
      else return put(p, v.lo), put(p + W / 2, v.hi);
    }
  }
#endif
  store(p, v, on);
}

// Other threads see streamed stores only after this.
RS_INLINE void end_streaming() {
#if RS_BYTES > 16
  asm volatile("sfence" ::: "memory");
#endif
}

}  // namespace restride
#pragma GCC visibility pop

// As RS_VECTORS, with a partial vector first as well, after which the stores that begin at `first` are aligned.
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
