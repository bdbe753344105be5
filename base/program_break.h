#pragma once

#include "base/range.h"

extern "C" void* __curbrk;  // NOLINT(bugprone-reserved-identifier): glibc's copy of the break

namespace pinwatch {

// The end of the last page of the break's heap, as glibc has it. It makes no system call.
inline uintptr_t end_of_break_heap() {
  return round_up(address_of(__atomic_load_n(&__curbrk, __ATOMIC_RELAXED)), page_size());
}

}  // namespace pinwatch
