/* A library that knows nothing of pinwatch. */
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int (*stored_advise)(void*, size_t, int) = madvise;

int call_unmap(void* address, size_t length) { return munmap(address, length); }

int call_through_data(void* address, size_t length) {
  return stored_advise(address, length, MADV_DONTNEED);
}

static int (*kept_truncate)(int, off_t);

__attribute__((constructor)) static void keep_a_pointer(void) {
  *(void**)&kept_truncate = dlsym(RTLD_DEFAULT, "ftruncate");
}

int call_truncate(int file, off_t length) { return kept_truncate(file, length); }

void* call_dlsym(void* handle, const char* name, void** found) {
  return *found = dlsym(handle, name);
}

int pointers_agree(void) { return stored_advise == madvise; }

#ifdef OWN_ALLOCATOR
int own_frees = 0;
void free(void* block) { own_frees += block != NULL; }
#endif

void call_free(void* block) { free(block); }
