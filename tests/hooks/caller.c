/* A library that knows nothing of pinwatch, and keeps a pointer into libc from its start. */
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static int (*kept_truncate)(int, off_t);

__attribute__((constructor)) static void keep_a_pointer(void) {
  *(void**)&kept_truncate = dlsym(RTLD_DEFAULT, "ftruncate");
}

int call_munmap(void* address, size_t length) { return munmap(address, length); }

int call_ftruncate(int file, off_t length) { return kept_truncate(file, length); }

int call_fallocate(int file, int mode, off_t offset, off_t length) {
  return fallocate(file, mode, offset, length);
}

void* call_malloc(size_t bytes) { return malloc(bytes); }

void call_free(void* block) { free(block); }
