// All that a kernel asks of its process: one table of functions, which the loader attaches to each library.
#pragma once
#include "threads.h"

namespace restride {

struct Host {
  static constexpr i64 VERSION = 2;  // Of this table, of `Shares`, and of a kernel's signature.
  i64 version;
  i64 (*threads)();
  // Calls `work(first, stop, context)` on ranges that cover [0, count), side by side.
  void (*parallel_for)(i64 count, void (*work)(i64, i64, void*), void* context);
  // Runs `task` over [0, count), with at least a `grain` of the `work` for each thread. Returns a task's failure, or 0.
  int (*run)(Task task, const i64* args, Team* team, i64 count, i64 work, i64 grain);
  void* (*allocate)(i64 bytes);
  void (*release)(void*);
  // A function of libm or SLEEF by its name. A host may lack SLEEF's.
  void* (*find_math)(const char* name);
  // Memory that the calling thread keeps between launches. What was borrowed last is given back first.
  void* (*borrow)(i64 bytes);
  void (*give_back)(void*, i64 bytes);
};
#ifdef RS_STANDALONE  // The kernels are linked with their host.
extern "C" const Host restride_system_host;
static const Host* const host = &restride_system_host;
#else
static const Host* host;
#endif

constexpr int OUT_OF_MEMORY = -1;

// The attribute tells the compiler that the memory overlaps no other.
RS_OUTLINE __attribute__((malloc)) inline void* borrow(i64 bytes) { return host->borrow(bytes); }

// A local buffer too long for the stack, or of unknown length.
template <class T> struct Heap {
  i64 bytes;
  void* block;
  RS_INLINE explicit Heap(i64 length) : bytes(larger(length, 0) * sizeof(T) + 64), block(borrow(bytes)) {}
  RS_INLINE ~Heap() { host->give_back(block, bytes); }
  RS_INLINE T* aligned() const { return (T*)(((u64)block + 63) & ~63ull); }
};

}  // namespace restride

#ifndef RS_STANDALONE
// False if the library was built for another version of the table.
RS_EXPORT bool restride_attach(const restride::Host* given) {
  if (given->version != restride::Host::VERSION) return false;
  restride::host = given;
  return true;
}
#endif
