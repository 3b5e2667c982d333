// All that an emitted CPU kernel includes. No system header is read: that alone would cost more than the kernel.
#pragma once
#include "python.h"

#pragma GCC visibility push(hidden)
#include "interleave.h"
#include "math.h"
#include "packed.h"
#include "reduce.h"
#include "rotate.h"
#include "runs.h"
#include "stream.h"
#include "transpose.h"
#include "window.h"
#pragma GCC visibility pop

using namespace restride;
