// The positions of a row's least keys, in order. Only kernels that sort include this, since <algorithm> is slow to read.
#pragma once
#include <algorithm>

#include "kernel.h"

#pragma GCC visibility push(hidden)
namespace restride {

// Equal keys keep their order, or end up where eager's sort or topk leaves them, which make the same calls of the
// standard library.
enum class Ties { stable, unstable, top, unsorted_top };

constexpr int MOST_RANKED = 256, MOST_PICKED = 8, MOST_VISITS = 8192;

template <class K> struct Entry {
  K key, position;
  RS_INLINE bool operator<(const Entry& other) const { return key < other.key; }
};

// Each key counts those that come before it, with no branch. The result is stable.
template <class K> RS_INLINE void rank_row(i32* order, const K* keys, int n) {
  RS_VECTORS(i, 0, n,
    const Vec<K> own = load(keys + i, on);
    I32 rank{};
    for (int j = 0; j < i; j++) rank -= v_le(splat<K>(keys[j]), own);
    for (int j = 0; j < on; j++) rank -= v_lt(splat<K>(keys[i + j]), own) | (v_eq(splat<K>(keys[i + j]), own) & (ramp() > j));
    for (int j = i + on; j < n; j++) rank -= v_lt(splat<K>(keys[j]), own);
    for (int j = 0; j < on; j++) order[rank[j]] = i + j;
  )
}

// Two passes for each of a few places: one finds the next key, and one its position. False if that key is tied.
template <class K> RS_INLINE bool pick_least(K* order, const K* keys, i64 count, i64 n) {
  const Vec<K> greatest = splat<K>(~(u64)0 >> (65 - 8 * sizeof(K)));
  Vec<K> last{};
  for (i64 place = 0; place < count; place++) {
    Total<by_smaller, Vec<K>> next{greatest};
    RS_VECTORS(i, 0, n,
      const Vec<K> own = load(keys + i, on);
      next.take(place ? v_where(v_lt(last, own), own, greatest) : own, on);
    )
    last = next.result();
    int found = 0;
    RS_VECTORS(i, 0, n,
      if (const u32 bits = lane_bits(v_eq(load(keys + i, on), last)) & lane_bits(on))
        order[place] = i + __builtin_ctz(bits), found += bits & (bits - 1) ? 2 : 1;
    )
    if (found != 1) return false;
  }
  return true;
}

// In order, some keys that include each one that is among the `count` least so far. The rest would never enter a heap.
template <class K> RS_INLINE i64 contenders(Entry<K>* found, K* best, const K* keys, i64 count, i64 n) {
  for (i64 i = 0; i < count; i++) found[i] = {best[i] = keys[i], (K)i};
  i64 length = count, held = count;
  Vec<K> bound = splat<K>(*std::max_element(best, best + count));
  RS_VECTORS(i, count, n,
    for (u32 bits = lane_bits(v_lt(load(keys + i, on), bound)) & lane_bits(on); bits; bits &= bits - 1) {
      const i64 at = i + __builtin_ctz(bits);
      found[length++] = {best[held++] = keys[at], (K)at};
    }
    if (held >= 2 * count) std::nth_element(best, best + count - 1, best + held), held = count, bound = splat<K>(best[count - 1]);
  )
  return length;
}

// False if there is no memory for it.
template <Ties ties, class K> RS_OUTLINE bool sort_long_row(K* order, const K* keys, i64 count, i64 n) {
  Heap<Entry<K>> entries_heap(n);
  Heap<K> best(2 * count + W);
  if (!entries_heap.block || !best.block) return false;
  Entry<K>* entries = entries_heap.aligned();
  if (ties >= Ties::top && 64 * count <= n) {
    std::partial_sort(entries, entries + count, entries + contenders(entries, best.aligned(), keys, count, n));
  } else {
    for (i64 i = 0; i < n; i++) entries[i] = {keys[i], (K)i};
    if constexpr (ties == Ties::stable) {
      std::sort(entries, entries + n, [](Entry<K> a, Entry<K> b) { return a.key != b.key ? a < b : a.position < b.position; });
    } else if constexpr (ties == Ties::unstable) {
      std::sort(entries, entries + n);
    } else {
      std::nth_element(entries, entries + count - 1, entries + n);
      if (ties == Ties::top) std::sort(entries, entries + count - 1);
    }
  }
  for (i64 i = 0; i < count; i++) order[i] = entries[i].position;
  return true;
}

template <Ties ties, class K> RS_INLINE bool sort_row(K* order, const K* keys, i64 count, i64 n) {
  if (count <= 0) return true;
  if (ties == Ties::top && count <= MOST_PICKED && 4 * count <= n && count * n <= MOST_VISITS) {
    if (pick_least(order, keys, count, n)) return true;
  } else if (ties != Ties::unsorted_top && n <= smaller(16 * count + 32, MOST_RANKED)) {
    i32 ranked[MOST_RANKED];
    rank_row(ranked, keys, n);
    bool is_tied = false;
    for (i64 i = 0; i < count; i++) order[i] = ranked[i], is_tied |= i + 1 < n && keys[ranked[i]] == keys[ranked[i + 1]];
    if (ties == Ties::stable || !is_tied) return true;
  }
  return sort_long_row<ties>(order, keys, count, n);
}

}  // namespace restride
#pragma GCC visibility pop

#define RS_SORT(ties, ...) \
  if (!sort_row<ties>(__VA_ARGS__)) return OUT_OF_MEMORY
