// Giving a kernel's shares to the host's threads.
#pragma once
#include "../cpu/host.h"

extern "C" __attribute__((visibility("default"))) int sched_yield();

namespace restride {

// In a loop that waits for another thread.
RS_INLINE void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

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

  static RS_INLINE void wait(int& spins) { ++spins < SPINS ? relax() : (void)sched_yield(); }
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

// For `Host::run`.
inline int run_task(Task task, const i64* args, Team* team, i64 count, i64 work, i64 grain) {
  if (count <= 0) return 0;
  const i64 grains = smaller(work / grain, count);
  const i64 threads = grains <= 1 ? 1 : smaller(team && team->size ? team->size : host->threads(), grains);
  if (threads <= 1) {
    Part whole{0, count};
    return task(args, {&whole, 1, count, 0, 1});
  }
  if (team && !team->size) return WANTS_TEAM;
  Part* parts = (Part*)__builtin_alloca_with_align(threads * sizeof(Part), 8 * alignof(Part));
  for (i64 n = 0; n < threads; n++) parts[n] = {count * n / threads, count * (n + 1) / threads};
  Job job{task, args, {parts, threads, count / grains}};
  if (team) team->lead(job);
  else host->parallel_for(threads, [](i64 first, i64 stop, void* job) { ((Job*)job)->serve(first, stop, Shares::NEIGHBOURS); }, &job);
  return job.status;
}

}  // namespace restride
