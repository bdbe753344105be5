#include <stdlib.h>
#include <sys/mman.h>

void take_addresses(void (*volatile* give_back)(void*), int (*volatile* unmap)(void*, size_t)) {
  *give_back = free;
  *unmap = munmap;
}
