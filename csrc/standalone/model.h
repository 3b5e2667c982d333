// A library's model: its weights and its state, behind the functions of the library's header.
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "call.h"
#include "numbers.h"

namespace restride::standalone {

// A part of the weights file, which lies at the same offset in memory. `_standalone/weights_file.py` writes them.
struct Block { i64 offset, bytes; u64 checksum; };

// The code for one instruction set. A block of no bytes ends its `blocks`.
struct Build {
  const char* name;
  bool (*runs_here)();
  const Block* blocks;
  int (*run)(Call&);
};

// The first value of a part of the state, where that is not zeros.
struct StateBlock { i64 offset, source, bytes; };

// Builds come fastest first. An entry of zeros ends them, and the `state`.
struct Library {
  const Input* inputs;
  int input_count, output_count;
  const Build* builds;
  const StateBlock* state;
  i64 weight_bytes, state_bytes;
};

struct Weights {
  const Build* build;
  char* memory;
  i64 users;
};

struct Model {
  Weights* weights;
  char* state;
  int threads;
  pthread_mutex_t lock;
};

inline char* map_zeros(i64 bytes) {
  void* memory = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return memory == MAP_FAILED ? nullptr : (char*)memory;
}
inline void unmap(char* memory, i64 bytes) {
  if (memory) munmap(memory, bytes + 1);
}

inline bool read_block(int file, char* memory, const Block& block) {
  for (i64 done = 0, count; done < block.bytes; done += larger(count, 0)) {
    count = pread(file, memory + block.offset + done, block.bytes - done, block.offset + done);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
  }
  u64 sum = 0, weighted = 0;  // Fletcher's, on words of 64 bits.
  for (const u64 *word = (u64*)(memory + block.offset), *end = word + block.bytes / 8; word < end; word++) weighted += sum += *word;
  return (sum ^ weighted << 1) == block.checksum;
}

// Into a copy, since a mapped file could be changed or cut short while the model runs.
inline int read_weights(const Library& library, const char* path, Weights& weights) {
  struct Reading {
    int file;
    Weights& weights;
    i64 count;
    bool has_failed;
  } reading{open(path, O_RDONLY | O_CLOEXEC), weights};
  if (reading.file < 0) return fail(BAD_FILE, "cannot open %s: %m", path);
  madvise(weights.memory, library.weight_bytes, MADV_HUGEPAGE);
  while (weights.build->blocks[reading.count].bytes) reading.count++;
  auto read_some = [](i64 first, i64 stop, void* context) {
    Reading& reading = *(Reading*)context;
    for (i64 n = first; n < stop; n++)
      if (!read_block(reading.file, reading.weights.memory, reading.weights.build->blocks[n]))
        return __atomic_store_n(&reading.has_failed, true, __ATOMIC_RELAXED);
  };
  parallel_for(reading.count, read_some, &reading);
  close(reading.file);
  return reading.has_failed ? fail(BAD_FILE, "%s is truncated or damaged, or is not this library's weights", path) : OK;
}

inline void destroy(const Library& library, Model* model) {
  if (!model) return;
  if (!__atomic_sub_fetch(&model->weights->users, 1, __ATOMIC_ACQ_REL)) unmap(model->weights->memory, library.weight_bytes), free(model->weights);
  unmap(model->state, library.state_bytes);
  free(model);
}

// With the state as it was saved, or with `is_fork` as the `source`'s is now.
inline int copy(const Library& library, Model* source, bool is_fork, Model** made) {
  if (!source || !made) return fail(BAD_ARGUMENT, "a pointer is null");
  Model* model = (Model*)malloc(sizeof(Model));
  if (!(*made = model)) return no_memory();
  *model = {source->weights, map_zeros(library.state_bytes), source->threads, PTHREAD_MUTEX_INITIALIZER};
  __atomic_add_fetch(&model->weights->users, 1, __ATOMIC_RELAXED);
  if (!model->state) return destroy(library, model), *made = nullptr, no_memory();
  if (is_fork) {
    pthread_mutex_lock(&source->lock);
    memcpy(model->state, source->state, library.state_bytes);
    pthread_mutex_unlock(&source->lock);
  } else {
    for (const StateBlock* part = library.state; part->bytes; part++) memcpy(model->state + part->offset, model->weights->memory + part->source, part->bytes);
  }
  return OK;
}

inline int load(const Library& library, const char* path, int threads, Model** made) {
  if (made) *made = nullptr;
  if (!path || !made || threads < 0) return fail(BAD_ARGUMENT, "a pointer is null, or the number of threads is negative");
  const char* wanted = getenv("RESTRIDE_TARGET");
  if (wanted && !*wanted) wanted = nullptr;
  const Build* build = library.builds;
  while (build->name && (!build->runs_here() || (wanted && strcmp(wanted, build->name)))) build++;
  if (!build->name)
    return wanted ? fail(BAD_PROCESSOR, "RESTRIDE_TARGET=%s is not among the library's targets that this processor runs", wanted)
                  : fail(BAD_PROCESSOR, "this processor runs none of the library's targets, of which the weakest is %s", build[-1].name);
  Weights* weights = (Weights*)malloc(sizeof(Weights));
  if (!weights) return no_memory();
  *weights = {build, map_zeros(library.weight_bytes), 1};
  Model first{weights, nullptr, threads ? threads : omp_get_max_threads()};
  thread_count = first.threads;
  int status = weights->memory ? read_weights(library, path, *weights) : no_memory();
  if (!status) status = copy(library, &first, false, made);
  if (!--weights->users) unmap(weights->memory, library.weight_bytes), free(weights);
  return status;
}

inline int run(const Library& library, Model* model, const DLTensor* inputs, int input_count, DLManagedTensorVersioned** outputs, int output_count) {
  if (!model || (input_count && !inputs) || (output_count && !outputs)) return fail(BAD_ARGUMENT, "a pointer is null");
  for (int n = 0; n < output_count; n++) outputs[n] = nullptr;
  if (input_count != library.input_count || output_count != library.output_count)
    return fail(BAD_ARGUMENT, "the model has %d inputs and %d outputs", library.input_count, library.output_count);
  Memory* copies = (Memory*)calloc(input_count + 1, sizeof(Memory));
  if (!copies) return no_memory();
  Call call{library.inputs, inputs, input_count, outputs, model->weights->memory, model->state, copies};
  thread_count = model->threads;
  int status = call.check_types();
  if (!status) {
    if (library.state_bytes) pthread_mutex_lock(&model->lock);
    status = model->weights->build->run(call);
    if (library.state_bytes) pthread_mutex_unlock(&model->lock);
  }
  if (!status) call.write_back();
  for (int n = 0; status && n < output_count; n++)
    if (outputs[n]) outputs[n]->deleter(outputs[n]), outputs[n] = nullptr;
  for (int n = 0; n < input_count; n++) copies[n].release();
  free(copies);
  return status;
}

}  // namespace restride::standalone

// The functions of `interface.h.in`.
#define RS_INTERFACE(NAME, library)                                                                                         \
  RS_EXPORT int NAME##_load(const char* path, int threads, Model** made) { return load(library, path, threads, made); }     \
  RS_EXPORT int NAME##_fresh(Model* model, Model** made) { return copy(library, model, false, made); }                      \
  RS_EXPORT int NAME##_fork(Model* model, Model** made) { return copy(library, model, true, made); }                        \
  RS_EXPORT void NAME##_free(Model* model) { destroy(library, model); }                                                     \
  RS_EXPORT const char* NAME##_target(const Model* model) { return model ? model->weights->build->name : ""; }              \
  RS_EXPORT const char* NAME##_error() { return message; }                                                                  \
  RS_EXPORT int NAME##_run(Model* model, const DLTensor* inputs, int input_count, DLManagedTensorVersioned** outputs, int output_count) { \
    return run(library, model, inputs, input_count, outputs, output_count);                                                 \
  }
