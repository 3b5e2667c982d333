// A counting sort of a row's positions, whose keys are in [0, Buckets].
#pragma once
#include "base.h"

namespace restride {

// Writes `count` elements: for each key, where in `out` its positions start, and then the positions.
template <int Buckets, class T> RS_OUTLINE void bucket(T* __restrict out, const T* __restrict keys, i64 count) {
  constexpr int KEYS = Buckets + 1;
  T next[KEYS] = {}, start = KEYS;
  for (i64 n = 0; n < count - KEYS; n++) next[keys[n]]++;
  for (int key = 0; key < KEYS; key++) out[key] = start, start += next[key], next[key] = out[key];
  for (i64 n = 0; n < count - KEYS; n++) out[next[keys[n]]++] = n;
}

}  // namespace restride
