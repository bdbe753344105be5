// Starts the real CUDA runtime on the fake driver. It stops before it can allocate, but by then it
// has looked up all of the driver's functions. This prints which of the driver's it has kept, and
// for which of the named ones it has kept a hook. It then frees a cached buffer through such a
// hook.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <dlfcn.h>
#include <link.h>
#include <pinwatch/pinwatch.h>
#include <stdio.h>
#include <string.h>

#include "tests/support/null_backend.h"

int cudaFree(void* address);

static void* const* variables;
static size_t count;

static int find_variables(struct dl_phdr_info* object, size_t size, void* base) {
  (void)size;
  for (int index = 0; object->dlpi_addr == (uintptr_t)base && index < object->dlpi_phnum; ++index) {
    const ElfW(Phdr)* segment = &object->dlpi_phdr[index];
    if (segment->p_type != PT_LOAD || (segment->p_flags & PF_W) == 0) continue;
    variables = (void* const*)((const char*)base + segment->p_vaddr);
    count = segment->p_memsz / sizeof(*variables);
  }
  return 0;
}

static int has_kept(const void* function) {
  for (size_t index = 0; index < count; ++index) {
    if (variables[index] == function) return 1;
  }
  return 0;
}

typedef int Function(uintptr_t, uintptr_t);

static Function* named(void* driver, const char* name) {
  Function* function = NULL;
  *(void**)&function = dlsym(driver, name);
  return function;
}

int main(int words, char** names) {
  cudaFree(NULL);
  Dl_info owner;
  dladdr(__extension__(void*) cudaFree, &owner);
  dl_iterate_phdr(find_variables, owner.dli_fbase);
  for (size_t index = 0; index < count; ++index) {
    if (dladdr(variables[index], &owner) != 0 && strstr(owner.dli_fname, "libcuda.so") != NULL &&
        owner.dli_sname != NULL) {
      printf("driver %s\n", owner.dli_sname);
    }
  }
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  for (int word = 1; word < words; ++word) {
    void* function = dlsym(driver, names[word]);
    if (has_kept(function) && dladdr(function, &owner) != 0 &&
        strstr(owner.dli_fname, "libpinwatch") != NULL) {
      printf("hook %s\n", names[word]);
    }
  }

  struct pinwatch_stats stats = {.size = sizeof(stats)};
  struct pinwatch_lease lease;
  pinwatch_cache* cache = NULL;
  uintptr_t context = 0;
  void* buffer = NULL;
  if (named(driver, "cuInit")(0, 0) != 0 ||
      named(driver, "cuDevicePrimaryCtxRetain")((uintptr_t)&context, 0) != 0 ||
      named(driver, "cuCtxSetCurrent")(context, 0) != 0 ||
      named(driver, "cuMemAlloc_v2")((uintptr_t)&buffer, 4096) != 0 ||
      pinwatch_cache_open(&kNullBackend, NULL, &cache) != 0 ||
      pinwatch_acquire(cache, buffer, 4096, 0, &lease) != 0) {
    return 1;
  }
  pinwatch_release(&lease);
  named(driver, "cuMemFree_v2")((uintptr_t)buffer, 0);
  pinwatch_cache_stats(cache, &stats);
  printf("invalidations %d\nhooked %d\n", (int)stats.invalidations,
         (pinwatch_features() & PINWATCH_HAS_GPU_HOOKS) != 0);
  return 0;
}
