/* A function that does nothing: the least that a cache in a shared library can cost. */
#include "tests/bench/empty_library.h"

int empty_acquire(void* cache, void* address, size_t length, unsigned access, void** lease) {
  (void)cache, (void)length, (void)access;
  *lease = address;
  return 0;
}
