// Stores that bypass the caches, which spares reading the output's lines from memory first.
#pragma once
#include "memory.h"

#pragma GCC visibility push(hidden)
namespace restride {

RS_INLINE bool is_aligned(const void* p) { return (u64)p % RS_BYTES == 0; }

// Streams whole aligned registers. Anything else is an ordinary store.
template <class T, class On> RS_INLINE void stream(T* p, Vec<T> v, On on) {
#if RS_BYTES > 16
  if constexpr (same<On, All>) {
    auto put = [](void* p, auto v) __attribute__((always_inline)) { asm("vmovntdq %1, %0" : "=m"(*(char(*)[RS_BYTES])p) : "v"(v)); };
    if (is_aligned(p)) {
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
    i64 i = start, part = -(u64)(first) % RS_BYTES / sizeof *(first);   \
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
