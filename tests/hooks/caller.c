/* A library that knows nothing of pinwatch. */
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int (*stored_advise)(void*, size_t, int) = madvise;

int call_unmap(void* address, size_t length) { return munmap(address, length); }

int call_through_data(void* address, size_t length) {
  return stored_advise(address, length, MADV_DONTNEED);
}

int call_truncate(int file, off_t length) { return ftruncate(file, length); }

void* call_dlsym(void* handle, const char* name, void** found) {
  return *found = dlsym(handle, name);
}

void* call_dlopen(const char* file, int flags, void** handle) {
  return *handle = dlopen(file, flags);
}

int pointers_agree(void) { return stored_advise == madvise; }

#ifdef OWN_ALLOCATOR
int own_frees = 0;
void free(void* block) { own_frees += block != NULL; }
#endif

void call_free(void* block) { free(block); }
