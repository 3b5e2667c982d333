// A gather whose offsets are sorted and close together, as in a resize, done by contiguous loads and permutes.
#pragma once
#include "memory.h"

namespace restride {

// A gather from `extent` elements of `Size` bytes, `stride` apart, which is expected to lie within so many `Registers`.
template <int Size, int Registers> struct Window {
  static constexpr int PER_WORD = Size < 4 ? 4 / Size : 1, REACH = Registers * W * PER_WORD;
  I32 offsets, at;
  i64 stride, length, start;
  bool fits = true;
  RS_INLINE Window(I32 offsets, i64 stride, i64 extent, int n) : offsets(offsets), stride(stride) {
    const i64 end = (extent - 1) * stride, lowest = end < 0 ? end : 0;
    length = (end < 0 ? -end : end) + 1, start = lowest;
    if (length > REACH) {
      const i64 first = offsets[0] * stride, last = offsets[n - 1] * stride, latest = lowest + length - REACH;
      start = stride < 0 ? last : first, start = start < latest ? start : latest;
      fits = (stride < 0 ? first : last) - start < REACH;
    }
    at = offsets * (i32)stride - (i32)start;
  }
  RS_INLINE I32 words(const void* p, int n) const {
    const char* first = (const char*)p + start * Size + n * RS_BYTES;
    return length >= REACH ? read<I32>(first) : read_words(first, clamp(length * Size - n * RS_BYTES, RS_BYTES));
  }
};

template <class T, int Registers> RS_INLINE Vec<T> load(const T* p, const Window<sizeof(T), Registers>& window, int n) {
  if (sizeof(T) == 8 || !isa::HAS_PERMUTE) return gather(p, window.offsets, window.stride, n);
  if constexpr (isa::HAS_SLOW_CROSSING && sizeof(T) == 4 && Registers > 3)  // So many permutes take longer than a gather.
    if (__builtin_constant_p(n) && n == W) return gather(p, window.offsets, window.stride, All{});
  if constexpr (sizeof(T) < 8) {
    I32 found;
    if (__builtin_expect(window.fits, 1)) {
      const I32 word = window.at >> (window.PER_WORD / 2);
      RS_UNROLL for (int k = 0; k < Registers; k += 2) {
        const I32 more = k + 1 < Registers ? isa::permute_two(window.words(p, k), window.words(p, k + 1), word) : isa::permute(window.words(p, k), word);
        found = k == 0 ? more : word >= k * W ? more : found;
      }
      found >>= (window.at & (window.PER_WORD - 1)) * (int)(8 * sizeof(T));
    } else {  // An inline gather: a call here would make the fast path spill its registers.
      found = I32{};
      for (int i = 0; i < n; i++) {
        const i64 offset = isa::permute(window.offsets, splat<i32>(i))[0];
        found = ramp() == i ? splat<i32>(((const typename IntOf<sizeof(T)>::type*)p)[offset * window.stride]) : found;
      }
    }
    if constexpr (sizeof(T) == 4) return (Vec<T>)found;
    else return unpack_low<T>(found);
  }
}

}  // namespace restride
