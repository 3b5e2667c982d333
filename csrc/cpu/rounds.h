// A kernel whose steps depend on each other: the threads share each one, and finish it before the next begins.
#pragma once
#include "host.h"

namespace restride {

// Runs `task` once for each round, whose number it finds just before its `Words` arguments.
// The `work` is that of all the rounds, since threads that have been woken for one stay for the rest.
template <int Words> inline int run_rounds(i64 rounds, Task task, const i64* args, Team* team, i64 count, i64 work, i64 grain) {
  i64 words[1 + Words];
  __builtin_memcpy(words + 1, args, Words * sizeof(i64));
  for (words[0] = 0; words[0] < rounds; words[0]++)
    if (int status = host->run(task, words + 1, team, count, work, grain)) return status;
  return 0;
}

}  // namespace restride
