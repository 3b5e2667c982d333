// The one place that picks an instruction set, by the target's flag. Its file sets the register width and overrides
// some of portable.h. `isa::name` is the override where there is one, and otherwise the portable form.
#pragma once
#if defined(RS_AVX512)
#include "avx512.h"
#elif defined(RS_AVX2)
#include "avx2.h"
#elif defined(RS_NEON)
#include "neon.h"
#else
#define RS_BYTES 16
#define RS_HIDE(v) ({ volatile auto copy = v; v = copy; })
#endif
#include "portable.h"
