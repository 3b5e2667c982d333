// Runs a CUDA launch on one host thread: blocks in turn, and a block's threads as fibers that switch at barriers
// and shuffles. It stops at what a GPU would fault on, hang on, or get wrong only now and then.
#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include <setjmp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "interface.h"

using i64 = long long;
using u64 = unsigned long long;

struct Launch {
  void (*thread)(Machine*, const void*);
  const void* arguments;
  i64 grid[3], threads;
  i64 buffer_count;
  const i64* buffers;  // For each: its pointer, then the start and the end of its storage.
  i64 details[3];
  char fault[200];
};

namespace {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 20, SHARED_BYTES = 48 << 10, MOST_ARRAYS = 64, SEVERAL = -1;
constexpr int FAULT = -1;

enum State { NEW, AT_SHUFFLE, AT_BARRIER, DONE };
struct Fiber { jmp_buf start, paused; bool made; State state; u64 offered, shown; };
struct Use { i64 written, read; int writer, reader; };  // The last write and read of a slot, timed in barriers.
struct Array { const void* address; Use* uses; };

Machine machine;
Launch* launch;
Fiber fibers[MOST_THREADS];
jmp_buf scheduler, stop;
Use uses[SHARED_BYTES / 4];
Array arrays[MOST_ARRAYS];
int array_count, shared_bytes, status;
i64 now, block_began;

template <class... Details>
[[noreturn]] void fault(const char* format, Details... details) {
  int length = snprintf(launch->fault, sizeof launch->fault, "block (%u, %u, %u), thread %u: ", machine.block.x,
                        machine.block.y, machine.block.z, machine.thread.x);
  snprintf(launch->fault + length, sizeof launch->fault - length, format, details..., 0);
  status = FAULT;
  _longjmp(stop, 1);
}

void pause_at(State state) {
  Fiber& fiber = fibers[machine.thread.x];
  fiber.state = state;
  if (!_setjmp(fiber.paused)) _longjmp(scheduler, 1);
}

void fiber_main() {
  _setjmp(fibers[machine.thread.x].start);
  launch->thread(&machine, launch->arguments);
  pause_at(DONE);
}

void make_fiber(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  context.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  context.uc_stack.ss_size = STACK_BYTES;
  if (context.uc_stack.ss_sp == MAP_FAILED) fault("no memory for a stack");
  makecontext(&context, fiber_main, 0);
  fiber.made = true;
  setcontext(&context);
}

void resume(int thread) {
  Fiber& fiber = fibers[machine.thread.x = thread];
  if (_setjmp(scheduler)) return;
  if (!fiber.made) make_fiber(fiber);
  _longjmp(fiber.state == NEW ? fiber.start : fiber.paused, 1);
}

int count(State state, int first, int last) {
  int found = 0;
  for (int thread = first; thread < last; ++thread) found += fibers[thread].state == state;
  return found;
}

void run_warp(int first, int last) {
  for (;;) {
    for (int thread = first; thread < last; ++thread) resume(thread);
    int shuffling = count(AT_SHUFFLE, first, last);
    if (shuffling == 0) return;
    if (shuffling != 32) fault("only %d threads of the warp reach a shuffle", shuffling);
    for (int thread = first; thread < last; ++thread) fibers[thread].shown = fibers[thread].offered;
  }
}

void run_block(int threads) {
  for (int thread = 0; thread < threads; ++thread) fibers[thread].state = NEW;
  for (block_began = ++now;; ++now) {
    for (int first = 0; first < threads; first += 32) run_warp(first, first + 32 < threads ? first + 32 : threads);
    int waiting = count(AT_BARRIER, 0, threads);
    if (waiting == 0) return;
    if (waiting != threads) fault("only %d of %d threads reach a barrier", waiting, threads);
  }
}

u64 shuffle(u64 value, unsigned lane) {
  fibers[machine.thread.x].offered = value;
  pause_at(AT_SHUFFLE);
  return fibers[machine.thread.x / 32 * 32 + lane].shown;
}

void fail(int code, i64 a, i64 b, i64 c) {
  status = code, launch->details[0] = a, launch->details[1] = b, launch->details[2] = c;
  _longjmp(stop, 1);
}

void watch_global(const void* buffer, const void* address, int bytes) {
  i64 at = i64(address);
  if (at & (bytes - 1)) fault("misaligned access of %d bytes, at byte %lld of a buffer", bytes, at - i64(buffer));
  for (const i64* known = launch->buffers; known < launch->buffers + 3 * launch->buffer_count; known += 3)
    if (known[0] == i64(buffer) && known[1] <= at && at + bytes <= known[2]) return;
  fault("out-of-bounds access of %d bytes, at byte %lld of a buffer", bytes, at - i64(buffer));
}

Use* uses_of(const void* address, int bytes) {
  for (int n = 0; n < array_count; ++n)
    if (arrays[n].address == address) return arrays[n].uses;
  if (array_count == MOST_ARRAYS || shared_bytes + bytes > SHARED_BYTES) fault("too much shared memory");
  arrays[array_count] = {address, uses + shared_bytes / 4};
  shared_bytes += bytes;
  return arrays[array_count++].uses;
}

// Between two barriers, a slot that one thread writes is no other's to touch: not even in the same warp.
void watch_shared(const void* array, int slots, int slot_bytes, i64 index, bool writes) {
  if (index < 0 || index >= slots) fault("out-of-bounds access to shared memory, at slot %lld of %d", index, slots);
  Use& use = uses_of(array, slots * slot_bytes)[index];
  int thread = machine.thread.x;
  if ((use.written == now && use.writer != thread) || (writes && use.read == now && use.reader != thread))
    fault("a barrier is missing: another thread uses shared slot %lld", index);
  if (writes) {
    use.written = now, use.writer = thread;
  } else {
    if (use.written < block_began) fault("a barrier is missing: shared slot %lld is read before it is written", index);
    use.reader = use.read == now && use.reader != thread ? SEVERAL : thread;
    use.read = now;
  }
}

}  // namespace

// 0, a failed check's status, or FAULT with a message in the launch.
extern "C" __attribute__((visibility("default"))) int restride_emulate(Launch* given) {
  launch = given, array_count = shared_bytes = status = 0;
  machine = {{}, {}, [] { pause_at(AT_BARRIER); }, shuffle, fail, watch_global, watch_shared};
  if (_setjmp(stop)) return status;
  const i64 x = launch->grid[0], y = launch->grid[1], z = launch->grid[2], threads = launch->threads;
  if (x < 1 || x > 0x7fffffff || y < 1 || y > 65535 || z < 1 || z > 65535 || threads < 1 || threads > MOST_THREADS)
    fault("illegal launch of (%lld, %lld, %lld) blocks of %lld threads", x, y, z, threads);
  for (i64 block = 0; block < x * y * z; ++block) {
    machine.block = {unsigned(block % x), unsigned(block / x % y), unsigned(block / x / y)};
    run_block(int(threads));
  }
  return 0;
}
