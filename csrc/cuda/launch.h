// Host code: a run of kernel launches as one call from Python. It needs no toolkit, as it is given the driver's functions.
#pragma once

namespace {

using i64 = long long;

struct Driver {
  void* context;
  int (*current)(void**);
  int (*push)(void*);
  int (*pop)(void**);
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
};

// `count` pairs follow it, one for each word of the kernel's argument: the position of a word of the call, and an addend.
struct Launch { i64 function, grid[3], threads, count; };

constexpr int MOST_WORDS = 512, POSITION_BITS = 16;

}  // namespace

// The words are a table (a Driver, then Launches up to one with no function), a stream, and whatever the table names.
// Returns 0, or the driver's error above the position of the launch that failed.
extern "C" __attribute__((visibility("default"))) int restride_launch(const i64* words, void*) {
  const Driver& driver = *(const Driver*)words[0];
  void* found = nullptr;
  driver.current(&found);
  const bool is_foreign = found != driver.context;  // The thread has not used CUDA yet, or is on another device.
  if (const int error = is_foreign ? driver.push(driver.context) : 0) return error << POSITION_BITS;
  int status = 0, position = 0;
  for (const Launch* next = (const Launch*)(&driver + 1); next->function && !status; position++) {
    const i64* pairs = (const i64*)(next + 1);
    i64 argument[MOST_WORDS];  // The driver copies it before it returns.
    for (i64 n = 0; n < next->count; n++) argument[n] = words[pairs[2 * n]] + pairs[2 * n + 1];
    void* parameters[] = {argument};
    const int error = driver.launch((void*)next->function, next->grid[0], next->grid[1], next->grid[2], next->threads, 1, 1, 0,
                                    (void*)words[1], parameters, nullptr);
    status = error ? error << POSITION_BITS | position : 0;
    next = (const Launch*)(pairs + 2 * next->count);
  }
  if (is_foreign) driver.pop(&found);
  return status;
}
