// Loads and stores with a small or negative stride, as contiguous accesses and shuffles.
#pragma once
#include "memory.h"

namespace restride {

// The first n lanes in the opposite order.
template <class V> RS_INLINE V flipped(V v, All) { return reversed(v); }
template <class V> RS_INLINE V flipped(V v, int n) { return isa::permute(v, n - 1 - ramp()); }
template <class H> RS_INLINE Pair<H> flipped(Pair<H> v, int n) {
  const I32 words = (2 * n - 1 - ramp()) ^ 1;  // The two 32-bit words of an element stay in order.
  return {(H)isa::permute_two((I32)v.lo, (I32)v.hi, words), (H)isa::permute_two((I32)v.lo, (I32)v.hi, words - W)};
}

template <int Stride, int Offset> struct WordOf {
  static constexpr int at(int i, int) { return (i * Stride + Offset) / 4; }
};

// W groups of `Length` bytes lie `Stride` apart. Each half of a register reads its four, in parts of 16 bytes.
template <int Stride, int Length, int Offset> struct GroupsInHalves {
  static constexpr int SPAN = 3 * Stride + Length, PARTS = (SPAN + 15) / 16;
  static constexpr int start(int half, int part) { return larger(4 * Stride * half + smaller(16 * part, SPAN - 16), 0); }
  static constexpr int at(int i, int n) {
    const int half = i / 16, byte = i % 16 / 4 * Stride + smaller(Offset + i % 4, Length - 1), part = byte / 16;
    return part * n + 16 * half + 4 * Stride * half + byte - start(half, part);
  }
  // Lane i has the bytes of group i from `Offset` on.
  template <int... Part> static RS_INLINE I32 words(const u8* p, Seq<Part...>) {
    const Bytes parts[PARTS + 1] = {joined<Bytes>(read<Raw<u8, 16>>(p + start(0, Part)), read<Raw<u8, 16>>(p + start(1, Part)))...};
    return (I32)collect<GroupsInHalves, PARTS>(parts);
  }
};

// Lane i is p[i * K + Position]. The first `Count` of every K elements are readable, so loads of different
// positions read the same registers, and the compiler merges them.
template <int K, int Position, int Count, class T, class On> RS_INLINE Vec<T> load_every(const T* p, On on) {
  constexpr int SIZE = sizeof(T);
  const int n = on;
  constexpr bool SPLITS_WORDS = K > 1 && K * SIZE % 4 != 0, FILLS_A_HALF = ((W - 1) * K + Count) * SIZE >= 16;
  if constexpr (isa::HAS_SLOW_CROSSING && same<On, All> && SPLITS_WORDS && FILLS_A_HALF) {
    using Groups = GroupsInHalves<K * SIZE, Count * SIZE, Position * SIZE / 4 * 4>;
    return unpack_low<T>((I32)((U32)Groups::words((const u8*)p, CountTo<Groups::PARTS>{}) >> Position * SIZE % 4 * 8));
  } else if constexpr (SIZE == 1 && (K == 3 || K == -3) && isa::HAS_PERMUTE) {  // One pixel in each lane, which its channels share.
    const I32 pixels = isa::spread_triples(read_words(K < 0 ? p + (n - 1) * K : p, (n - 1) * 3 + Count));
    return unpack_low<T>((K < 0 ? flipped(pixels, on) : pixels) >> 8 * Position);
  } else if constexpr (K < 0) {
    return flipped(load_every<-K, Position, Count>(p + (n - 1) * K, on), on);
  } else if constexpr (K == 1) {
    return load(p, on);
  } else if constexpr (SIZE >= 4) {
    Vec<T> parts[K];
    RS_UNROLL for (int k = 0; k < K; k++) parts[k] = load(p + k * W, clamp((n - 1) * K + Count - k * W, W));
    return unzip<K, Position>(parts);
  } else {  // Fetch the word that holds each element, and shift it down.
    constexpr int PARTS = (K * SIZE + 3) / 4;
    I32 parts[PARTS + 1] = {};
    RS_UNROLL for (int k = 0; k < PARTS; k++)
      parts[k] = read_words((const char*)p + k * RS_BYTES, clamp(((n - 1) * K + Count) * SIZE - k * RS_BYTES, RS_BYTES));
    I32 words;
    if constexpr (K * SIZE % 4 == 0) words = unzip<PARTS, Position * SIZE / 4>(parts);
    else words = collect<WordOf<K * SIZE, Position * SIZE>, PARTS>(parts);
    return unpack_low<T>((I32)((U32)words >> (U32)((ramp() * K + Position) * SIZE % 4 * 8)));
  }
}

// p[i * K + k] is lane i of parts[k].
template <int K, int Part = 0, class T> RS_INLINE void store_zipped(T* p, const Vec<T> (&parts)[K], int n) {
  constexpr int BYTE = same<T, boolean> ? 1 : 0xff;
  if constexpr (same<T, bf16> && K % 2 == 0) {  // Pack each two neighbours into a 32-bit word.
    I32 words[K / 2];
    RS_UNROLL for (int k = 0; k < K / 2; k++) words[k] = (I32)((U32)parts[2 * k] >> 16 | ((U32)parts[2 * k + 1] & 0xffff0000));
    store_zipped((i32*)p, words, n);
  } else if constexpr (sizeof(T) == 1 && (K == 2 || K == 4 || (K == 3 && isa::HAS_PERMUTE))) {  // One pixel in each lane.
    I32 word{};
    RS_UNROLL for (int k = 0; k < K; k++) word |= (parts[k] & BYTE) << 8 * k;
    if constexpr (K == 3) write_part(p, isa::pack_triples(word), 3 * n);
    else store((typename IntOf<K>::type*)p, word, n);
  } else if constexpr (sizeof(T) == 1 && K % 2 == 0) {  // Half as many to zip.
    I32 pairs[K / 2];
    RS_UNROLL for (int k = 0; k < K / 2; k++) pairs[k] = (parts[2 * k] & BYTE) | (parts[2 * k + 1] & BYTE) << 8;
    store_zipped((i16*)p, pairs, n);
  } else if constexpr (K == 1) {
    store(p, parts[0], n);
  } else {
    store(p + Part * W, zip<K, Part>(parts), clamp(n * K - Part * W, W));
    if constexpr (Part + 1 < K) store_zipped<K, Part + 1>(p, parts, n);
  }
}

}  // namespace restride
