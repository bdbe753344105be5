/* A library that knows nothing of pinwatch. */
#include <stdlib.h>
#include <sys/mman.h>

int (*stored_advise)(void*, size_t, int) = madvise;

int call_unmap(void* address, size_t length) { return munmap(address, length); }

int call_through_data(void* address, size_t length) {
  return stored_advise(address, length, MADV_DONTNEED);
}

int pointers_agree(void) { return stored_advise == madvise; }

#ifdef OWN_ALLOCATOR
int own_frees = 0;
void free(void* block) { own_frees += block != NULL; }
#endif

void call_free(void* block) { free(block); }
