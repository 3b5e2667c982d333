// All that an emitted CPU kernel includes. No system header is read: that alone would cost more than the kernel.
#pragma once

#pragma GCC visibility push(hidden)
#include "add_rows.h"
#include "bucket.h"
#include "host.h"
#include "interleave.h"
#include "math.h"
#include "packed.h"
#include "reduce.h"
#include "rotate.h"
#include "stream.h"
#include "transpose.h"
#include "window.h"
#pragma GCC visibility pop

using namespace restride;
