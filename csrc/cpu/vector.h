// Vectors of W elements, where W fills a register with 32-bit lanes.
// The instruction set's file defines RS_BYTES, the register's size, before it includes this. It also defines
// RS_HIDE(v), after which the compiler no longer knows how the vector v was made.
// Narrow types are held widened, 64-bit types in two registers, and booleans as lanes of 0 or -1.
#pragma once
#include "base.h"

#define RS_UNROLL _Pragma("GCC unroll 16")

namespace restride {

namespace portable {}
namespace isa { using namespace portable; }  // A qualified name falls back to `portable` only if `isa` lacks it.

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using f32 = float;
using f64 = double;
enum f16 : u16 {};
enum bf16 : u16 {};
enum boolean : u8 {};

constexpr int W = RS_BYTES / 4;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <bool First, class A, class B> struct Either { using type = A; };
template <class A, class B> struct Either<false, A, B> { using type = B; };

template <class T, int N> struct RawOf { typedef T type __attribute__((vector_size(sizeof(T) * N))); };
template <class T, int N> using Raw = typename RawOf<T, N>::type;
template <class V> constexpr int lanes_of = sizeof(V) / sizeof(V{}[0]);

// GCC compares and selects lane by lane in a vector wider than a register, so the halves are kept apart.
template <class H> struct Pair { H lo, hi; };
using F32 = Raw<f32, W>;
using I32 = Raw<i32, W>;
using U32 = Raw<u32, W>;
using Bytes = Raw<u8, RS_BYTES>;
using Halves = Raw<u16, W>;  // The bits of float16 or bfloat16 elements.
using HalfF64 = Raw<f64, W / 2>;
using HalfI64 = Raw<i64, W / 2>;
using F64 = Pair<HalfF64>;
using I64 = Pair<HalfI64>;
template <class V> constexpr bool is_float = same<V, F32> || same<V, HalfF64>;

// Adding this rounds a float32 below 2^22 to a whole number n. Shifting the sum's low bits into the exponent then gives
// 2^(n - 1) for n from -125 to 128, and 0 for -126.
constexpr f32 ROUNDER = 0x1.8p23f + 126;
RS_INLINE F32 half_power(F32 n_plus_rounder) { return (F32)((U32)n_plus_rounder << 23); }

// For each element type: the register that holds it, that register's lanes, and its bits in memory.
template <class T> struct Traits { using Vec = I32; using Lane = i32; using Bits = T; };
template <> struct Traits<boolean> { using Vec = I32; using Lane = i32; using Bits = u8; };
template <> struct Traits<f16> { using Vec = F32; using Lane = f32; using Bits = u16; };
template <> struct Traits<bf16> { using Vec = F32; using Lane = f32; using Bits = u16; };
template <> struct Traits<f32> { using Vec = F32; using Lane = f32; using Bits = f32; };
template <> struct Traits<f64> { using Vec = F64; using Lane = f64; using Bits = f64; };
template <> struct Traits<i64> { using Vec = I64; using Lane = i64; using Bits = i64; };
template <class T> using Vec = typename Traits<T>::Vec;
template <class T> using Lane = typename Traits<T>::Lane;
template <class T> using Bits = typename Traits<T>::Bits;

// The lanes that an access touches are `All`, the first few (an int), or those of a mask (an I32).
struct All {
  int counts_for = 1;  // Vectors, in a sum that settles after so many. In an unrolled loop, the last counts for all.
  constexpr operator int() const { return W; }
};

template <int... I> struct Seq {};
template <int N, int... I> struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I> struct CountTo<0, I...> : Seq<I...> {};

template <class V, int... I> RS_INLINE V counting(Seq<I...>) { return V{I...}; }
RS_INLINE I32 ramp() { return counting<I32>(CountTo<W>{}); }

template <class V> RS_INLINE V read(const void* p) {
  V v;
  __builtin_memcpy(&v, p, sizeof v);
  return v;
}
template <class V> RS_INLINE void write(void* p, V v) { __builtin_memcpy(p, &v, sizeof v); }
template <class To, class From> RS_INLINE To bits_as(From from) { return read<To>(&from); }

// Subtracting zero keeps the sign of -0.0, which adding would lose.
template <class T> RS_INLINE Vec<T> splat(Lane<T> x) {
  if constexpr (sizeof(T) == 8) return {x - Raw<T, W / 2>{}, x - Raw<T, W / 2>{}};
  else return x - Vec<T>{};
}

template <class V> RS_INLINE auto lane(V v, int i) { return v[i]; }
template <class H> RS_INLINE auto lane(Pair<H> v, int i) { return i < W / 2 ? v.lo[i] : v.hi[i - W / 2]; }

RS_INLINE I32 active(All) { return ~I32{}; }
RS_INLINE I32 active(int n) { return ramp() < n; }
RS_INLINE I32 active(I32 mask) { return mask; }

}  // namespace restride

// A vector loop and its tail: the body for each whole vector, then for a partial one. `on` names the lanes in use.
#define RS_VECTORS(i, start, stop, ...)   \
  {                                       \
    i64 i = start;                        \
    for (; i + W <= stop; i += W) {       \
      constexpr All on;                   \
      __VA_ARGS__                         \
    }                                     \
    if (((stop) - (start)) % W) {         \
      const int on = ((stop) - (start)) % W; \
      __VA_ARGS__                         \
    }                                     \
  }

// The same for sums of cheap terms, which would spend much of their time on branches.
#define RS_SUMMED_VECTORS(i, start, stop, ...)                         \
  {                                                                    \
    const i64 rest_ = (stop) - ((stop) - (start)) % (4 * W);           \
    for (i64 next_ = start; next_ < rest_; next_ += 4 * W)             \
      RS_UNROLL for (int copy_ = 0; copy_ < 4; copy_++) {              \
        const i64 i = next_ + copy_ * W;                               \
        const All on{copy_ == 3 ? 4 : 0};                              \
        __VA_ARGS__                                                    \
      }                                                                \
    RS_VECTORS(i, rest_, stop, __VA_ARGS__)                            \
  }
