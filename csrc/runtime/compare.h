// Whether frozen weights still equal the copies that `_runtime/once.py` keeps of them.
#pragma once
#include "team.h"

namespace restride {

// `count` pieces of `bytes`, which lie `step` bytes apart in the weight, and side by side in the copy.
struct Watched {
  const char *weight, *copy;
  i64 count, bytes, step;

  bool has_changed() const {
    if (count == 1) return __builtin_memcmp(weight, copy, bytes);
    return bytes == 1 ? differ<char>() : bytes == 2 ? differ<short>() : bytes == 4 ? differ<int>() : differ<i64>();
  }
  template <class Piece> bool differ() const {
    Piece difference = 0;  // No early exit, so that the cache misses overlap.
    for (i64 n = 0; n < count; n++) difference |= *(const Piece*)(weight + n * step) ^ ((const Piece*)copy)[n];
    return difference;
  }
};

}  // namespace restride

// The words are the address of an array of `Watched`, and its length. Returns 1 if any has changed.
RS_EXPORT int restride_compare(const restride::i64* words, void*) {
  using namespace restride;
  constexpr i64 GRAIN = 32;  // Weights that are worth waking a thread for.
  auto task = [](const i64* words, Shares shares) {
    for (Share share; shares.take(share);)
      for (i64 n = share.begin; n < share.end; n++)
        if (((const Watched*)words[0])[n].has_changed()) return 1;
    return 0;
  };
  return host->run(task, words, nullptr, words[1], words[1], GRAIN);
}
