// A depthwise convolution's register tile: a run of neighbouring outputs, which share their loads of pixels and weights.
#pragma once
#include "math.h"
#include "memory.h"
#include "shuffle.h"

namespace restride {

// Each lane gets the value of its group's member `Member`.
template <int Group, int Member, int... I> RS_INLINE F32 of_member(F32 pixel, Seq<I...>) {
  if constexpr (Group == 1) return pixel;
  else return shuffle<(I / Group * Group + Member)...>(pixel, pixel);
}

// One row of taps. A group's weights are `Pitch` apart.
template <int Run, int Pitch, int Taps, int Stride, int Dilation, int Group, int Member = 0>
RS_INLINE void add_taps(F32 (&run)[Run], const f32* line, const f32* weights, i64 weights_step) {
  RS_UNROLL for (int s = 0; s < Taps; s++) {
    const F32 weight = read<F32>(weights + s * weights_step + Member * Pitch);
    RS_UNROLL for (int n = 0; n < Run; n++)
      isa::add_product(run[n], of_member<Group, Member>(read<F32>(line + (n * Stride + s * Dilation) * Pitch), CountTo<W>{}), weight);
  }
  if constexpr (Member + 1 < Group) add_taps<Run, Pitch, Taps, Stride, Dilation, Group, Member + 1>(run, line, weights, weights_step);
}

// sums[p * sums_row + q * Pitch + c] is the sum over r < `height`, s < Taps and m < Group of
// pixels[p * row + r * tap_row + (q * Stride + s * Dilation) * Pitch + c / Group * Group + m] times
// weights[r * weights_row + s * weights_step + m * Pitch + c]. Both `sums` and `pixels` must have room for whole runs.
template <int Run, int Pitch, int Taps, int Stride, int Dilation, int Group>
RS_OUTLINE void depthwise(f32* sums, i64 sums_row, const f32* pixels, i64 row, i64 tap_row, const f32* weights, i64 weights_row,
                          i64 weights_step, i64 height, i64 rows, i64 columns, i64 channels) {
  for (i64 c = 0; c < channels; c += W)
    for (i64 p = 0; p < rows; p++)
      for (i64 q = 0; q < columns; q += Run) {
        F32 run[Run];
        RS_UNROLL for (int n = 0; n < Run; n++) run[n] = F32{};
        for (i64 r = 0; r < height; r++) {
          const f32* line = pixels + p * row + r * tap_row + q * Stride * Pitch + c;
          add_taps<Run, Pitch, Taps, Stride, Dilation, Group>(run, line, weights + r * weights_row + c, weights_step);
        }
        RS_UNROLL for (int n = 0; n < Run; n++) write(sums + p * sums_row + (q + n) * Pitch + c, run[n]);
      }
}

}  // namespace restride
