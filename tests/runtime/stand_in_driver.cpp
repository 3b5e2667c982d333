// Enough of libcuda to check how it is called: contexts are per thread, and a function belongs to one of them.
#include <string.h>

struct Recorded {
  long long launches, modules, context, grid[3], block[3], shared, stream;
  char name[64], argument[256];
};
struct Function { long long context; char name[64]; };

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, INVALID_HANDLE = 400 };
static thread_local long long stack[8];
static thread_local int depth;
static Function functions[256];
static int function_count, initialized;

extern "C" {
Recorded recorded;
void (*on_launch)();
int argument_bytes, launch_error, load_error;

int cuInit(unsigned flags) { return initialized = 1, flags ? INVALID_VALUE : 0; }
int cuDeviceGet(int* device, int index) { return *device = index, initialized ? 0 : NOT_INITIALIZED; }
int cuDevicePrimaryCtxRetain(long long* context, int device) { return *context = (1ll << 40) + device, 0; }
int cuCtxGetCurrent(long long* context) { return *context = stack[depth], 0; }
int cuCtxPushCurrent_v2(long long context) { return stack[++depth] = context, 0; }
int cuCtxPopCurrent_v2(long long* context) { return depth ? (*context = stack[depth--], 0) : INVALID_CONTEXT; }
int cuGetErrorName(int code, const char** name) { return *name = code == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : 0, 0; }
int cuGetErrorString(int code, const char** text) { return *text = code == 700 ? "an illegal access" : 0, 0; }

int cuModuleLoadData(long long* module, const char* image) {
  if (load_error || !depth || memcmp(image, "\177ELF", 4)) return depth ? INVALID_IMAGE : INVALID_CONTEXT;
  return ++recorded.modules, *module = stack[depth], 0;
}

int cuModuleGetFunction(Function** function, long long module, const char* name) {
  *function = &functions[function_count++];
  (*function)->context = module;
  strncpy((*function)->name, name, 63);
  return module == stack[depth] ? 0 : INVALID_HANDLE;
}

int cuLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, long long stream, void** parameters, void** extra) {
  if (function->context != stack[depth]) return depth ? INVALID_HANDLE : INVALID_CONTEXT;
  if (extra || !parameters) return INVALID_VALUE;
  recorded = {recorded.launches + 1, recorded.modules, stack[depth], {gx, gy, gz}, {bx, by, bz}, shared, stream};
  strcpy(recorded.name, function->name);
  memcpy(recorded.argument, parameters[0], argument_bytes);
  if (on_launch) on_launch();
  return launch_error;
}
}
