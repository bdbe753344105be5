/* A linked program, for runtimes that cannot be given io_uring. Its oracle is a number that it
 * writes into each new buffer, and that the backend records at registration. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <pinwatch/pinwatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { kBytes = 64 << 20, kRounds = 8 };

static uint32_t newest;

static int add(void* context, struct pinwatch_region* region) {
  (void)context;
  region->lkey = newest;
  return 0;
}

static int drop(void* context, const struct pinwatch_region* region) {
  (void)context, (void)region;
  return 0;
}

/* Blocks this large always come with new pages, which are zero. */
static void check(pinwatch_cache* cache, char* buffer) {
  struct pinwatch_lease lease;
  uint32_t* mark = (uint32_t*)(buffer + kBytes / 2);
  if (*mark == 0) *mark = ++newest;
  if (pinwatch_acquire(cache, mark, sizeof(*mark), 0, &lease) != 0 || lease.region->lkey != *mark) {
    abort();
  }
  pinwatch_release(&lease);
}

int main(void) {
  const struct pinwatch_backend backend = {
      .size = sizeof(backend), .register_range = add, .deregister = drop};
  pinwatch_cache* cache = NULL;
  if (pinwatch_cache_open(&backend, NULL, &cache) != 0) return 1;
  for (int round = 0; round < kRounds; ++round) {
    char* block = calloc(1, kBytes);
    check(cache, block);
    check(cache, block);
    free(block);
    char* mapped = mmap(NULL, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(cache, mapped);
    munmap(mapped, kBytes);
  }
  printf("never stale, with features %d\n", pinwatch_features());
  return pinwatch_cache_close(cache);
}
