/* Is preloaded into a program, and records its calls of the allocator. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include "tests/bench/replays/recorder.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NEXT(name) (__extension__(__typeof__(&(name))) dlsym(RTLD_NEXT, #name))

static int file = -1;

__attribute__((constructor)) static void start(void) {
  const char* name = getenv("RECORD_TO");
  if (name != NULL) file = open(name, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  unsetenv("RECORD_TO"); /* its children have address spaces of their own */
}

void record(char verb, const void* address, size_t bytes, size_t extra) {
  if (file < 0) return;
  const int error = errno;
  char line[80];
  /* NOLINTNEXTLINE(clang-analyzer-security.insecureAPI.*): the size is given */
  const int length =
      snprintf(line, sizeof(line), "%c %zu %zu %zu\n", verb, (uintptr_t)address, bytes, extra);
  syscall(SYS_write, file, line, length);
  errno = error;
}

static void* allocated(void* block, size_t bytes, size_t alignment) {
  if (block != NULL) record('m', block, bytes, alignment);
  return block;
}

#pragma GCC visibility push(default)

void* malloc(size_t bytes) { return allocated(NEXT(malloc)(bytes), bytes, 0); }

void* calloc(size_t count, size_t each) {
  return allocated(NEXT(calloc)(count, each), count * each, 0);
}

void* aligned_alloc(size_t alignment, size_t bytes) {
  return allocated(NEXT(aligned_alloc)(alignment, bytes), bytes, alignment);
}

int posix_memalign(void** block, size_t alignment, size_t bytes) {
  const int error = NEXT(posix_memalign)(block, alignment, bytes);
  if (error == 0) allocated(*block, bytes, alignment);
  return error;
}

void* realloc(void* old, size_t bytes) {
  void* block = NEXT(realloc)(old, bytes);
  record('r', block, bytes, (uintptr_t)old);
  return block;
}

void free(void* block) {
  if (block == NULL) return; /* dlsym itself makes such a call */
  record('f', block, 0, 0);
  NEXT(free)(block);
}

#pragma GCC visibility pop
