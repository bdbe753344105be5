/* Its constructor runs before pinwatch's, and its destructor after. Both go through the hooks. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

__attribute__((constructor, destructor)) static void unmap_some(void) {
  void* pages = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (madvise(pages, 8192, MADV_DONTNEED) != 0 || munmap(pages, 8192) != 0 ||
      sbrk(0) == MAP_FAILED) {
    abort();
  }
  free(realloc(malloc(100), 200));
}
