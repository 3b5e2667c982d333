// What only a GPU can do. emulator/device.h has the same names for the host.
#pragma once

#ifndef __CUDACC_RTC__
#include <assert.h>
#endif

#define INLINE __device__ __forceinline__

INLINE f32 widen(f16 x) {
  f32 y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

INLINE f16 to_f16(f32 x) {
  f16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}

#if __CUDA_ARCH__ >= 800
#define RESTRIDE_CONVERTS_BF16
INLINE bf16 to_bf16(f32 x) {
  bf16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}
#endif

// An error found in data. As in eager, the next call that waits for the stream raises.
#define FAIL(status, message, a, b, c) (assert(!message), __trap())

// The emulator checks each access here.
INLINE void watch_global(const void*, const void*, int) {}
INLINE void watch_shared(const void*, int, int, i64, bool) {}
