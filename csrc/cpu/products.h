// The microkernels of products. Only a kernel that calls one includes this.
#pragma once
#include "kernel.h"

#pragma GCC visibility push(hidden)
#include "depthwise.h"
#include "dots.h"
#include "rounds.h"
#include "softmax.h"
#include "tile.h"
#include "winograd.h"
#pragma GCC visibility pop
