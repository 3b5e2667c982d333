// A depthwise convolution's register tile: a run of neighbouring outputs, which share their loads of pixels and weights.
#pragma once
#include "math.h"
#include "memory.h"

namespace restride {

// sums[p * sums_row + q * Pitch + c] is the sum over r < `height` and s < Taps of
// pixels[p * row + r * tap_row + (q * Stride + s * Dilation) * Pitch + c] * weights[r * weights_row + s * weights_step + c].
// Both `sums` and `pixels` must have room for whole runs.
template <int Run, int Pitch, int Taps, int Stride, int Dilation>
RS_OUTLINE void depthwise(f32* sums, i64 sums_row, const f32* pixels, i64 row, i64 tap_row, const f32* weights, i64 weights_row,
                          i64 weights_step, i64 height, i64 rows, i64 columns, i64 channels) {
  for (i64 c = 0; c < channels; c += W)
    for (i64 p = 0; p < rows; p++)
      for (i64 q = 0; q < columns; q += Run) {
        F32 run[Run];
        RS_UNROLL for (int n = 0; n < Run; n++) run[n] = F32{};
        for (i64 r = 0; r < height; r++) {
          const f32* line = pixels + p * row + r * tap_row + q * Stride * Pitch + c;
          RS_UNROLL for (int s = 0; s < Taps; s++) {
            const F32 weight = read<F32>(weights + r * weights_row + s * weights_step + c);
            RS_UNROLL for (int n = 0; n < Run; n++) isa::add_product(run[n], read<F32>(line + (n * Stride + s * Dilation) * Pitch), weight);
          }
        }
        RS_UNROLL for (int n = 0; n < Run; n++) write(sums + p * sums_row + (q + n) * Pitch + c, run[n]);
      }
}

}  // namespace restride
