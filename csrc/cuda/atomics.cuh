// Updates of one 32- or 64-bit element, which other threads may be updating too.
#pragma once

template <int BYTES> struct BitsOf { using type = u32; };
template <> struct BitsOf<8> { using type = u64; };

template <class Op, class T>
INLINE void combine_atomically(Op, T* place, T value) {
  using Bits = typename BitsOf<sizeof(T)>::type;
  for (Bits seen = *(Bits*)place;;) {
    const Bits wanted = bitcast<Bits>(Op::of(bitcast<T>(seen), value));
    const Bits found = atomicCAS((Bits*)place, seen, wanted);
    if (found == seen) return;
    seen = found;
  }
}
INLINE void combine_atomically(Add, f32* place, f32 value) { atomicAdd(place, value); }
INLINE void combine_atomically(Add, f64* place, f64 value) { atomicAdd(place, value); }
INLINE void combine_atomically(Add, i32* place, i32 value) { atomicAdd((u32*)place, u32(value)); }
INLINE void combine_atomically(Add, i64* place, i64 value) { atomicAdd((u64*)place, u64(value)); }

template <class Op, class T>
INLINE void update(T* buffer, i64 index, T value, bool guard = true) {
  if (guard) {
    watch_global(buffer, buffer + index, sizeof value);
    combine_atomically(Op{}, buffer + index, value);
  }
}
