// One call of a library's model: its inputs as kernels read them, its outputs, and its errors.
#pragma once
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "dlpack.h"
#include "system.h"

namespace restride::standalone {

// As in the library's header.
enum Status { OK, BAD_ARGUMENT, BAD_FILE, BAD_PROCESSOR, BAD_INPUT, BAD_VALUE, NO_MEMORY };

static thread_local char message[512];

__attribute__((format(printf, 2, 3))) inline int fail(Status status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  return status;
}
inline int no_memory() { return fail(NO_MEMORY, "there is not enough memory"); }

struct Memory {
  static constexpr i64 ALIGNMENT = 64;
  char* data = nullptr;
  bool allocate(i64 bytes) { return data = (char*)aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT); }
  void release() { free(data), data = nullptr; }
  ~Memory() { free(data); }
};

constexpr int MOST_RANK = 32;

// `order` has its dimensions from the outermost in memory. The strides of a `layout_bound` one decide what the model does.
struct Input {
  const char *name, *dtype_name;
  DLDataType dtype;
  int rank;
  bool is_changed, is_layout_bound;
  int order[MOST_RANK];
};

struct Strided {
  char* data;
  int rank;
  const int64_t* shape;
  i64 itemsize, strides[MOST_RANK];

  // A tensor with no strides is dense in `order`, which by default is that of its dimensions.
  explicit Strided(const DLTensor& x, const int* order = nullptr)
      : data((char*)x.data + x.byte_offset), rank(x.ndim), shape(x.shape), itemsize(x.dtype.bits / 8) {
    for (i64 n = rank - 1, step = 1; n >= 0; n--) {
      const int dim = order ? order[n] : n;
      strides[dim] = x.strides && !order ? x.strides[dim] : step;
      step *= shape[dim];
    }
  }
  i64 bytes() const {
    i64 count = itemsize;
    for (int dim = 0; dim < rank; dim++) count *= shape[dim];
    return count;
  }
  bool lies_as(const Strided& other) const {
    for (int dim = 0; dim < rank; dim++)
      if (shape[dim] > 1 && strides[dim] != other.strides[dim]) return !bytes();
    return true;
  }
  // Its lowest address, or with a `sign` of 1 the one after its highest.
  const char* end(int sign) const {
    const char* at = data + (sign > 0) * itemsize;
    for (int dim = 0; dim < rank; dim++) at += sign * strides[dim] > 0 ? (shape[dim] - 1) * strides[dim] * itemsize : 0;
    return at;
  }
  bool may_overlap(const Strided& other) const { return bytes() && other.bytes() && end(-1) < other.end(1) && other.end(-1) < end(1); }
  void copy_to(const Strided& to, int dim = 0, i64 source = 0, i64 target = 0) const {
    if (dim == rank) return (void)memcpy(to.data + target * itemsize, data + source * itemsize, itemsize);
    for (i64 i = 0; i < shape[dim]; i++) copy_to(to, dim + 1, source + i * strides[dim], target + i * to.strides[dim]);
  }
};

struct Call {
  const Input* described;
  const DLTensor* inputs;
  int input_count;
  DLManagedTensorVersioned** outputs;
  char *weights, *state;
  Memory* copies;  // For each input, in the saved layout, if it has another.
  Report report;

  i64 size(int input, int dim) const { return inputs[input].shape[dim]; }
  char* data(int input) const { return copies[input].data ? copies[input].data : Strided(inputs[input]).data; }
  i64 integer(int input) const { return *(const int64_t*)data(input); }

  int check_types() const {
    for (int n = 0; n < input_count; n++) {
      const Input& saved = described[n];
      const DLTensor& x = inputs[n];
      if (x.device.device_type != kDLCPU) return fail(BAD_INPUT, "%s is not on the CPU", saved.name);
      if (memcmp(&x.dtype, &saved.dtype, sizeof x.dtype)) return fail(BAD_INPUT, "%s must have the type %s", saved.name, saved.dtype_name);
      if (x.ndim != saved.rank) return fail(BAD_INPUT, "%s has %d dimensions, but the model was saved for %d", saved.name, x.ndim, saved.rank);
      if (x.ndim && !x.shape) return fail(BAD_INPUT, "%s has no shape", saved.name);
      for (int dim = 0; dim < x.ndim; dim++)
        if (x.shape[dim] < 0) return fail(BAD_INPUT, "dimension %d of %s is negative", dim, saved.name);
      if (!x.data && Strided(x).bytes()) return fail(BAD_INPUT, "%s has no data", saved.name);
    }
    return OK;
  }

  int lay_out() {
    for (int n = 0; n < input_count; n++) {
      const Input& saved = described[n];
      const Strided given(inputs[n]);
      for (int other = 0; saved.is_changed && other < input_count; other++)
        if (other != n && given.may_overlap(Strided(inputs[other])))
          return fail(BAD_INPUT, "the model changes %s, which overlaps %s", saved.name, described[other].name);
      Strided dense(inputs[n], saved.order);
      if (given.lies_as(dense)) continue;
      if (saved.is_layout_bound) return fail(BAD_INPUT, "what the model does to %s depends on its strides, which must be the example's", saved.name);
      if (!copies[n].allocate(dense.bytes())) return no_memory();
      dense.data = copies[n].data;
      given.copy_to(dense);
    }
    return OK;
  }

  void write_back() const {
    for (int n = 0; n < input_count; n++)
      if (described[n].is_changed && copies[n].data) {
        Strided dense(inputs[n], described[n].order);
        dense.data = copies[n].data;
        dense.copy_to(Strided(inputs[n]));
      }
  }

  // `text` has {} for each of the report's details.
  int kernel_failed(const char* text) const {
    int length = 0;
    for (const i64* detail = report.details; *text && length < (int)sizeof message - 24; text++)
      if (text[0] == '{' && text[1] == '}') length += sprintf(message + length, "%lld", *detail++), text++;
      else message[length++] = *text;
    message[length] = 0;
    return BAD_VALUE;
  }

  // Hands over a contiguous tensor. False if there is no memory.
  bool give(int output, Memory& memory, DLDataType dtype, int rank, const int64_t* shape) {
    auto* tensor = (DLManagedTensorVersioned*)calloc(1, sizeof(DLManagedTensorVersioned) + 2 * rank * sizeof(int64_t));
    if (!tensor) return false;
    int64_t *sizes = (int64_t*)(tensor + 1), *strides = sizes + rank;
    for (i64 dim = rank - 1, step = 1; dim >= 0; step *= larger(shape[dim--], 1)) sizes[dim] = shape[dim], strides[dim] = step;
    tensor->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    tensor->dl_tensor = {memory.data, {kDLCPU, 0}, rank, dtype, sizes, strides, 0};
    tensor->deleter = [](DLManagedTensorVersioned* self) { free(self->dl_tensor.data), free(self); };
    memory.data = nullptr, outputs[output] = tensor;
    return true;
  }
};

}  // namespace restride::standalone
