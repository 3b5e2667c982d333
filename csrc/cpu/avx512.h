// AVX-512, with the BW, DQ and VL extensions.
#pragma once
#define RS_BYTES 64
#define RS_ROUND "vrndscale"
#include "x86.h"

namespace restride::isa {

constexpr bool HAS_SCALE = true;

// With the extensions "vnni" and "bf16".
RS_INLINE void add_vnni_dots(I32& sums, I32 signed_bytes, I32 bytes) { asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(bytes), "v"(signed_bytes)); }
RS_INLINE void add_bfloat_dots(F32& sums, F32 a, F32 b) { asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); }

RS_INLINE u32 lane_bits(I32 mask) {
  u16 bits;
  asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(mask));
  return bits;
}

RS_INLINE I32 permute_two(I32 a, I32 b, I32 index) {
  asm("vpermi2d %2, %1, %0" : "+v"(index) : "v"(a), "v"(b));
  return index;
}

RS_INLINE F32 scale_or_zero(F32 e, F32 n_plus_rounder, F32 x, f32 least) {
  u16 kept;
  asm("vcmpnltps %2, %1, %0" : "=Yk"(kept) : "v"(x), "v"(splat<f32>(least)));
  asm("vscalefps %1, %0, %0%{%2%}%{z%}" : "+v"(e) : "v"(n_plus_rounder - ROUNDER), "Yk"(kept));
  return e;
}

template <class B> RS_INLINE Raw<B, W> truncated(I32 v) {
  using Narrow = Raw<B, W>;
  if constexpr (sizeof(B) == 1) return RS_CONVERT(Narrow, "vpmovdb", v);
  else return RS_CONVERT(Narrow, "vpmovdw", v);
}

RS_INLINE F32 from_bfloat(Halves bits) {
  F32 v;
  asm("vpermw %g1, %2, %0%{%3%}%{z%}" : "=v"(v) : "v"(bits), "v"(ramp() << 16), "Yk"(0xaaaaaaaau));
  return v;
}
RS_INLINE Halves to_bfloat(F32 v) {
  Halves bits;
  asm("vpermw %1, %2, %g0" : "=v"(bits) : "v"(v), "v"(ramp() * 0x40004 + 0x30001));
  return bits;
}
template <bool ShortNans> RS_INLINE F32 round_high_half(F32 v) {
  constexpr int QUIET_NANS = 0x22;
  u16 may_round_up;  // Clear for an even bfloat16 and for the tie just above it, which must round down.
  F32 up = v;
  asm("vptestmd %2, %1, %0" : "=Yk"(may_round_up) : "v"(v), "v"(splat<i32>(0x17fff)));
  asm("vpaddd %1, %0, %0%{%2%}" : "+v"(up) : "v"(splat<i32>(0x8000)), "Yk"(may_round_up));
  if (!ShortNans) asm("vfixupimmps $0, %2, %1, %0" : "+v"(up) : "v"(v), "v"(splat<i32>(QUIET_NANS)));
  return up;
}

RS_INLINE u64 low_bits(int count) {
  u64 bits;
  asm("bzhi %q2, %1, %0" : "=r"(bits) : "r"(~0ull), "r"((u64)count) : "cc");
  return __builtin_constant_p(count) ? (count >= 64 ? ~0ull : (1ull << count) - 1) : bits;
}
// A masked access pays for crossing a cache line even in its idle lanes, so use the narrowest register that holds it.
#define RS_NARROWEST(V, bytes, move)                                                \
  if (__builtin_constant_p(bytes) && bytes <= 16) move("x");                        \
  else if (__builtin_constant_p(bytes) && bytes <= 32 && sizeof(V) > 32) move("t"); \
  else move("")
// Three quarters of a register, as RGB pixels fill, go in two plain pieces: on AMD a loop of masked ones is far slower.
#define RS_IS_THREE_QUARTERS(bytes) (__builtin_constant_p(bytes) && bytes == 48)
template <class V> RS_INLINE V read_part(const void* p, int bytes) {
  V v;
  if constexpr (sizeof(V) == 64) if (RS_IS_THREE_QUARTERS(bytes)) {
    asm("vmovdqu8 %1, %t0\n vinserti32x4 $2, %2, %0, %0" : "=v"(v) : "m"(*(const Unaligned<32>*)p), "m"(((const Unaligned<16>*)p)[2]));
    return v;
  }
#define RS_READ(width) asm("vmovdqu8 %1, %" width "0%{%2%}%{z%}" : "=v"(v) : "m"(*(const Unaligned<sizeof(V)>*)p), "Yk"(low_bits(bytes)))
  RS_NARROWEST(V, bytes, RS_READ);
  return v;
}
template <class V> RS_INLINE void write_part(void* p, V v, int bytes) {
  if constexpr (sizeof(V) == 64) if (RS_IS_THREE_QUARTERS(bytes)) return write(p, piece<0, 8>((I32)v)), write((u8*)p + 32, piece<2, 4>((I32)v));
#define RS_WRITE(width) asm("vmovdqu8 %" width "1, %0%{%2%}" : "+m"(*(char(*)[sizeof(V)])p) : "v"(v), "Yk"(low_bits(bytes)))
  RS_NARROWEST(V, bytes, RS_WRITE);
}

}  // namespace restride::isa
