// Runs kernels of a shared library without Python: qemu_driver LIBRARY < launches > results.
// A launch is a line "name buffers sizes" followed by each buffer's length and each size, and then the buffers' bytes.
// It runs twice, with an inaccessible page right after each buffer and then right before it. Each run writes its
// status and its buffers.
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/team.h"
using namespace restride;

// Stand-ins for two of the SLEEF functions in torch. They negate, so that a test can tell that they were called.
typedef float Floats __attribute__((vector_size(16)));
typedef double Doubles __attribute__((vector_size(16)));
extern "C" Floats Sleef_atanf4_u10(Floats x) { return -x; }
extern "C" Doubles Sleef_atand2_u10(Doubles x) { return -x; }

static void require(bool holds, const char* what) {
  if (!holds) fprintf(stderr, "failed: %s\n", what), exit(1);
}

static char* fenced(size_t bytes, bool at_end) {
  const size_t page = getpagesize(), room = (bytes + page - 1) / page * page;
  char* start = (char*)mmap(nullptr, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED && !mprotect(start + page, room, PROT_READ | PROT_WRITE), "mmap");
  return start + page + (at_end ? room - bytes : 0);
}

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_LAZY);
  require(library, dlerror());
  static void* math = dlopen(getenv("WITH_SLEEF") ? nullptr : "libm.so.6", RTLD_LAZY);
  static const Host serial{Host::VERSION, [] { return 1ll; }, nullptr, run_task, [](i64 bytes) { return malloc(bytes); }, free,
                           [](const char* name) { return dlsym(math, name); },
                           [](i64 bytes) { return malloc(bytes); }, [](void* block, i64) { free(block); }};
  require(((bool (*)(const Host*))dlsym(library, "restride_attach"))(host = &serial), "the host's version");
  char name[64];
  for (int buffers, sizes; scanf("%63s %d %d", name, &buffers, &sizes) == 3;) {
    fprintf(stderr, "%s\n", name);
    long long lengths[buffers + sizes], args[2][buffers + sizes];
    for (int i = 0; i < buffers + sizes; i++) require(scanf("%lld", &lengths[i]) == 1, "a number");
    getchar();
    for (auto& own : args) memcpy(own, lengths, sizeof lengths);
    for (int i = 0; i < buffers; i++) {
      char *late = fenced(lengths[i], true), *early = fenced(lengths[i], false);
      require(fread(late, 1, lengths[i], stdin) == (size_t)lengths[i], "a buffer");
      memcpy(early, late, lengths[i]);
      args[0][i] = (long long)late, args[1][i] = (long long)early;
    }
    for (auto& own : args) {
      putchar(((int (*)(const long long*, void*))dlsym(library, name))(own, nullptr));
      for (int i = 0; i < buffers; i++) fwrite((char*)own[i], 1, lengths[i], stdout);
    }
  }
}
