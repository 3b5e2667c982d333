// CUDA's keywords and intrinsics for a host compiler, in place of cuda/device.cuh.
#pragma once

#include "interface.h"

static Machine* machine;

#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define INLINE inline
#define threadIdx (machine->thread)
#define blockIdx (machine->block)

// The entry point through which the machine runs one thread of `kernel`.
#define RESTRIDE_EMULATE(kernel) \
  extern "C" __attribute__((visibility("default"))) void kernel##_thread(Machine* host, const void* arguments) { \
    machine = host; \
    call_with(kernel, arguments); \
  }

template <class A> void call_with(void (*kernel)(A), const void* arguments) { kernel(*(const A*)arguments); }

struct uint2 { u32 x, y; };
struct uint4 { u32 x, y, z, w; };

#define UNARY(name) extern "C" f32 name##f(f32) noexcept; extern "C" f64 name(f64) noexcept;
#define BINARY(name) extern "C" f32 name##f(f32, f32) noexcept; extern "C" f64 name(f64, f64) noexcept;
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tan)
UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(fabs)
BINARY(pow) BINARY(atan2) BINARY(fmod) BINARY(hypot) BINARY(nextafter) BINARY(copysign)
extern "C" f32 fmaf(f32, f32, f32) noexcept;
extern "C" f64 fma(f64, f64, f64) noexcept;

inline u32 __umulhi(u32 a, u32 b) { return u32(u64(a) * b >> 32); }
inline u64 __umul64hi(u64 a, u64 b) { return u64((unsigned __int128)a * b >> 64); }

// Emulated threads take turns only at barriers and shuffles.
template <class T> void atomicAdd(T* place, T value) { *place += value; }
template <class T>
T atomicCAS(T* place, T expected, T value) {
  T found;
  __builtin_memcpy(&found, place, sizeof found);
  if (found == expected) __builtin_memcpy(place, &value, sizeof value);
  return found;
}

inline void __syncthreads() { machine->barrier(); }

template <class T>
T __shfl_sync(u32, T value, u32 lane) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = machine->shuffle(bits, lane % 32);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T> T __shfl_xor_sync(u32 mask, T value, u32 by) { return __shfl_sync(mask, value, threadIdx.x ^ by); }

template <class T>
T __shfl_up_sync(u32 mask, T value, u32 by) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 < by ? 0 : by));
}

inline f32 widen(f16 x) {
  union { u32 bits; f32 value; } y = {u32(x.bits & 0x7fff) << 13};
  if (y.bits >= 0x7c00u << 13) y.bits |= 0x7f800000;
  else y.value *= 0x1p112f;
  return x.bits >> 15 ? -y.value : y.value;
}

inline f16 to_f16(f32 x) {
  if (x != x) return {0x7fff};
  union { f32 value; u32 bits; } y = {x};
  u32 sign = y.bits >> 16 & 0x8000, size = y.bits & 0x7fffffff;
  if (size >= 0x477ff000) return {u16(sign | 0x7c00)};
  if (size < 0x38800000) return {u16(sign | u32(rintf(fabsf(x) * 0x1p24f)))};
  return {u16(sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13)};
}

#define FAIL(status, message, a, b, c) machine->fail(status, a, b, c)

inline void watch_global(const void* buffer, const void* at, int bytes) { machine->watch_global(buffer, at, bytes); }

inline void watch_shared(const void* array, int slots, int slot_bytes, i64 index, bool writes) {
  machine->watch_shared(array, slots, slot_bytes, index, writes);
}
