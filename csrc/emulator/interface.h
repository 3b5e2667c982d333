// What an emulated kernel and the machine that runs it know of each other.
#pragma once

struct Index3 { unsigned x, y, z; };

struct Machine {
  Index3 thread, block;
  void (*barrier)();
  unsigned long long (*shuffle)(unsigned long long value, unsigned lane);
  void (*fail)(int status, long long, long long, long long);
  void (*watch_global)(const void* buffer, const void* address, int bytes);
  void (*watch_shared)(const void* array, int slots, int slot_bytes, long long index, bool writes);
};
