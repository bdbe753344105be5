// What the files of this folder share.
#pragma once

#include <span>

#include "trace/trace.h"

namespace pinwatch::trace {

// Makes events go to this ring. Null stands for a ring that nobody listens to.
void use(Ring* ring);
void offer_status(int32_t rank);
// The same ring where all of it is mapped, or null if there is no room for that. Safe in a hook.
Ring* with_tables(Ring& ring);

// At load. The depth holds unless a ring has one of its own.
void prepare_stacks(uint32_t depth);
// The calling thread, with its stack in the table of that ring.
Origin capture_into(Ring& ring, Caller caller = Caller::kMayBeAHook);

// Opens libunwind. It must be called before the program has threads.
void load_unwinder();

// Outside a hook, libunwind may keep a cache for the thread, which makes it many times as fast.
enum class Where : bool { kAnywhere, kOutsideHooks };
// Writes the calling thread's return addresses, innermost first, and returns their number. It
// leaves errno alone, and for kAnywhere does not allocate.
size_t unwind(std::span<uintptr_t> addresses, Where where);

// Writes what slowdown() and followed() have held back.
void flush_counts();

// For PINWATCH_TRACE, where no tool reads the ring, and a thread of the process writes it to a
// file.
namespace file {
Ring* make_ring(const char* file_name);  // null if there is no memory
// These three do nothing without such a ring. wake() is safe in a hook.
void start();
void wake();
void flush();
}  // namespace file

}  // namespace pinwatch::trace
