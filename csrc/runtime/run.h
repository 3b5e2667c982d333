// The interpreter of a run: it computes sizes, allocates the arena and launches, with one wake-up of the threads.
// `_runtime/native.py` writes its tables.
#pragma once
#include "team.h"

namespace restride {

// A value is an `addend` plus what a `slot` holds. Slot 0 holds 0, the words of the call follow it, and then the result
// of each instruction but a launch.
struct Operand { i64 slot, addend; };

// Its `count` operands follow it. A launch's are the kernel's address, the launch's number, and the kernel's arguments.
struct Instruction {
  enum Code : i64 { END, ADD, MULTIPLY, DIVIDE, PICK, ALLOCATE, LAUNCH } code;
  i64 count;
  const Operand* operands() const { return (const Operand*)(this + 1); }
  const Instruction* next() const { return (const Instruction*)(operands() + count); }
};

// The instructions follow it. A run of one launch needs no team.
struct Table { i64 words, slots, launches; };

// What a caller learns of a failure. Kernels write the `details` themselves.
struct Report { i64 details[3], launch; };

// Fresh pages would fault in every call, so the memory of one recycled arena waits for the next.
class Arena {
  static constexpr i64 MOST_KEPT_BYTES = 64 << 20, ALIGNMENT = 64;
  struct Block { i64 bytes; };
  static inline Block* spare;
  Block* block = nullptr;
  bool is_recycled = false;

 public:
  // Its address, or 0 if there is no memory.
  i64 allocate(i64 bytes, bool recycled) {
    is_recycled = recycled && bytes <= MOST_KEPT_BYTES;
    if (is_recycled) block = __atomic_exchange_n(&spare, nullptr, __ATOMIC_ACQ_REL);
    if (!block || block->bytes < bytes) {
      host->release(block);
      if (!(block = (Block*)host->allocate(sizeof(Block) + ALIGNMENT + bytes))) return 0;
      block->bytes = bytes;
    }
    return ((i64)(block + 1) + ALIGNMENT - 1) & -ALIGNMENT;
  }
  ~Arena() { host->release(is_recycled ? __atomic_exchange_n(&spare, block, __ATOMIC_ACQ_REL) : block); }
};

// As Python's `//`. A divisor is 0 only where the quotient is never used.
inline i64 floor_quotient(i64 a, i64 b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : a; }

struct Run {
  const Instruction* at;
  i64 *slots, *result;
  Team* team;
  int status;
  Arena arena;

  i64 operand(i64 n) const { return slots[at->operands()[n].slot] + at->operands()[n].addend; }

  // Goes on until the end, or until an instruction fails or asks for the team.
  void proceed() {
    for (; at->code != Instruction::END; at = at->next())
      if ((status = execute())) return;
  }
  int execute() {
    switch (at->code) {
      case Instruction::ADD: *result++ = operand(0) + operand(1); return 0;
      case Instruction::MULTIPLY: *result++ = operand(0) * operand(1); return 0;
      case Instruction::DIVIDE: *result++ = floor_quotient(operand(0), operand(1)); return 0;
      case Instruction::PICK: *result++ = operand(operand(0) >= 0 ? 1 : 2); return 0;
      case Instruction::ALLOCATE: return (*result++ = arena.allocate(operand(0), operand(1))) ? 0 : OUT_OF_MEMORY;
      default: return launch();
    }
  }
  RS_OUTLINE int launch() {
    i64* args = (i64*)__builtin_alloca(at->count * sizeof(i64));
    for (i64 n = 2; n < at->count; n++) args[n - 2] = operand(n);
    return ((int (*)(const i64*, Team*))operand(0))(args, team);
  }
};

}  // namespace restride

// The words are a table's address, a report's, and then what the table takes.
RS_EXPORT int restride_run(const restride::i64* words, void*) {
  using namespace restride;
  const Table& table = *(const Table*)words[0];
  i64* slots = (i64*)__builtin_alloca(table.slots * sizeof(i64));
  __builtin_memcpy(slots, words, table.words * sizeof(i64));
  slots[0] = 0;
  Team team{};
  Run run{(const Instruction*)(&table + 1), slots, slots + table.words, table.launches > 1 ? &team : nullptr};
  run.proceed();
  if (run.status == WANTS_TEAM) {
    auto join = [](i64 first, i64, void* context) {  // The first to arrive leads, so nobody waits for one who never comes.
      Run& run = *(Run*)context;
      if (__atomic_exchange_n(&run.team->is_led, true, __ATOMIC_ACQ_REL)) return run.team->follow(first);
      run.team->leader = first, run.proceed(), run.team->dismiss();
    };
    team.size = host->threads();
    team.seats = (Seat*)__builtin_alloca_with_align(team.size * sizeof(Seat), 8 * alignof(Seat));
    for (i64 n = 0; n < team.size; n++) team.seats[n] = {};
    host->parallel_for(team.size, join, &run);
  }
  if (run.status > 0) ((Report*)words[1])->launch = run.operand(1);
  return run.status;
}
