#pragma once

#include <cstdint>
#include <span>

namespace pinwatch::trace {

// Opens libunwind. Call it before the program has threads.
void load_unwinder();

// Writes the calling thread's return addresses, innermost first, and returns their number. It does
// not allocate and leaves errno alone.
size_t unwind(std::span<uintptr_t> addresses);

}  // namespace pinwatch::trace
