// What a kernel needs from its process: torch's symbols, and memory for local buffers.
#pragma once
#include "isa.h"

extern "C" {
__attribute__((visibility("default"))) void* dlsym(void*, const char*);
__attribute__((visibility("default"))) int sched_yield();
// The loader sets both: a handle through which torch's symbols are found, and whether to run on one thread.
__attribute__((visibility("default"))) void* restride_torch;
__attribute__((visibility("default"))) int restride_serial;
}

// A function of torch's stable C interface that takes these types and returns a status. It is looked up once.
#define RS_FROM_TORCH(name, ...)                                          \
  ({                                                                      \
    static void* found;                                                   \
    (int (*)(__VA_ARGS__))(found ? found : found = dlsym(restride_torch, #name)); \
  })

namespace restride {

constexpr int OUT_OF_MEMORY = -1;

// A local buffer too long for the stack, or of unknown length.
template <class T> struct Heap {
  void* block;
  RS_INLINE explicit Heap(i64 length) : block(__builtin_malloc((length > 0 ? length : 0) * sizeof(T) + 64)) {}
  RS_INLINE ~Heap() { __builtin_free(block); }
  RS_INLINE T* aligned() const { return (T*)(((u64)block + 63) & ~63ull); }
};

}  // namespace restride
