// Every access to global and shared memory.
#pragma once

template <int BYTES> struct Word;
template <> struct Word<1> { using type = u8; };
template <> struct Word<2> { using type = u16; };
template <> struct Word<4> { using type = u32; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

// N adjacent elements, which move in one instruction.
template <int N, class T>
union Pack {
  T lanes[N];
  typename Word<N * sizeof(T)>::type word;
};

// Where `guard` fails, no memory is touched and the result is zeros.
template <int N, class T>
INLINE Pack<N, T> load(const T* buffer, i64 index, bool guard = true) {
  Pack<N, T> pack;
  decltype(pack.word) word = {};
  if (guard) {
    watch_global(buffer, buffer + index, sizeof word);
    word = *reinterpret_cast<const decltype(word)*>(buffer + index);
  }
  pack.word = word;
  return pack;
}

template <int N, class T>
INLINE void store(T* buffer, i64 index, Pack<N, T> pack, bool guard = true) {
  if (guard) {
    watch_global(buffer, buffer + index, sizeof pack);
    *reinterpret_cast<decltype(pack.word)*>(buffer + index) = pack.word;
  }
}

// Each element has a bank's width to itself, so one layout is free of conflicts for every narrow type.
template <int N, class T>
struct Shared {
  struct alignas(sizeof(T) > 4 ? sizeof(T) : 4) Slot { T value; } slots[N];

  INLINE T get(i64 index) const {
    watch_shared(this, N, sizeof(Slot), index, false);
    return slots[index].value;
  }

  INLINE void put(i64 index, T value) {
    watch_shared(this, N, sizeof(Slot), index, true);
    slots[index].value = value;
  }
};
