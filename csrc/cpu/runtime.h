// What a kernel needs from its process: torch's thread pool and symbols, and memory for local buffers.
#pragma once
#include "vector.h"

extern "C" {
void* dlsym(void*, const char*);
// The loader sets both: a handle through which torch's symbols are found, and whether the pool is unusable.
__attribute__((visibility("default"))) void* restride_torch;
__attribute__((visibility("default"))) int restride_serial;
}

#pragma GCC visibility push(hidden)
namespace restride {

constexpr int OUT_OF_MEMORY = -1;

// A thread's run of the flattened indices of some nested loops, seen from one of them.
struct Share {
  i64 begin, end;
  // `below` is the number of flattened indices in one step of this loop.
  RS_INLINE i64 first(i64 below) const { return begin > 0 ? begin / below : 0; }
  RS_INLINE i64 stop(i64 below, i64 extent) const { return end >= below * extent ? extent : (end + below - 1) / below; }
  RS_INLINE Share within(i64 i, i64 below) const { return {begin - i * below, end - i * below}; }
};

using Task = int (*)(const i64* args, Share);

// Runs `task` over [0, count), on as many threads as have a `grain` of the `work` each. Returns a task's failure, or 0.
RS_OUTLINE inline int run(Task task, const i64* args, i64 count, i64 work, i64 grain) {
  if (count <= 0) return 0;
  if (count == 1 || work < 2 * grain || restride_serial) return task(args, {0, count});
  using ParallelFor = int (*)(i64, i64, i64, void (*)(i64, i64, void*), void*);
  static ParallelFor parallel_for;
  if (!parallel_for) parallel_for = (ParallelFor)dlsym(restride_torch, "torch_parallel_for");
  struct Job { Task task; const i64* args; int status; } job{task, args, 0};
  auto share = [](i64 begin, i64 end, void* context) {
    Job& job = *(Job*)context;
    if (int status = job.task(job.args, {begin, end})) __atomic_store_n(&job.status, status, __ATOMIC_RELAXED);
  };
  i64 least = count / (work / grain);
  parallel_for(0, count, least ? least : 1, share, &job);
  return job.status;
}

// A local buffer too long for the stack, or of unknown length.
template <class T> struct Heap {
  void* block;
  RS_INLINE explicit Heap(i64 length) : block(__builtin_malloc((length > 0 ? length : 0) * sizeof(T) + 64)) {}
  RS_INLINE ~Heap() { __builtin_free(block); }
  RS_INLINE T* aligned() const { return (T*)(((u64)block + 63) & ~63ull); }
};

}  // namespace restride
#pragma GCC visibility pop
