/* Preloaded into real programs, to have pinwatch at work in them. Its constructor watches the heap,
 * and regions of its own, so that the program's unmaps meet watches and the threads run. */
#include <pinwatch/pinwatch.h>
#include <stdlib.h>

static int add(void* context, struct pinwatch_region* region) {
  (void)context, (void)region;
  return 0;
}

static int drop(void* context, const struct pinwatch_region* region) {
  (void)context, (void)region;
  return 0;
}

__attribute__((constructor)) static void start(void) {
  static pinwatch_cache* cache;
  const struct pinwatch_backend backend = {
      .size = sizeof(backend), .register_range = add, .deregister = drop};
  if (pinwatch_cache_open(&backend, NULL, &cache) != 0) abort();
  for (size_t bytes = 16; bytes <= 65536; bytes *= 2) {
    void* block = malloc(bytes);
    struct pinwatch_lease lease;
    if (pinwatch_acquire(cache, block, bytes, 0, &lease) != 0) abort();
    pinwatch_release(&lease);
    free(block);
  }
}
