// What kernels and the runtime library both start from. It depends on no instruction set.
#pragma once

#define RS_INLINE inline __attribute__((always_inline))
#define RS_OUTLINE __attribute__((noinline))
#define RS_EXPORT extern "C" __attribute__((visibility("default")))

namespace restride {

using i64 = long long;
using u64 = unsigned long long;

RS_INLINE constexpr i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
RS_INLINE constexpr i64 larger(i64 a, i64 b) { return a > b ? a : b; }

}  // namespace restride
