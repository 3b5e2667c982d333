// All that an emitted CPU kernel includes. No system header is read: that alone would cost more than the kernel.
#pragma once
#include "arithmetic.h"
#include "convert.h"
#include "interleave.h"
#include "math.h"
#include "memory.h"
#include "packed.h"
#include "python.h"
#include "reduce.h"
#include "runtime.h"
#include "shuffle.h"
#include "stream.h"
#include "threads.h"
#include "transpose.h"
#include "vector.h"
#include "window.h"

using namespace restride;
