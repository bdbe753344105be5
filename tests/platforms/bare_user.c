/* A cache over the caller's own backend works in a build without any optional dependency, and the
 * parts that are off say so. */
#include <errno.h>
#include <pinwatch/grants.h>
#include <stdio.h>
#include <sys/mman.h>

static int register_range(void* context, struct pinwatch_region* region) {
  region->lkey = ++*(uint32_t*)context;
  return 0;
}

static int deregister(void* context, const struct pinwatch_region* region) {
  return region->lkey <= *(uint32_t*)context ? 0 : -EINVAL;
}

static uint32_t key_of(pinwatch_cache* cache, void* buffer) {
  struct pinwatch_lease lease;
  if (pinwatch_acquire(cache, buffer, 1, 0, &lease) != 0) return 0;
  const uint32_t key = lease.region->lkey;
  pinwatch_release(&lease);
  return key;
}

int main(void) {
  uint32_t keys = 0;
  const struct pinwatch_backend backend = {.size = sizeof(backend),
                                           .context = &keys,
                                           .register_range = register_range,
                                           .deregister = deregister};
  pinwatch_cache* cache = NULL;
  if (pinwatch_cache_open(&backend, NULL, &cache) != 0) return 1;
  void* page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const uint32_t miss = key_of(cache, page);
  const uint32_t hit = key_of(cache, page);
  page = mmap(page, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  const uint32_t remapped = key_of(cache, page);
  printf("keys %u, %u and %u\n", miss, hit, remapped);

  pinwatch_pool* pool = NULL;
  pinwatch_cache* over_verbs = NULL;
  return miss != 1 || hit != 1 || remapped != 2 ||
         pinwatch_pool_open(cache, NULL, &pool) != -ELIBACC ||
         pinwatch_cache_open_verbs(NULL, NULL, &over_verbs) != -ELIBACC ||
         pinwatch_attach_libfabric() != -ELIBACC || pinwatch_cache_close(cache) != 0;
}
