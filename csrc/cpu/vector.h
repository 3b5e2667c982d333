// Vectors of W elements, where W fills a register with 32-bit lanes.
// Narrow types are held widened, 64-bit types in two registers, and booleans as lanes of 0 or -1.
#pragma once

#define RS_INLINE inline __attribute__((always_inline))
#define RS_OUTLINE __attribute__((noinline))
#define RS_UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define RS_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define RS_BYTES 32
#else
#define RS_BYTES 16
#endif

#pragma GCC visibility push(hidden)
namespace restride {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
enum f16 : u16 {};
enum bf16 : u16 {};
enum boolean : u8 {};

constexpr int W = RS_BYTES / 4;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T, int N> struct RawOf { typedef T type __attribute__((vector_size(sizeof(T) * N))); };
template <class T, int N> using Raw = typename RawOf<T, N>::type;
template <class V> constexpr int lanes_of = sizeof(V) / sizeof(V{}[0]);

// GCC compares and selects lane by lane in a vector wider than a register, so the halves are kept apart.
template <class H> struct Pair { H lo, hi; };
using F32 = Raw<f32, W>;
using I32 = Raw<i32, W>;
using U32 = Raw<u32, W>;
using HalfF64 = Raw<f64, W / 2>;
using HalfI64 = Raw<i64, W / 2>;
using F64 = Pair<HalfF64>;
using I64 = Pair<HalfI64>;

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
  constexpr operator int() const { return W; }
};

template <int... I> struct Seq {};
template <int N, int... I> struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I> struct CountTo<0, I...> : Seq<I...> {};

template <class V, int... I> RS_INLINE V counting(Seq<I...>) { return V{I...}; }
RS_INLINE I32 ramp() { return counting<I32>(CountTo<W>{}); }

RS_INLINE constexpr i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
RS_INLINE constexpr i64 larger(i64 a, i64 b) { return a > b ? a : b; }

template <class To, class From> RS_INLINE To bits_as(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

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

// Bit i is set if lane i is.
RS_INLINE u32 lane_bits(I32 mask) {
  u32 bits = 0;
#if RS_BYTES == 64
  u16 k;
  asm("vpmovd2m %1, %0" : "=k"(k) : "v"(mask));
  bits = k;
#elif RS_BYTES == 32
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
#else
  RS_UNROLL for (int i = 0; i < W; i++) bits |= mask[i] & 1 << i;
#endif
  return bits;
}
RS_INLINE u32 lane_bits(int n) { return (1u << n) - 1; }

// One instruction that the compilers would otherwise spell in dozens.
#define RS_INSTRUCTION(To, name, x)                \
  ({                                               \
    To result_;                                    \
    asm(name " %1, %0" : "=v"(result_) : "v"(x)); \
    result_;                                       \
  })

}  // namespace restride
#pragma GCC visibility pop

// The body once for whole vectors and once for the last, partial one. `on` tells it the lanes in use.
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
