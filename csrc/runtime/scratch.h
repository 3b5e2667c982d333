// Each thread keeps one block for the local buffers of its kernels, and lends it out as a stack.
#pragma once
#include "../cpu/host.h"
#include "libc.h"

namespace restride {

// The memory follows it. What does not fit is allocated, and the block grows once all of it has been given back.
class Scratch {
  static constexpr i64 MOST_KEPT_BYTES = 8 << 20;
  i64 capacity, lent, wanted;

  static inline unsigned key = ~0u;
  __attribute__((constructor, used)) static void open() { libc::create_key(&key, libc::release); }
  __attribute__((destructor, used)) static void close() { libc::delete_key(key); }

  static Scratch* replace(Scratch* old, i64 capacity) {
    Scratch* fresh = (Scratch*)host->allocate(sizeof(Scratch) + capacity);
    if (!fresh || libc::set_specific(key, fresh)) return host->release(fresh), old;
    host->release(old);
    fresh->capacity = fresh->wanted = capacity, fresh->lent = 0;
    return fresh;
  }

 public:
  // Null if there is no memory.
  static void* borrow(i64 bytes) {
    Scratch* own = (Scratch*)libc::get_specific(key);
    if (!own && !(own = replace(nullptr, 0))) return nullptr;
    if (own->lent + bytes <= MOST_KEPT_BYTES) own->wanted = larger(own->wanted, own->lent + bytes);
    if (!own->lent && own->wanted > own->capacity) own = replace(own, own->wanted);
    void* block = own->lent + bytes <= own->capacity ? (char*)(own + 1) + own->lent : host->allocate(bytes);
    if (block) own->lent += bytes;
    return block;
  }
  static void give_back(void* block, i64 bytes) {
    if (!block) return;
    Scratch* own = (Scratch*)libc::get_specific(key);
    if (own->lent > own->capacity) host->release(block);
    own->lent -= bytes;
  }
};

}  // namespace restride
