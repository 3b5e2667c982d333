// A run of launches as one call, with one wake-up of the threads.
#pragma once
#include "threads.h"

namespace restride {

// `table` has for each launch its kernel, its number of arguments, and for each of those a word's position and an addend.
// It ends in 0.
struct Run {
  const i64 *table, *words;
  i64 done;
  int status;
  Team team;

  // Goes on until the end, or until a kernel fails or asks for the team.
  RS_OUTLINE void proceed() {
    for (; *table; table += 2 + 2 * table[1], done++)
      if ((status = launch())) return;
  }
  RS_OUTLINE int launch() {
    i64* args = (i64*)__builtin_alloca(table[1] * sizeof(i64));
    for (i64 n = 0; n < table[1]; n++) args[n] = words[table[2 + 2 * n]] + table[3 + 2 * n];
    return ((int (*)(const i64*, Team*))table[0])(args, &team);
  }
};

}  // namespace restride

// The first word is the table's address, and the second is where to leave the position of a launch that fails.
extern "C" __attribute__((visibility("default"))) int restride_run(const long long* words, void*) {
  using namespace restride;
  Run run{(const i64*)words[0], words};
  run.proceed();
  if (run.status == WANTS_TEAM) {
    auto join = [](i64 first, i64, void* context) {  // The first to arrive leads, so nobody waits for one who never comes.
      Run& run = *(Run*)context;
      if (__atomic_exchange_n(&run.team.is_led, true, __ATOMIC_ACQ_REL)) return run.team.follow(first);
      run.team.leader = first, run.proceed(), run.team.dismiss();
    };
    run.team.size = pool_size();
    on_threads(run.team.size, join, &run);
  }
  if (run.status) *(i64*)words[1] = run.done;
  return run.status;
}
