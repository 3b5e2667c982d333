// The element types, and the one argument that every kernel takes.
#pragma once

using boolean = bool;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// 8-byte words: the buffers, then integers that the launcher worked out from the sizes.
template <int BUFFERS, int VALUES>
struct Arguments {
  void* buffers[BUFFERS];
  i64 values[VALUES];
};
