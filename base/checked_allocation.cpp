// In a build with checks, the linker sends a library's own calls of malloc, operator new and free
// here.
#include <cstddef>

#include "base/checks.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are the linker's
extern "C" {

void* __real_malloc(size_t size);
void* __real__Znwm(size_t size);
void __real_free(void* block);

void* __wrap_malloc(size_t size) {
  pinwatch::checks::before_allocation();
  return __real_malloc(size);
}

void* __wrap__Znwm(size_t size) {
  pinwatch::checks::before_allocation();
  return __real__Znwm(size);
}

void __wrap_free(void* block) {
  pinwatch::checks::before_allocation();
  __real_free(block);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)
