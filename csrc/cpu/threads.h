// Sharing a kernel's outer loops among torch's threads.
#pragma once
#include "runtime.h"

namespace restride {

// A range of the flattened iterations of nested loops, relative to the start of the current loop.
struct Share {
  i64 begin, end;
  // `below` is the number of flattened indices in one step of this loop.
  RS_INLINE i64 first(i64 below) const { return begin > 0 ? begin / below : 0; }
  RS_INLINE i64 stop(i64 below, i64 extent) const { return end >= below * extent ? extent : (end + below - 1) / below; }
  RS_INLINE Share within(i64 i, i64 below) const { return {begin - i * below, end - i * below}; }
};

// The indices that nobody has taken yet from one thread's part, on a cache line of their own.
struct alignas(64) Part { i64 next, end; };

// Work stealing. A thread takes chunks of its own part, which may still be in its cache from the last kernel, and then
// steals from its neighbours'. Cores differ in speed and rows in cost, so a static split would wait for the slowest.
struct Shares {
  static constexpr i64 NEIGHBOURS = 3;
  Part* parts;
  i64 count, least, at, stop;  // Visits the parts [at, stop) modulo `count`. A chunk has `least` indices or more.
  RS_OUTLINE bool take(Share& share) {
    for (; at < stop; at++) {
      Part& part = parts[at < count ? at : at - count];
      for (i64 begin = __atomic_load_n(&part.next, __ATOMIC_RELAXED); begin < part.end;) {
        const i64 left = part.end - begin, end = begin + (left < 2 * least ? left : larger(left / 3, least));
        if (__atomic_compare_exchange_n(&part.next, &begin, end, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
          return share = {begin, end}, true;
      }
    }
    return false;
  }
};

using Task = int (*)(const i64* args, Shares);

struct Job {
  Task task;
  const i64* args;
  Shares shares;
  int status;
  // Starts on the parts [first, stop), and then visits `more` others.
  RS_OUTLINE void serve(i64 first, i64 stop, i64 more) {
    Shares own = shares;
    own.at = first, own.stop = smaller(stop + more, first + own.count);
    if (int failure = task(args, own)) __atomic_store_n(&status, failure, __ATOMIC_RELAXED);
  }
};

// Threads that stay awake through a run of launches. The leader offers each job, and the others join it if they are in time.
struct Team {
  static constexpr int SPINS = 1 << 12;  // After which a waiting thread lets others have its core.
  i64 size, leader;                      // The size is 0 until the threads have been woken.
  bool is_led;
  alignas(64) i64 turn;  // Odd while `job` is on offer, and -1 at the end.
  Job* job;
  alignas(64) i64 inside;

  static RS_INLINE void wait(int& spins) { ++spins < SPINS ? isa::pause() : (void)sched_yield(); }
  RS_INLINE void lead(Job& offered) {
    const i64 own = leader < offered.shares.count ? leader : 0;
    job = &offered, __atomic_store_n(&turn, turn + 1, __ATOMIC_SEQ_CST);
    offered.serve(own, own + 1, offered.shares.count);
    __atomic_store_n(&turn, turn + 1, __ATOMIC_SEQ_CST);
    for (int spins = 0; __atomic_load_n(&inside, __ATOMIC_SEQ_CST);) wait(spins);
  }
  RS_INLINE void follow(i64 own) {
    int spins = 0;
    for (i64 served = 0, now; (now = __atomic_load_n(&turn, __ATOMIC_ACQUIRE)) >= 0; wait(spins)) {
      if (now % 2 == 0 || now == served) continue;
      __atomic_fetch_add(&inside, 1, __ATOMIC_SEQ_CST);
      if (__atomic_load_n(&turn, __ATOMIC_SEQ_CST) == now && own < job->shares.count) job->serve(own, own + 1, Shares::NEIGHBOURS);
      __atomic_fetch_sub(&inside, 1, __ATOMIC_SEQ_CST);
      served = now, spins = 0;
    }
  }
  RS_INLINE void dismiss() { __atomic_store_n(&turn, -1, __ATOMIC_RELEASE); }
};
constexpr int WANTS_TEAM = -2;  // The status of a kernel that has done nothing, and is to be launched again.

RS_INLINE i64 pool_size() {
  u32 pool = 1;
  if (!restride_serial) RS_FROM_TORCH(torch_get_num_threads, u32*)(&pool);
  return pool;
}

// One call of `work` gets several indices if the pool is busy.
RS_INLINE void on_threads(i64 count, void (*work)(i64, i64, void*), void* context) {
  RS_FROM_TORCH(torch_parallel_for, i64, i64, i64, void (*)(i64, i64, void*), void*)(0, count, 1, work, context);
}

// Runs `task` over [0, count), with at least a `grain` of the `work` for each thread. Returns a task's failure, or 0.
RS_OUTLINE inline int run(Task task, const i64* args, Team* team, i64 count, i64 work, i64 grain) {
  if (count <= 0) return 0;
  const i64 grains = smaller(work / grain, count);
  const i64 threads = grains <= 1 ? 1 : smaller(team && team->size ? team->size : pool_size(), grains);
  if (threads <= 1) {
    Part whole{0, count};
    return task(args, {&whole, 1, count, 0, 1});
  }
  if (team && !team->size) return WANTS_TEAM;
  Part* parts = (Part*)__builtin_alloca_with_align(threads * sizeof(Part), 8 * alignof(Part));
  for (i64 n = 0; n < threads; n++) parts[n] = {count * n / threads, count * (n + 1) / threads};
  Job job{task, args, {parts, threads, count / grains}};
  if (team) team->lead(job);
  else on_threads(threads, [](i64 first, i64 stop, void* job) { ((Job*)job)->serve(first, stop, Shares::NEIGHBOURS); }, &job);
  return job.status;
}

}  // namespace restride
