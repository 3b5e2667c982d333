// What the runtime needs of Linux and its libc. The system's headers are slow to read, and a host may include them too,
// so these have names of their own.
#pragma once
#include "../cpu/base.h"

#define RS_LIBC(name) __asm__(name) __attribute__((visibility("default")))

namespace restride::libc {

long system_call(long number, ...) RS_LIBC("syscall");
int yield() RS_LIBC("sched_yield");
int own_process() RS_LIBC("getpid");
int set_affinity(int thread, unsigned long bytes, const void* mask) RS_LIBC("sched_setaffinity");
int create_thread(unsigned long* thread, const void* attributes, void* (*work)(void*), void* context) RS_LIBC("pthread_create");
int create_key(unsigned* key, void (*at_thread_exit)(void*)) RS_LIBC("pthread_key_create");
int delete_key(unsigned key) RS_LIBC("pthread_key_delete");
void* get_specific(unsigned key) RS_LIBC("pthread_getspecific");
int set_specific(unsigned key, const void* value) RS_LIBC("pthread_setspecific");
void release(void* block) RS_LIBC("free");

#ifdef __x86_64__
constexpr long GETTID = 186, FUTEX = 202;
#else
constexpr long GETTID = 178, FUTEX = 98;
#endif
constexpr long PRIVATE_WAIT = 128, PRIVATE_WAKE = 129;

// In a forked process, it is the thread that forked.
inline bool is_first_thread() { return system_call(GETTID) == own_process(); }

// It may return early.
inline void sleep_while(int& word, long value) { system_call(FUTEX, &word, PRIVATE_WAIT, value, nullptr); }
inline void wake(int& word) { system_call(FUTEX, &word, PRIVATE_WAKE, 1l); }

}  // namespace restride::libc
