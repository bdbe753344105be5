/* A linked program, for runtimes that cannot be given io_uring. It writes a number into each new
 * page, and its backend copies that number into the key. So a stale hit gives a key that the page
 * lacks. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <pinwatch/pinwatch.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define REQUIRE(condition) require(condition, #condition, __LINE__)

enum { kBytes = 64 << 20, kRounds = 8, kFlags = MAP_PRIVATE | MAP_ANONYMOUS };

static pinwatch_cache* cache;
static uint32_t newest;
static atomic_int registered, live;

static void require(int holds, const char* condition, int line) {
  if (holds) return;
  printf("line %d: %s\n", line, condition);
  exit(1);
}

static int add(void* context, struct pinwatch_region* region) {
  (void)context;
  region->lkey = newest;
  ++registered;
  ++live;
  return 0;
}

static int drop(void* context, const struct pinwatch_region* region) {
  (void)context, (void)region;
  REQUIRE(--live >= 0);
  return 0;
}

/* The middle of the buffer must be a new page. Its second use must be a hit if there is any source.
 */
static void use(char* buffer) {
  uint32_t* mark = (uint32_t*)(buffer + kBytes / 2);
  const int before = registered;
  const int caches = (pinwatch_features() & (PINWATCH_HAS_HOOKS | PINWATCH_HAS_KERNEL)) != 0;
  REQUIRE(*mark == 0);
  *mark = ++newest;
  for (int time = 0; time < 2; ++time) {
    struct pinwatch_lease lease;
    REQUIRE(pinwatch_acquire(cache, mark, sizeof(*mark), 0, &lease) == 0);
    REQUIRE(lease.region->lkey == *mark);
    REQUIRE(lease.region->kind == (caches ? PINWATCH_KIND_PINNED : PINWATCH_KIND_UNCACHED));
    pinwatch_release(&lease);
  }
  REQUIRE(registered - before == (caches ? 1 : 2));
}

static char* map(void* address, int flags) {
  char* pages = mmap(address, kBytes, PROT_READ | PROT_WRITE, kFlags | flags, -1, 0);
  REQUIRE(pages != MAP_FAILED);
  return pages;
}

int main(void) {
  const struct pinwatch_backend backend = {
      .size = sizeof(backend), .register_range = add, .deregister = drop};
  REQUIRE(pinwatch_cache_open(&backend, NULL, &cache) == 0);
  for (int round = 0; round < kRounds; ++round) {
    char* mapped = map(NULL, 0);
    use(mapped);
    REQUIRE(madvise(mapped, kBytes, MADV_DONTNEED) == 0);
    use(mapped);
    use(map(mapped, MAP_FIXED));
    REQUIRE(munmap(mapped, kBytes) == 0);
    REQUIRE(pinwatch_fence(cache) == 0 && live == 0);
  }
  for (int round = 0; round < kRounds; ++round) {
    char* block = calloc(1, kBytes); /* a block this large always comes with new pages */
    use(block);
    free(block);
  }
  const int features = pinwatch_features();
  REQUIRE(pinwatch_cache_close(cache) == 0 && live == 0);
  printf("never stale, with features %d\n", features);
  return 0;
}
