// Giving a kernel's shares to the host's threads.
#pragma once
#include "../cpu/host.h"
#include "libc.h"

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

// Where one follower waits, on a cache line of its own. The leader touches it only for a job that needs this thread.
struct alignas(64) Seat {
  enum : int { IDLE, OFFERED, SERVING, DISMISSED };
  int state;
  bool is_asleep;
  Job* job;

  int read() const { return __atomic_load_n(&state, __ATOMIC_ACQUIRE); }
  void write(int next) { __atomic_store_n(&state, next, __ATOMIC_RELEASE); }
  // The follower takes an offer, or else the leader withdraws it.
  bool answer(int next) {
    int offered = OFFERED;
    return read() == OFFERED && __atomic_compare_exchange_n(&state, &offered, next, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  }
  void sleep() {
    __atomic_store_n(&is_asleep, true, __ATOMIC_SEQ_CST);
    libc::sleep_while(state, IDLE);
    __atomic_store_n(&is_asleep, false, __ATOMIC_RELAXED);
  }
};

// Threads that stay at hand through a run of launches. The leader offers each job, and the others join it if they are in time.
struct Team {
  // A waiting thread spins, then lets others have its core, and after a millisecond or so sleeps.
  static constexpr int SPINS = 1 << 12, YIELDS = 1 << 12;
  Seat* seats;
  i64 size, leader;  // The size is 0 until the threads have been woken.
  bool is_led;

  RS_INLINE void lead(Job& job) {
    const i64 count = job.shares.count, own = leader < count ? leader : 0;
    announce(count, Seat::OFFERED, &job);
    job.serve(own, own + 1, count);
    for (Seat* seat = seats; seat < seats + count; seat++) {
      if (seat->answer(Seat::IDLE)) continue;
      for (i64 waits = 0; seat->read() == Seat::SERVING; waits++) wait(waits);
    }
  }
  RS_INLINE void follow(i64 own, int yields = YIELDS) {
    Seat& seat = seats[own];
    for (i64 waits = 0; seat.read() != Seat::DISMISSED; waits++) {
      if (seat.answer(Seat::SERVING)) {
        seat.job->serve(own, own + 1, Shares::NEIGHBOURS);
        seat.write(Seat::IDLE), waits = 0;
      } else if (waits < SPINS + yields) {
        wait(waits);
      } else {
        seat.sleep(), waits = 0;
      }
    }
  }
  RS_INLINE void dismiss() { announce(size, Seat::DISMISSED, nullptr); }

 private:
  static RS_INLINE void wait(i64 waits) { waits < SPINS ? relax() : (void)libc::yield(); }
  // One fence serves all the seats, so that their cache misses overlap.
  RS_INLINE void announce(i64 count, int state, Job* job) {
    for (i64 n = 0; n < count; n++)
      if (n != leader) seats[n].job = job, seats[n].write(state);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    for (i64 n = 0; n < count; n++)
      if (__atomic_load_n(&seats[n].is_asleep, __ATOMIC_RELAXED)) libc::wake(seats[n].state);
  }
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
