// The system as the host of kernels: OpenMP's threads, libc's memory and libm's functions.
#pragma once
#include <dlfcn.h>
#include <stdlib.h>
#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

#include "../runtime/run.h"
#include "../runtime/scratch.h"

// libgomp's, called by name so that any compiler will do.
extern "C" {
void GOMP_parallel(void (*work)(void*), void* context, unsigned threads, unsigned flags);
int omp_get_max_threads();
int omp_get_num_threads();
int omp_get_thread_num();
}

namespace restride::standalone {

static thread_local i64 thread_count;  // Of the model that this thread is running.

inline void parallel_for(i64 count, void (*work)(i64, i64, void*), void* context) {
  struct Loop {
    i64 count, threads;
    void (*work)(i64, i64, void*);
    void* context;
  } loop{count, thread_count, work, context};
  auto part = [](void* given) {
    const Loop& loop = *(Loop*)given;
    const i64 own = omp_get_thread_num(), all = omp_get_num_threads();  // OpenMP may give fewer than were asked for.
    const i64 first = loop.count * own / all, stop = loop.count * (own + 1) / all;
    thread_count = loop.threads;
    if (first < stop) loop.work(first, stop, loop.context);
  };
  GOMP_parallel(part, &loop, thread_count, 0);  // Always as many, or OpenMP would end and start threads.
}

// By the names in `_target.py`.
#ifdef __x86_64__
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2"); }
inline bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}
inline bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }
inline bool has_newer_feature(int bit) {  // Older compilers have no names for these.
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> bit & 1;
}
inline bool has_avx_vnni() { return has_newer_feature(4); }
inline bool has_bf16() { return has_newer_feature(5); }
#else
inline bool has_neon() { return true; }
inline bool has_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif
inline bool has_generic() { return true; }

inline void* find_math(const char* name) { return dlsym(dlopen("libm.so.6", RTLD_NOW), name); }

}  // namespace restride::standalone

extern "C" const restride::Host restride_system_host{
    restride::Host::VERSION,
    [] { return restride::standalone::thread_count; },
    restride::standalone::parallel_for,
    restride::run_task,
    [](restride::i64 bytes) { return malloc(bytes); },
    free,
    restride::standalone::find_math,
    restride::Scratch::borrow,
    restride::Scratch::give_back,
};
