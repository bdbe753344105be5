/* A library that only calls libc, and keeps no pointer to any of its functions. */
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int call_unmap(void* address, size_t length) { return munmap(address, length); }

int call_truncate(int file, off_t length) { return ftruncate(file, length); }

void call_free(void* block) { free(block); }

void call_dlopen(const char* file, int flags, void** handle) { *handle = dlopen(file, flags); }

#ifdef OWN_TRUNCATE
int truncate(const char* path, off_t length) { return path[0] == 0 && length == 0 ? 42 : 0; }

int call_own_truncate(void) { return truncate("", 0); }
#endif
