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

// Runs `task` over [0, count), with at least a `grain` of the `work` for each thread. Returns a task's failure, or 0.
RS_OUTLINE inline int run(Task task, const i64* args, i64 count, i64 work, i64 grain) {
  if (count <= 0) return 0;
  const i64 grains = smaller(work / grain, count);
  u32 pool = 1;
  if (grains > 1 && !restride_serial) RS_FROM_TORCH(torch_get_num_threads, u32*)(&pool);
  const i64 threads = smaller(pool, grains);
  if (threads <= 1) {
    Part whole{0, count};
    return task(args, {&whole, 1, count, 0, 1});
  }
  Part* parts = (Part*)__builtin_alloca_with_align(threads * sizeof(Part), 8 * alignof(Part));
  for (i64 n = 0; n < threads; n++) parts[n] = {count * n / threads, count * (n + 1) / threads};
  struct Job { Task task; const i64* args; Shares shares; int status; } job{task, args, {parts, threads, count / grains}};
  auto serve = [](i64 first, i64 stop, void* context) {  // One call gets several parts if the pool is busy.
    Job& job = *(Job*)context;
    Shares shares = job.shares;
    shares.at = first, shares.stop = smaller(stop + Shares::NEIGHBOURS, first + shares.count);
    if (int status = job.task(job.args, shares)) __atomic_store_n(&job.status, status, __ATOMIC_RELAXED);
  };
  RS_FROM_TORCH(torch_parallel_for, i64, i64, i64, void (*)(i64, i64, void*), void*)(0, threads, 1, serve, &job);
  return job.status;
}

}  // namespace restride
