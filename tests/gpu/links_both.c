// A program that links pinwatch and the driver. It prints whether the hooks are in effect, and
// whether its own call of cuMemFree was seen. With an argument it asks for GPU caching by the
// cache's flag.
#include <pinwatch/pinwatch.h>
#include <stdio.h>

#include "tests/support/null_backend.h"

int cuInit(unsigned flags);
int cuCtxCreate_v2(void** context, unsigned flags, int device);
int cuMemAlloc_v2(void** address, size_t bytes);
int cuMemFree_v2(void* address);

int main(int words, char** arguments) {
  (void)arguments;
  const struct pinwatch_cache_options options = {.size = sizeof(options),
                                                 .flags = words > 1 ? PINWATCH_CACHE_CUDA : 0};
  struct pinwatch_stats stats = {.size = sizeof(stats)};
  struct pinwatch_lease lease;
  pinwatch_cache* cache = NULL;
  void* context = NULL;
  void* buffer = NULL;
  if (cuInit(0) != 0 || cuCtxCreate_v2(&context, 0, 0) != 0 || cuMemAlloc_v2(&buffer, 4096) != 0 ||
      pinwatch_cache_open(&kNullBackend, &options, &cache) != 0 ||
      pinwatch_acquire(cache, buffer, 4096, 0, &lease) != 0) {
    return 1;
  }
  pinwatch_release(&lease);
  cuMemFree_v2(buffer);
  pinwatch_cache_stats(cache, &stats);
  printf("hooked %d, seen %d\n", (pinwatch_features() & PINWATCH_HAS_GPU_HOOKS) != 0,
         stats.regions == 0);
  return 0;
}
