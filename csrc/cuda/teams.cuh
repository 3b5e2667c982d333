// Reductions and scans over a team: the SIZE threads of a block that share a row, STEP threads apart.
// Every thread of the block must make the call. The order of operations is fixed, so results repeat.
#pragma once

struct Add { template <class T> static INLINE T of(T a, T b) { return T(wrapping(a) + wrapping(b)); } };
struct Mul { template <class T> static INLINE T of(T a, T b) { return T(wrapping(a) * wrapping(b)); } };
struct Min { template <class T> static INLINE T of(T a, T b) { return minimum(a, b); } };
struct Max { template <class T> static INLINE T of(T a, T b) { return maximum(a, b); } };
struct And { static INLINE bool of(bool a, bool b) { return a && b; } };
struct Or { static INLINE bool of(bool a, bool b) { return a || b; } };

template <int THREADS, class T>
INLINE Shared<THREADS, T>& mailboxes() {
  __shared__ Shared<THREADS, T> boxes;
  return boxes;
}

template <int THREADS, int STEP, int SIZE>
struct Team {
  static_assert(THREADS % 32 == 0 && THREADS % (STEP * SIZE) == 0, "a block holds whole warps and whole teams");
  static_assert((STEP & (STEP - 1)) == 0 && (SIZE & (SIZE - 1)) == 0, "members are found by their bits");

  static constexpr int IN_WARP = STEP >= 32 ? 1 : SIZE < 32 / STEP ? SIZE : 32 / STEP;  // Members in one warp.
  static constexpr int WARPS = SIZE / IN_WARP;
  static constexpr int SPAN = STEP * IN_WARP;  // From a member to its twin in the team's next warp.

  // All the members' values combined.
  template <class Op, class T>
  static INLINE T reduce(T value) {
    value = among<Op, IN_WARP>(value);
    if constexpr (WARPS > 1) {
      constexpr int READERS = IN_WARP < WARPS ? IN_WARP : WARPS;  // A warp's members share out the other warps.
      const u32 first = threadIdx.x / STEP % READERS;
      auto& boxes = post(value);
      value = boxes.get(twin(first));
#pragma unroll
      for (int next = READERS; next < WARPS; next += READERS) value = Op::of(value, boxes.get(twin(first + next)));
      __syncthreads();
      value = among<Op, READERS>(value);
    }
    return value;
  }

  // `carry` combined with the values of the members before this one. `carry` then takes in all of theirs.
  template <class Op, class T>
  static INLINE T scan(T value, T& carry) {
    const int lane = threadIdx.x % 32, member = threadIdx.x / STEP % IN_WARP;
    T previous = value;
    if constexpr (IN_WARP > 1) {
#pragma unroll
      for (int distance = 1; distance < IN_WARP; distance *= 2) {
        T other = T(__shfl_up_sync(~0u, value, distance * STEP));
        if (member >= distance) value = Op::of(other, value);
      }
      previous = T(__shfl_up_sync(~0u, value, STEP));
      value = T(__shfl_sync(~0u, value, lane + (IN_WARP - 1 - member) * STEP));
    }
    T before = carry;
    if constexpr (WARPS > 1) {
      auto& boxes = post(value);
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        if (twin(warp) == threadIdx.x) before = carry;
        carry = Op::of(carry, boxes.get(twin(warp)));
      }
      __syncthreads();
    } else {
      carry = Op::of(carry, value);
    }
    return member == 0 ? before : Op::of(before, previous);
  }

 private:
  template <class Op, int MEMBERS, class T>
  static INLINE T among(T value) {
#pragma unroll
    for (int distance = STEP; distance < STEP * MEMBERS; distance *= 2)
      value = Op::of(value, T(__shfl_xor_sync(~0u, value, distance)));
    return value;
  }

  static INLINE u32 twin(u32 warp) { return threadIdx.x + (warp - threadIdx.x / SPAN % WARPS) * SPAN; }

  template <class T>
  static INLINE Shared<THREADS, T>& post(T value) {
    auto& boxes = mailboxes<THREADS, T>();
    boxes.put(threadIdx.x, value);
    __syncthreads();
    return boxes;
  }
};
