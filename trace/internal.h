// What the files of this folder share.
#pragma once

#include <span>

#include "trace/format.h"

namespace pinwatch::trace {

// Makes events go to this ring. Null stands for a ring that nobody listens to.
void use(Ring* ring);
int32_t own_rank();
void offer_status();

// Opens libunwind. It must be called before the program has threads.
void load_unwinder();
// Writes the calling thread's return addresses, innermost first, and returns their number. It does
// not allocate and leaves errno alone.
size_t unwind(std::span<uintptr_t> addresses);

// For PINWATCH_TRACE, where no tool reads the ring, and a thread of the process writes it to a
// file.
namespace file {
Ring* make_ring(const char* file_name);  // null if there is no memory
// These two do nothing without such a ring. wake() is safe in a hook.
void start();
void wake();
}  // namespace file

}  // namespace pinwatch::trace
