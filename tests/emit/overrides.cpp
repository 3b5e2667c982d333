// Compares each operation in csrc/cpu/portable.h with the target's own form, and prints those that differ.
#include "cpu/kernel.h"

extern "C" int puts(const char*);

static u64 state = 1;
static u32 random_word() { return (state = state * 6364136223846793005ull + 1442695040888963407ull) >> 32; }

// Random bits. Among floats there are also special values, and multiples of a quarter, at which rounding ties.
template <class V> static V random_vector() {
  u32 words[sizeof(V) / 4];
  for (u32& word : words) word = random_word();
  V v = read<V>(words);
  if constexpr (is_float<V>) {
    const f32 special[] = {0.f, -0.f, __builtin_inff(), -__builtin_inff(), __builtin_nanf(""), 65520.f, 0x1p-25f, 0x1.01p0f};
    for (int i = 0; i < lanes_of<V>; i++)
      if (const u32 kind = random_word() % 4; kind < 2) v[i] = kind ? special[random_word() % 8] : (i16)random_word() / 4.f;
  }
  return v;
}

// The same bits, except that any NaN will do for a NaN.
template <class V> static bool agree(V a, V b) {
  if constexpr (is_float<V>) a = a != a && b != b ? b : a;
  return !__builtin_memcmp(&a, &b, sizeof a);
}

#define COMPARE_AFTER(view, ...) \
  if (!agree(view(isa::__VA_ARGS__), view(portable::__VA_ARGS__))) puts(#__VA_ARGS__)
#define COMPARE(...) COMPARE_AFTER(, __VA_ARGS__)

template <class V> static void compare_arithmetic() {
  const V a = random_vector<V>(), b = random_vector<V>(), c = random_vector<V>();
  auto without_negative_zero = [](V v) { return v + 0; };
  COMPARE(v_larger(a, b));
  COMPARE(v_smaller(a, b));
  COMPARE_AFTER(without_negative_zero, v_max(a, b));
  COMPARE_AFTER(without_negative_zero, v_min(a, b));
  if constexpr (is_float<V>) {
    COMPARE(v_round(a));
    COMPARE(v_floor(a));
    COMPARE(v_ceil(a));
    COMPARE(v_trunc(a));
    COMPARE(v_sqrt(a));
    COMPARE(v_fma(a, b, c));
  }
  if constexpr (same<V, F32>) {
    F32 ours = c, plain = c;
    isa::add_product(ours, a, b), portable::add_product(plain, a, b);
    if (!agree(ours, plain)) puts("add_product");
  }
}

template <class B> static void compare_widths() {
  const auto narrow = random_vector<Raw<B, W>>();
  const I32 wide = random_vector<I32>();
  COMPARE(extended<B>(narrow));
  COMPARE(truncated<B>(wide));
}

#define COMPARE_SUMS(add, a, b)                       \
  {                                                   \
    I32 ours = start, plain = start;                  \
    isa::add(ours, a, b), portable::add(plain, a, b); \
    if (!agree(ours, plain)) puts(#add);              \
  }

static void compare_dots() {
  const I32 a = random_vector<I32>(), b = random_vector<I32>(), start = random_vector<I32>() >> 1;
  COMPARE(even_signed_bytes(a));
  COMPARE(alternate_bytes<i8, true>(a));
  COMPARE_SUMS(add_pair_dots, a >> 2, b);
  COMPARE_SUMS(add_widened_dots<i8>, a, b);
  COMPARE_SUMS(add_signed_dots, a, b);
  COMPARE_SUMS(add_mixed_dots, a, b);
  COMPARE_SUMS(add_nibble_dots, a, b & 0x0f0f0f0f);
}

static void compare_conversions() {
  const F32 x = random_vector<F32>();
  const Halves halves = random_vector<Halves>();
  const HalfF64 doubles = random_vector<HalfF64>();
  const auto integers = random_vector<Raw<i32, W / 2>>();
  const HalfF64 in_range = __builtin_convertvector(integers, HalfF64) / 3;
  auto high_half = [](F32 v) { return narrow<bf16>(v); };
  COMPARE(from_half(halves));
  COMPARE_AFTER(portable::from_half, to_half(x));
  COMPARE(from_bfloat(halves));
  COMPARE(to_bfloat(x));
  COMPARE_AFTER(high_half, round_high_half<false>(x));
  COMPARE_AFTER(high_half, round_high_half<true>(x == x ? x : F32{}));
  COMPARE(convert_half<i64>(integers));
  COMPARE(convert_half<f64>(integers));
  COMPARE(short_product(portable::convert_half<i64>(integers), (HalfI64)doubles));
  COMPARE(convert_half<f64>(piece<0, W / 2>(x)));
  COMPARE(convert_half<i64>(__builtin_convertvector(integers, Raw<f32, W / 2>) * 1000.f));
  COMPARE(convert_half<f32>(doubles == doubles ? doubles : HalfF64{}));
  COMPARE(convert_half<i32>(in_range));
}

static void compare_lanes() {
  const I32 a = random_vector<I32>(), b = random_vector<I32>(), index = random_vector<I32>();
  auto three_quarters = [](I32 v) { return ramp() < W / 4 * 3 ? v : I32{}; };
  auto three_bytes = [](I32 v) { return v & 0xffffff; };
  const F32 e = convert<f32>(a & 0xffffff) * 0x1p-24f + 0.5f, n = convert<f32>((b & 0xffff) % 289 - 160);
  COMPARE(lane_bits(a < b));
  COMPARE(permute(a, index));
  COMPARE(permute_two(a, b, index));
  COMPARE_AFTER(three_quarters, pack_triples(a));
  COMPARE_AFTER(three_bytes, spread_triples(a));
  COMPARE(scale_or_zero(e, n + ROUNDER, n, -150.f));
}

template <class V> RS_INLINE void compare_partial_access(int bytes) {
  const V v = random_vector<V>(), old = random_vector<V>();
  COMPARE(read_part<V>(&v, bytes));
  V ours = old, theirs = old;
  isa::write_part(&ours, v, bytes), portable::write_part(&theirs, v, bytes);
  if (!agree(ours, theirs)) puts("write_part");
}

// Some overrides take another path for a length that is known at compile time.
template <class T, int N, int... I> static void compare_partial_accesses(Seq<I...>) {
  compare_partial_access<Raw<T, N>>(random_word() % (N + 1) * sizeof(T));
  (compare_partial_access<Raw<T, N>>(I * N / 4 * sizeof(T)), ...);
}

template <class V> static void compare_streaming() {
  const V v = random_vector<V>();
  V written;
  isa::write_streaming(&written, v), isa::end_streaming();
  if (!agree(written, v)) puts("write_streaming");
}

int main() {
  for (int round = 0; round < 3000; round++) {
    compare_arithmetic<F32>(), compare_arithmetic<HalfF64>(), compare_arithmetic<I32>(), compare_arithmetic<HalfI64>();
    compare_widths<u8>(), compare_widths<i8>(), compare_widths<u16>(), compare_widths<i16>();
    compare_conversions(), compare_lanes(), compare_dots();
    compare_streaming<I32>(), compare_streaming<Raw<u16, W>>(), compare_streaming<Raw<u8, W>>();
    constexpr CountTo<5> quarters;
    compare_partial_accesses<u8, W>(quarters), compare_partial_accesses<u8, RS_BYTES>(quarters);
    compare_partial_accesses<u16, W>(quarters), compare_partial_accesses<i32, W>(quarters);
    compare_partial_accesses<i64, W / 2>(quarters);
  }
  puts("done");
}
