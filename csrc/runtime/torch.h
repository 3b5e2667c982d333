// The runtime library of a Python process: torch as the host, and the way in from Python. No other file knows of either.
#pragma once

// Of Python's stable ABI and of libc, declared here because Python.h is slow to read and often not installed.
extern "C" {
void* PyLong_AsVoidPtr(void*);
long long PyLong_AsLongLong(void*);
void* PyLong_FromLong(long);
void* PyErr_Occurred();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
void* dlsym(void*, const char*);
int madvise(void*, unsigned long, int);
}

#pragma GCC visibility push(hidden)
#include "compare.h"
#include "forked.h"
#include "run.h"
#include "scratch.h"

namespace restride::torch {

static void* library;
static bool is_serial, is_forked;
static int huge_page_advice;  // For madvise, or 0 if the system has none.
static int (*get_num_threads)(unsigned*);
static int (*parallel_for)(i64 begin, i64 end, i64 grain, void (*work)(i64, i64, void*), void* context);

inline i64 threads() {
  unsigned count = 1;
  if (!is_serial) get_num_threads(&count);
  return count;
}

inline void share_out(i64 count, void (*work)(i64, i64, void*), void* context) {
  if (is_forked && libc::is_first_thread()) forked::parallel_for(count, work, context);
  else parallel_for(0, count, 1, work, context);
}

// Fresh memory costs a fault for each page, so ask for huge ones.
inline void* allocate(i64 bytes) {
  constexpr i64 HUGE_PAGE = 2 << 20, ALWAYS_FRESH = 32 << 20;  // From there on glibc maps new pages for every allocation.
  void* block = __builtin_malloc(bytes);
  if (block && huge_page_advice && bytes >= ALWAYS_FRESH) {
    const i64 start = ((i64)block + HUGE_PAGE - 1) & -HUGE_PAGE;
    madvise((void*)start, ((i64)block + bytes - start) & -HUGE_PAGE, huge_page_advice);
  }
  return block;
}

constexpr Host HOST{
    Host::VERSION,
    threads,
    share_out,
    run_task,
    allocate,
    [](void* block) { __builtin_free(block); },
    [](const char* name) { return dlsym(library, name); },
    Scratch::borrow,
    Scratch::give_back,
};

}  // namespace restride::torch
#pragma GCC visibility pop

// The table for kernels, given a handle through which torch's symbols are found.
RS_EXPORT const restride::Host* restride_torch_host(void* handle, int advice) {
  using namespace restride::torch;
  library = handle, huge_page_advice = advice;
  get_num_threads = (decltype(get_num_threads))dlsym(handle, "torch_get_num_threads");
  parallel_for = (decltype(parallel_for))dlsym(handle, "torch_parallel_for");
  return restride::host = &HOST;
}

RS_EXPORT void restride_set_serial(bool is_serial) { restride::torch::is_serial = is_serial; }

RS_EXPORT void restride_note_fork(const char* allowed_cores) {
  restride::torch::is_forked = true;
  restride::forked::start_afresh(allowed_cores);
}

// A built-in function, which starts in a fraction of the time that ctypes takes. It calls the function whose address is
// `self` on an array of the integer `arguments`, and returns its status.
RS_EXPORT void* restride_call(void* self, void* const* arguments, long count) {
  long long* words = (long long*)__builtin_alloca(count * sizeof(long long));
  for (long i = 0; i < count; i++)
    if ((words[i] = PyLong_AsLongLong(arguments[i])) == -1 && PyErr_Occurred()) return nullptr;
  auto function = (int (*)(const long long*, void*))PyLong_AsVoidPtr(self);
  void* thread = PyEval_SaveThread();
  int status = function(words, nullptr);
  PyEval_RestoreThread(thread);
  return PyLong_FromLong(status);
}
