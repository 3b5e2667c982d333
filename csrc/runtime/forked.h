// Threads for a forked process. The thread that forked may have inherited an OpenMP pool without its threads, and would
// wait for them for ever. Nothing tells whether it has, so it leads a team of its own. Other threads can use OpenMP.
#pragma once
#include "team.h"

namespace restride::forked {

constexpr i64 MOST_THREADS = 1024;
static Seat seats[MOST_THREADS];
static Team team;
static char cores[MOST_THREADS / 8];  // As bits. Under OMP_PROC_BIND a new thread would inherit only one.

// After each fork, which leaves the followers behind.
inline void start_afresh(const char* allowed_cores) {
  __builtin_memcpy(cores, allowed_cores, sizeof cores);
  team = {seats, 1};
}

inline void* follow(void* own) {
  libc::set_affinity(0, sizeof cores, cores);
  team.follow((i64)own, 0);  // It sleeps early, since torch's own threads may need the core.
  return nullptr;
}

// For `Host::parallel_for`.
inline void parallel_for(i64 count, void (*work)(i64, i64, void*), void* context) {
  for (unsigned long thread; team.size < smaller(count, MOST_THREADS); team.size++) {
    seats[team.size] = {};
    if (libc::create_thread(&thread, nullptr, follow, (void*)team.size)) break;
  }
  auto task = [](const i64* args, Shares shares) {
    for (Share share; shares.take(share);) ((decltype(work))args[0])(share.begin, share.end, (void*)args[1]);
    return 0;
  };
  const i64 args[] = {(i64)work, (i64)context};
  run_task(task, args, &team, count, count, 1);
}

}  // namespace restride::forked
