// Full registers of 8- or 16-bit elements, for copies and wrapping arithmetic, which need no widening to 32 bits.
#pragma once
#include "memory.h"

namespace restride {

template <class T> constexpr int PACKED = RS_BYTES / sizeof(T);
template <class T> using Full = Raw<Bits<T>, PACKED<T>>;

template <class T> RS_INLINE Full<T> repeated(Vec<T> v) { return pack<T>(v)[0] - Full<T>{}; }

// Lane i is p[i * Step], for i below n.
template <int Step, class T> RS_INLINE Full<T> load_packed(const T* p, int n) {
  constexpr int N = PACKED<T>;
  if constexpr (Step == 1) return (Full<T>)read_words(p, n * sizeof(T));
  if (n == N) return swapped<8 / sizeof(T) - 1>((Full<T>)reversed(read<HalfI64>(p + 1 - N)));
  Full<T> v{};
  for (int i = 0; i < n; i++) v[i] = p[-i];
  return v;
}

template <class T> RS_INLINE void store_packed(T* p, Full<T> v, int n) {
  if (__builtin_constant_p(n) && n == PACKED<T>) write(p, v);
  else write_part(p, v, n * sizeof(T));
}

}  // namespace restride

// A loop over full registers of T, whose tail overlaps the previous step. A shorter range is one step of `on` elements.
#define RS_PACKED(T, i, start, stop, ...)                                                                \
  if (const i64 last = (stop) - PACKED<T>; last >= (start)) {                                            \
    for (i64 i = start;; i = i + PACKED<T> < last ? i + PACKED<T> : last) {                              \
      constexpr int on = PACKED<T>;                                                                      \
      __VA_ARGS__                                                                                        \
      if (i == last) break;                                                                              \
    }                                                                                                    \
  } else {                                                                                               \
    const i64 i = start;                                                                                 \
    const int on = (stop) - (start);                                                                     \
    __VA_ARGS__                                                                                          \
  }
