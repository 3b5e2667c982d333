// NEON on little-endian aarch64. The overrides are inline assembly, since arm_neon.h is slow to compile.
#pragma once
#define RS_BYTES 16
#define RS_HIDE(v) asm("" : "+w"(v))
#include "shuffle.h"

namespace restride::isa {

constexpr bool HAS_FMA = true, HAS_PERMUTE = true, HAS_NAN_MAX = true, HAS_SLEEF = true;

#define RS_INSTRUCTION(To, text, x)     \
  ({                                    \
    To result_;                         \
    asm(text : "=w"(result_) : "w"(x)); \
    result_;                            \
  })

// With the extension "dot".
RS_INLINE void add_neon_dots(I32& sums, I32 a, I32 b) {
  asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
}

RS_INLINE u32 lane_bits(I32 mask) { return RS_INSTRUCTION(U32, "addv %s0, %1.4s", mask & (1 << ramp()))[0]; }

// Table lookups go by byte. For an index past the table, `tbl` gives 0 and `tbx` keeps what was there.
RS_INLINE I32 byte_indices(I32 lanes) { return lanes * 0x04040404 + 0x03020100; }
template <class V> RS_INLINE V permute(V v, I32 index) {
  asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(v) : "w"(v), "w"(byte_indices(index & 3)));
  return v;
}
RS_INLINE I32 permute_two(I32 a, I32 b, I32 index) {
  const I32 bytes = byte_indices(index & 7);
  asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(a) : "w"(a), "w"(bytes));
  asm("tbx %0.16b, {%1.16b}, %2.16b" : "+w"(a) : "w"(b), "w"(bytes ^ 0x10101010));
  return a;
}

// Of two zeros these take +0 as the larger, as eager does on aarch64.
#define RS_EXTREME(name, op)                                                                     \
  if constexpr (same<V, F32>) asm(name " %0.4s, %1.4s, %2.4s" : "=w"(a) : "w"(a), "w"(b));     \
  else if constexpr (is_float<V>) asm(name " %0.2d, %1.2d, %2.2d" : "=w"(a) : "w"(a), "w"(b)); \
  else a = a op b ? a : b;                                                                     \
  return a
template <class V> RS_INLINE V v_max(V a, V b) { RS_EXTREME("fmax", >); }
template <class V> RS_INLINE V v_min(V a, V b) { RS_EXTREME("fmin", <); }

#define RS_FLOAT_INSTRUCTION(name)                                               \
  if constexpr (same<V, F32>) return RS_INSTRUCTION(V, name " %0.4s, %1.4s", a); \
  else return RS_INSTRUCTION(V, name " %0.2d, %1.2d", a)
template <class V> RS_INLINE V v_round(V a) { RS_FLOAT_INSTRUCTION("frintn"); }
template <class V> RS_INLINE V v_floor(V a) { RS_FLOAT_INSTRUCTION("frintm"); }
template <class V> RS_INLINE V v_ceil(V a) { RS_FLOAT_INSTRUCTION("frintp"); }
template <class V> RS_INLINE V v_trunc(V a) { RS_FLOAT_INSTRUCTION("frintz"); }
template <class V> RS_INLINE V v_sqrt(V a) { RS_FLOAT_INSTRUCTION("fsqrt"); }
template <class V> RS_INLINE V v_fma(V a, V b, V c) {
  if constexpr (same<V, F32>) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  else asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
  return c;
}

template <class T, class H> RS_INLINE Raw<T, 2> convert_half(H v) {
  using To = Raw<T, 2>;
  if constexpr (same<H, Raw<i32, 2>>) return __builtin_convertvector(RS_INSTRUCTION(HalfI64, "sxtl %0.2d, %1.2s", v), To);
  else if constexpr (same<H, Raw<f32, 2>>) return __builtin_convertvector(RS_INSTRUCTION(HalfF64, "fcvtl %0.2d, %1.2s", v), To);
  else if constexpr (same<H, HalfF64> && same<T, f32>) return RS_INSTRUCTION(To, "fcvtn %0.2s, %1.2d", v);
  else if constexpr (same<H, HalfF64> && same<T, i32>) return RS_INSTRUCTION(To, "fcvtzs %0.2d, %1.2d\n sqxtn %0.2s, %0.2d", v);
  else return __builtin_convertvector(v, To);
}

// The compilers keep a vector of four bytes in a general register, so it travels as a float.
template <class B> RS_INLINE I32 extended(Raw<B, W> v) {
  if constexpr (same<B, u8>) return RS_INSTRUCTION(I32, "uxtl %0.8h, %1.8b\n uxtl %0.4s, %0.4h", bits_as<f32>(v));
  else if constexpr (same<B, i8>) return RS_INSTRUCTION(I32, "sxtl %0.8h, %1.8b\n sxtl %0.4s, %0.4h", bits_as<f32>(v));
  else if constexpr (same<B, u16>) return RS_INSTRUCTION(I32, "uxtl %0.4s, %1.4h", v);
  else return RS_INSTRUCTION(I32, "sxtl %0.4s, %1.4h", v);
}
template <class B> RS_INLINE Raw<B, W> truncated(I32 v) {
  if constexpr (sizeof(B) == 1) return bits_as<Raw<B, W>>(RS_INSTRUCTION(f32, "xtn %0.4h, %1.4s\n xtn %0.8b, %0.8h", v));
  else return (Raw<B, W>)RS_INSTRUCTION(Halves, "xtn %0.4h, %1.4s", v);
}

RS_INLINE F32 from_half(Halves half) { return RS_INSTRUCTION(F32, "fcvtl %0.4s, %1.4h", half); }
RS_INLINE Halves to_half(F32 v) { return RS_INSTRUCTION(Halves, "fcvtn %0.4h, %1.4s", v); }
RS_INLINE F32 from_bfloat(Halves bits) { return RS_INSTRUCTION(F32, "shll %0.4s, %1.4h, #16", bits); }
RS_INLINE Halves to_bfloat(F32 v) { return RS_INSTRUCTION(Halves, "shrn %0.4h, %1.4s, #16", v); }

// Assembled in registers: loading a vector that was stored in pieces would stall on store forwarding.
template <class V> RS_INLINE V read_part(const void* p, int bytes) {
  if (bytes >= (int)sizeof(V)) return read<V>(p);
  const u8* first = (const u8*)p;
  i64 tail = 0;  // What follows the last whole 8 bytes.
  if (sizeof(V{}[0]) < 2 && bytes & 1) tail = first[bytes & ~1];
  if (sizeof(V{}[0]) < 4 && bytes & 2) tail = tail << 16 | read<u16>(first + (bytes & ~3));
  if (bytes & 4) tail = tail << 32 | read<u32>(first + (bytes & ~7));
  if constexpr (sizeof(V) < 16) return bits_as<V>(tail);
  else return (V)(bytes & 8 ? HalfI64{read<i64>(p), tail} : HalfI64{tail, 0});
}

}  // namespace restride::isa
