// Winograd's F(4, 3): a patch of 6 x 6 pixels gives 4 x 4 outputs of a 3 x 3 convolution, from 36 products for each channel.
// The transforms mix a whole patch. So one in which that would spread an outlier, an inf or a NaN is computed directly.
// They also round. So a patch whose products with the weights are exact, as those of whole numbers are, is computed directly too.
#pragma once
#include "reduce.h"
#include "tile.h"

namespace restride {

// The points are 0, +-NEAR, +-FAR and infinity, as in `_ops/weights.py`. The usual 1 and 2 give several times the error.
constexpr f32 NEAR = 0.625f, FAR = 1.5f, NEAR2 = NEAR * NEAR, FAR2 = FAR * FAR;
constexpr f32 OUTLIER = 32;  // A patch is computed directly if its largest value is over so many times a centre pixel's.
constexpr i64 DEEPEST = 64;  // Channels in one sum. The transforms magnify its rounding, so there are at least two sums.
// A value's spare bits are the zeros that end its significand. A product is exact if its factors have this many together.
constexpr int PRECISION = 24;

RS_INLINE F32 plus_times(F32 a, f32 factor, F32 b) { return isa::add_product(a, splat<f32>(factor), b), a; }

RS_INLINE void transform_pixels(F32 (&d)[6]) {
  const F32 a = plus_times(d[4], -FAR2, d[2]), b = plus_times(d[3], -FAR2, d[1]);
  const F32 c = plus_times(d[4], -NEAR2, d[2]), e = plus_times(d[3], -NEAR2, d[1]);
  d[0] = plus_times(plus_times(d[4], -NEAR2 - FAR2, d[2]), NEAR2 * FAR2, d[0]);
  d[5] = plus_times(plus_times(d[5], -NEAR2 - FAR2, d[3]), NEAR2 * FAR2, d[1]);
  d[1] = plus_times(a, NEAR, b), d[2] = plus_times(a, -NEAR, b), d[3] = plus_times(c, FAR, e), d[4] = plus_times(c, -FAR, e);
}

RS_INLINE void transform_products(F32 (&m)[6]) {
  const F32 a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], e = m[3] - m[4];
  m[0] = m[0] + a + c, m[1] = plus_times(NEAR * b, FAR, e), m[2] = plus_times(NEAR2 * a, FAR2, c);
  m[3] = plus_times(plus_times(m[5], FAR2 * FAR, e), NEAR2 * NEAR, b);
}

// What three taps give at each point, as `WINOGRAD` in `_ops/weights.py` has it.
template <int Point> RS_INLINE F32 transform_taps(F32 a, F32 b, F32 c) {
  constexpr f64 x = (Point < 3 ? NEAR : FAR) * (Point % 2 ? 1 : -1), scale = 1 / (2 * x * x * (x * x - (Point < 3 ? FAR2 : NEAR2)));
  if constexpr (Point == 0) return a * (f32)(1. / NEAR2 / FAR2);
  else if constexpr (Point == 5) return c;
  else return plus_times(plus_times(a * (f32)scale, scale * x * x, c), scale * x, b);  // Opposite points share the first part.
}

// One row of points, each `count` values after the last, from 9 taps that are `plane` apart.
template <int Row = 0> RS_OUTLINE void weight_transform(int row, f32* points, const f32* taps, i64 plane, i64 count) {
  if (row != Row) return weight_transform<(Row + 1) % 6>(row, points, taps, plane, count);
  for (const f32* stop = taps + count; taps < stop; taps += W, points += W) {
    F32 g[3];
    RS_UNROLL for (int s = 0; s < 3; s++)
      g[s] = transform_taps<Row>(read<F32>(taps + s * plane), read<F32>(taps + (3 + s) * plane), read<F32>(taps + (6 + s) * plane));
    write(points, transform_taps<0>(g[0], g[1], g[2])), write(points + 5 * count, g[2]);
    write(points + count, transform_taps<1>(g[0], g[1], g[2])), write(points + 2 * count, transform_taps<2>(g[0], g[1], g[2]));
    write(points + 3 * count, transform_taps<3>(g[0], g[1], g[2])), write(points + 4 * count, transform_taps<4>(g[0], g[1], g[2]));
  }
}

// The pixels of `rows` x `columns` outputs, each with `channels` values that zeros pad to `pitch`.
// `spectra` has 36 planes, each with `pitch` values for every patch, and `spare` has each patch's spare bits.
// A patch with an outlier counts as having all of them, so that it is computed directly with any weights.
struct Patches {
  const f32* pixels;
  i64 line, pitch, channels, rows, columns;
  f32* spectra;
  i64 plane;
  u8* spare;
};

RS_INLINE int spare_bits(i32 bits) { return __builtin_ctz(bits | 1 << (PRECISION - 1)); }

// Those that all of a pixel's channels have. Real values have none, which the first vector nearly always shows.
RS_INLINE int spare_bits_of_pixel(const f32* pixel, i64 channels) {
  I32 seen{};
  for (i64 c = 0; c < channels; c += W) {
    seen |= (I32)read<F32>(pixel + c);
    if (lane_bits((seen & 1) != 0)) return 0;
  }
  return spare_bits(across_lanes<by_or>(seen)[0]);
}

// The most that all the weights of one output channel have. A channel of zeros is exact either way.
RS_OUTLINE inline int spare_bits_of_weights(const f32* weights, i64 depth, i64 width) {
  int most = 0;
  for (i64 c = 0; c < width; c += W) {
    I32 seen{};
    for (i64 k = 0; k < depth && lane_bits((seen & 1) == 0); k++) seen |= (I32)v_abs(read<F32>(weights + k * width + c));
    for (int i = 0; i < W; i++)
      if (seen[i]) most = larger(most, spare_bits(seen[i]));
  }
  return most;
}

// Each output's window holds one of the patch's four middle pixels. So the least of those bounds every window from below,
// and no window has more spare bits than they do.
RS_INLINE int spare_bits_of_patch(const Patches& at, const f32* corner, i64 height, i64 width, F32 largest) {
  const i64 ys[] = {smaller(2, height), smaller(3, height)}, xs[] = {smaller(2, width), smaller(3, width)};
  const F32 bound = across_lanes<by_larger>(largest) * (1 / OUTLIER);
  int most = 0;
  RS_UNROLL for (int n = 0; n < 4; n++) {
    const f32* pixel = corner + ys[n / 2] * at.line + xs[n % 2] * at.pitch;
    for (i64 c = 0; !lane_bits(v_abs(read<F32>(pixel + c)) >= bound);)
      if ((c += W) >= at.channels) return PRECISION;
    most = larger(most, spare_bits_of_pixel(pixel, at.channels));
  }
  return lane_bits(largest != 0) ? most : 0;  // A patch of zeros is exact either way.
}

RS_OUTLINE inline void input_transform(const Patches& given) {
  const Patches at = given;
  for (i64 y = 0, patch = 0; y < at.rows; y += 4)
    for (i64 x = 0; x < at.columns; x += 4, patch++) {
      const i64 height = smaller(at.rows - y, 4), width = smaller(at.columns - x, 4);
      const f32* corner = at.pixels + y * at.line + x * at.pitch;
      i64 across[6];  // Past the last pixel it is repeated, for outputs that nothing reads.
      RS_UNROLL for (int j = 0; j < 6; j++) across[j] = smaller(j, width + 1) * at.pitch;
      F32 largest{};
      for (i64 c = 0; c < at.channels; c += W) {
        F32 lines[6][6], d[6];
        for (int i = 0; i < 6; i++) {
          const f32* line = corner + smaller(i, height + 1) * at.line + c;
          F32 most{};
          RS_UNROLL for (int j = 0; j < 6; j++) d[j] = read<F32>(line + across[j]), most = v_larger(v_abs(d[j]), most);
          transform_pixels(d), largest = v_larger(most, largest);
          RS_UNROLL for (int j = 0; j < 6; j++) lines[j][i] = d[j];
        }
        for (int j = 0; j < 6; j++) {
          RS_UNROLL for (int i = 0; i < 6; i++) d[i] = lines[j][i];
          transform_pixels(d);
          RS_UNROLL for (int i = 0; i < 6; i++) write(at.spectra + (i * 6 + j) * at.plane + patch * at.pitch + c, d[i]);
        }
      }
      at.spare[patch] = spare_bits_of_patch(at, corner, height, width, largest);
    }
}

// Gives 4 x 4 outputs of `width` channels from their 36 planes of `products`, and whether all of them are finite.
RS_OUTLINE inline bool output_transform(f32* sums, i64 sums_line, const f32* products, i64 plane, i64 width) {
  F32 check{};
  for (i64 c = 0; c < width; c += W) {
    F32 lines[4][6], m[6];
    for (int i = 0; i < 6; i++) {
      RS_UNROLL for (int j = 0; j < 6; j++) m[j] = read<F32>(products + (i * 6 + j) * plane + c);
      transform_products(m);
      RS_UNROLL for (int j = 0; j < 4; j++) lines[j][i] = m[j];
    }
    for (int j = 0; j < 4; j++) {
      RS_UNROLL for (int i = 0; i < 6; i++) m[i] = lines[j][i];
      transform_products(m), check += (m[0] + m[1]) + (m[2] + m[3]);
      RS_UNROLL for (int i = 0; i < 4; i++) write(sums + i * sums_line + j * width + c, m[i]);
    }
  }
  return !lane_bits(check - check != 0);
}

// `count` outputs of row `y` from column `x` on, without the transforms. A tile's spare rows spill into the places after them.
template <int R, int Widths>
RS_OUTLINE void convolve_directly(const Patches& at, f32* line, const f32* weights, i64 width, i64 y, i64 x, i64 count) {
  for (int tap = 0; tap < 9; tap++)
    multiply<isa::add_product, BROADCAST_FIRST, R, Widths, 1, true>(line + x * width, width, tap, at.pixels + (y + tap / 3) * at.line + (x + tap % 3) * at.pitch, at.pitch, 1,
                              weights + tap * at.channels * width, width, count, width, at.channels, Ungrouped{}, {weights});
}

// Adds one point's products over `depth` channels from `c` on.
template <int R, int Widths>
RS_INLINE void multiply_point(const Patches& at, i64 patches, int point, i64 c, i64 depth, f32* products, const f32* transformed, i64 width,
                              OperandPrefetch next) {
  multiply<isa::add_product, BROADCAST_FIRST, R, Widths, 1, true>(products, width, c, at.spectra + point * at.plane + c, at.pitch, 1, transformed, width,
                            patches, width, depth, Ungrouped{}, next);
}

// `width` output channels of patches that have been transformed. `weights` is [9, channels, width]. If `IsGiven`, `transformed` is
// [36, channels, width], and is followed by the next such block. Otherwise it is room for one row of points of one slab.
// A line of `sums` has room for one patch to spare, and each plane of `products` for whole tiles.
template <int R, int Widths, bool IsGiven>
RS_OUTLINE void winograd(const Patches& at, f32* sums, i64 sums_line, f32* products, i64 plane, const f32* transformed,
                         const f32* weights, i64 width) {
  const i64 patches = (at.rows + 3) / 4 * ((at.columns + 3) / 4);
  int fewest = PRECISION, any = 0;
  for (i64 patch = 0; patch < patches; patch++) fewest = smaller(fewest, at.spare[patch]), any |= at.spare[patch] % PRECISION;
  const int needed = PRECISION - (any ? spare_bits_of_weights(weights, 9 * at.channels, width) : 0);
  if (fewest >= needed) {  // No patch uses the transforms. The last tile of a row overlaps the others, to stay within its line.
    const i64 whole = at.columns / R * R, last = larger(at.columns - R, 0);
    for (i64 y = 0; y < at.rows; y++) {
      if (whole) convolve_directly<R, Widths>(at, sums + y * sums_line, weights, width, y, 0, whole);
      if (whole < at.columns) convolve_directly<R, Widths>(at, sums + y * sums_line, weights, width, y, last, at.columns - last);
    }
    return;
  }
  const i64 slab = smaller((at.channels + 1) / 2, DEEPEST);
  if constexpr (IsGiven) {
    for (int point = 0; point < 36; point++)
      for (i64 c = 0, depth; c < at.channels; c += depth, transformed += depth * width) {
        depth = smaller(slab, at.channels - c);
        multiply_point<R, Widths>(at, patches, point, c, depth, products + point * plane, transformed, width, {transformed + 4096, depth * width * 4});
      }
  } else {
    const i64 tap = at.channels * width;
    for (i64 c = 0; c < at.channels; c += slab) {
      const i64 depth = smaller(slab, at.channels - c), count = depth * width;
      const f32 *taps = weights + c * width, *next = c + slab < at.channels ? taps + count : weights + 9 * tap;
      for (int point = 0; point < 36; point++) {  // Each prefetches a quarter of one tap of the next slab.
        if (point % 6 == 0) weight_transform(point / 6, (f32*)transformed, taps, tap, count);
        multiply_point<R, Widths>(at, patches, point, c, depth, products + point * plane, transformed + point % 6 * count, width,
                                  {next + point / 4 * tap + point % 4 * count / 4, count});
      }
    }
  }
  for (i64 y = 0, patch = 0; y < at.rows; y += 4)
    for (i64 x = 0; x < at.columns; x += 4, patch++) {
      f32* corner = sums + y * sums_line + x * width;
      if (at.spare[patch] < needed && output_transform(corner, sums_line, products + patch * width, plane, width)) continue;
      for (i64 row = y; row < smaller(y + 4, at.rows); row++)
        convolve_directly<R, Widths>(at, sums + row * sums_line, weights, width, row, x, smaller(at.columns - x, 4));
    }
}

}  // namespace restride
