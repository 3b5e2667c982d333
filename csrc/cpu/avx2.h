// AVX2, with FMA and F16C.
#pragma once
#define RS_BYTES 32
#define RS_ROUND "vround"
#include "x86.h"

namespace restride::isa {

constexpr bool HAS_SLOW_CROSSING = true;

// With the extension "avx_vnni".
RS_INLINE void add_vnni_dots(I32& sums, I32 signed_bytes, I32 bytes) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(bytes), "x"(signed_bytes));
}

RS_INLINE u32 lane_bits(I32 mask) {
  u32 bits;
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
  return bits;
}

// There is no 64-bit multiply. `b` is a signed low word, plus a high one that makes up for the sign.
RS_INLINE HalfI64 short_product(HalfI64 a, HalfI64 b) {
  auto of_low_words = [](HalfI64 x, HalfI64 y) { return (HalfI64)__builtin_ia32_pmuldq256((I32)x, (I32)y); };
  return of_low_words(a, b) + (of_low_words(a, (HalfI64)(((Raw<u64, W / 2>)b + (1u << 31)) >> 32)) << 32);
}

template <class B> RS_INLINE Raw<B, W> truncated(I32 v) { return (Raw<B, W>)piece<0, 2 * sizeof(B)>(part_of_lanes<sizeof(B), 0>(v)); }
template <class V> RS_INLINE Halves to_bfloat(V v) { return (Halves)piece<0, 4>(part_of_lanes<2, 2>((I32)v)); }

// Assembled in a register: loading a vector that was stored in pieces would stall on store forwarding.
template <class V> RS_INLINE V read_part(const void* p, int bytes) {
  I32 words;
  if (__builtin_constant_p(bytes) && bytes % 8 == 0) {  // A masked load takes up to twice as long.
    auto at = [=](int k) { return 8 * k < bytes ? read<i64>((const i64*)p + k) : 0; };
    words = (I32)HalfI64{at(0), at(1), at(2), at(3)};
  } else {
    asm("vmaskmovps %1, %2, %0" : "=x"(words) : "m"(*(const Unaligned<32>*)p), "x"(active(bytes / 4)));
  }
  if (const int rest = sizeof(V{}[0]) < 4 ? bytes & 3 : 0) {
    const u8* last = (const u8*)p + bytes - rest;
    words = ramp() == bytes / 4 ? splat<i32>(last[0] | last[rest / 2] << rest / 2 * 8 | last[rest - 1] << (rest - 1) * 8) : words;
  }
  return (V)piece<0, sizeof(V) / 4>(words);
}

}  // namespace restride::isa
