// PINWATCH_TRACE: with no tool to read the ring, a thread of the process writes it to a file.
#pragma once

#include "notifier/trace_format.h"

namespace pinwatch::trace::file {

// At load. Null if there is no memory.
Ring* make_ring(const char* file_name);

// These do nothing without such a ring. wake() is safe in a hook.
void start();
void finish();
void wake();

}  // namespace pinwatch::trace::file
