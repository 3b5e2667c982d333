// The overrides that AVX2 and AVX-512 share. They are inline assembly, since immintrin.h is slow to compile.
#pragma once
#define RS_HIDE(v) asm("" : "+v"(v))
#include "shuffle.h"

namespace restride::isa {

constexpr bool HAS_FMA = true, HAS_PERMUTE = true, HAS_SLEEF = true, HAS_STREAMING_STORES = true;

#define RS_INSTRUCTION_ON(place, To, name, x)       \
  ({                                                \
    To result_;                                     \
    asm(name " %1, %0" : "=v"(result_) : place(x)); \
    result_;                                        \
  })
#define RS_INSTRUCTION(...) RS_INSTRUCTION_ON("v", __VA_ARGS__)

// GCC splits a vector conversion into many instructions, and Clang a shuffle by run-time indices.
#ifdef __clang__
#define RS_CONVERT(To, name, x) __builtin_convertvector(x, To)
#define RS_EXTEND RS_CONVERT
#define RS_OR_MEMORY "v"  // Given the choice, Clang always takes memory.
template <class V> RS_INLINE V permute(V v, I32 index) {
  asm("vpermd %0, %1, %0" : "+v"(v) : "v"(index));
  return v;
}
#else
#define RS_CONVERT RS_INSTRUCTION
#define RS_EXTEND(...) RS_INSTRUCTION_ON(RS_OR_MEMORY, __VA_ARGS__)  // Straight from memory, it needs no shuffle on AMD.
#define RS_OR_MEMORY "vm"
template <class V> RS_INLINE V permute(V v, I32 index) { return __builtin_shuffle(v, index); }
#endif

// `Size` bytes from `Skip` on in each lane, packed at the front. Byte shuffles stay within blocks of 16 bytes, so a
// lane permute follows.
template <int Size, int Skip> struct PackedInBlocks {
  static constexpr int at(int i, int) { return i / 16 * 16 + i % 16 / Size % 4 * 4 + i % 16 % Size + Skip; }
};
template <int Size, int Skip> RS_INLINE I32 part_of_lanes(I32 v) {
  const auto blocks = (I32)rearranged<PackedInBlocks<Size, Skip>>((Bytes)v);
  return permute(blocks, ramp() / Size * 4 + ramp() % Size);
}
template <class V> RS_INLINE V pack_triples(V v) { return part_of_lanes<3, 0>(v); }

struct SpreadInBlocks {
  static constexpr int at(int i, int) { return i / 16 * 16 + i % 16 / 4 * 3 + i % 4; }
};
template <class V> RS_INLINE V spread_triples(V v) { return (I32)rearranged<SpreadInBlocks>((Bytes)permute(v, ramp() / 4 * 3 + ramp() % 4)); }

// GCC does not see that each of these selects is one instruction.
#define RS_EXTREME(name, op)                                                            \
  V r;                                                                                  \
  if constexpr (same<V, F32>) asm(name "ps %2, %1, %0" : "=v"(r) : "v"(a), "v"(b));     \
  else if constexpr (is_float<V>) asm(name "pd %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); \
  else r = a op b ? a : b;                                                              \
  return r
template <class V> RS_INLINE V v_larger(V a, V b) { RS_EXTREME("vmax", >); }
template <class V> RS_INLINE V v_smaller(V a, V b) { RS_EXTREME("vmin", <); }

#define RS_FLOAT_INSTRUCTION(name, immediate)                                   \
  if constexpr (same<V, F32>) return RS_INSTRUCTION(V, name "ps" immediate, a); \
  else return RS_INSTRUCTION(V, name "pd" immediate, a)
template <class V> RS_INLINE V v_round(V a) { RS_FLOAT_INSTRUCTION(RS_ROUND, " $8,"); }
template <class V> RS_INLINE V v_floor(V a) { RS_FLOAT_INSTRUCTION(RS_ROUND, " $9,"); }
template <class V> RS_INLINE V v_ceil(V a) { RS_FLOAT_INSTRUCTION(RS_ROUND, " $10,"); }
template <class V> RS_INLINE V v_trunc(V a) { RS_FLOAT_INSTRUCTION(RS_ROUND, " $11,"); }
template <class V> RS_INLINE V v_sqrt(V a) { RS_FLOAT_INSTRUCTION("vsqrt", ""); }
template <class V> RS_INLINE V v_fma(V a, V b, V c) {
  if constexpr (same<V, F32>) asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), RS_OR_MEMORY(c));
  else asm("vfmadd213pd %2, %1, %0" : "+v"(a) : "v"(b), RS_OR_MEMORY(c));
  return a;
}
// The form that overwrites the sum. The one above would need two register copies, since the factors are used again.
RS_INLINE void add_product(F32& sum, F32 a, F32 b) { asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }

#define RS_OF_TWO(name, a, b)                                \
  ({                                                         \
    I32 result_;                                             \
    asm(name " %2, %1, %0" : "=v"(result_) : "v"(a), "v"(b)); \
    result_;                                                 \
  })
// The addition is assembly too, or GCC would regroup the sums of a tile and run out of registers.
RS_INLINE void add_pair_dots(I32& sums, I32 a, I32 b) { asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(RS_OF_TWO("vpmaddwd", a, b))); }
// vpmaddubsw saturates, but not with these small factors.
RS_INLINE I32 even_signed_bytes(I32 v) { return RS_OF_TWO("vpmaddubsw", splat<i32>(0x00010001), v); }
RS_INLINE void add_nibble_dots(I32& sums, I32 a, I32 b) { add_pair_dots(sums, RS_OF_TWO("vpmaddubsw", b, a), splat<i32>(0x00010001)); }

template <class T, class H> RS_INLINE Raw<T, W / 2> convert_half(H v) {
  using To = Raw<T, W / 2>;
  if constexpr (same<H, Raw<i32, W / 2>> && same<T, i64>) return RS_CONVERT(To, "vpmovsxdq", v);
  else if constexpr (same<H, Raw<f32, W / 2>> && same<T, f64>) return RS_CONVERT(To, "vcvtps2pd", v);
  else if constexpr (same<H, HalfF64> && same<T, f32>) return RS_CONVERT(To, "vcvtpd2ps", v);
  else return __builtin_convertvector(v, To);
}

template <class B> RS_INLINE I32 extended(Raw<B, W> v) {
  if constexpr (same<B, u8>) return RS_EXTEND(I32, "vpmovzxbd", v);
  else if constexpr (same<B, i8>) return RS_EXTEND(I32, "vpmovsxbd", v);
  else if constexpr (same<B, u16>) return RS_EXTEND(I32, "vpmovzxwd", v);
  else return RS_EXTEND(I32, "vpmovsxwd", v);
}

RS_INLINE F32 from_half(Halves half) { return RS_INSTRUCTION(F32, "vcvtph2ps", half); }
RS_INLINE Halves to_half(F32 v) { return RS_INSTRUCTION(Halves, "vcvtps2ph $0,", v); }

// The type of a load's memory operand. Unlike an array, it lets the compiler merge equal loads.
template <int Size> struct UnalignedOf { typedef u8 type __attribute__((vector_size(Size), aligned(1))); };
template <int Size> using Unaligned = typename UnalignedOf<Size>::type;

template <class V> RS_INLINE void write_streaming(void* p, V v) {
  if constexpr (sizeof v == 8) asm("movnti %1, %0" : "=m"(*(i64*)p) : "r"(bits_as<i64>(v)));
  else asm("vmovntdq %1, %0" : "=m"(*(char(*)[sizeof v])p) : "v"(v));
}
RS_INLINE void end_streaming() { asm volatile("sfence" ::: "memory"); }

}  // namespace restride::isa
