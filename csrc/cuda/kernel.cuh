// All that emitted CUDA text includes. It needs no toolkit header, so that nvcc, NVRTC and the emulator all build it.
#pragma once

#include "types.cuh"

#ifdef RESTRIDE_EMULATOR
#include "../emulator/device.h"
#else
#include "device.cuh"
#endif

#include "arithmetic.cuh"
#include "memory.cuh"
#include "teams.cuh"
#include "atomics.cuh"
