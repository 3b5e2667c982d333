// The Hadamard transform of each block of a row, which spreads an outlier over its block.
#pragma once
#include "math.h"

namespace restride {

// The butterflies between lanes, from `Distance` apart on. Multiplying by 1 or -1 is exact.
template <int Distance = 1> RS_INLINE F32 lane_butterflies(F32 v) {
  if constexpr (Distance == W) return v;
  else return lane_butterflies<2 * Distance>(mad(v, (ramp() & Distance) != 0 ? splat<f32>(-1) : splat<f32>(1), swapped<Distance>(v)));
}

template <int Block> RS_INLINE void rotate(f32* out, const f32* in, i64 length) {
  constexpr int VECTORS = Block / W;
  for (i64 k = 0; k < length; k += Block) {
    F32 v[VECTORS];
    RS_UNROLL for (int n = 0; n < VECTORS; n++) v[n] = lane_butterflies(read<F32>(in + k + n * W));
    RS_UNROLL for (int round = 0; round < __builtin_ctz(VECTORS); round++)
      RS_UNROLL for (int n = 0; n < VECTORS; n++)
        if (const int other = n | 1 << round; other != n) {
          const F32 low = v[n], high = v[other];
          v[n] = low + high, v[other] = low - high;
        }
    RS_UNROLL for (int n = 0; n < VECTORS; n++) write(out + k + n * W, v[n]);
  }
}

}  // namespace restride
