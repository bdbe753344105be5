// The writing end of the trace. With no tool listening it costs one load.
#pragma once

#include "base/export.h"
#include "notifier/change.h"
#include "notifier/trace_format.h"

namespace pinwatch::trace {

// Set before the program starts, and kept across fork.
PINWATCH_EXPORT extern Ring* ring;

inline bool active() { return ring != nullptr; }
inline bool wants_all_releases() { return active() && ring->all_releases; }

// Maps the ring of the tool that the environment names. Without one it writes to the file, if any.
void attach(const char* file_name);

// These four need active(). capture() unwinds, so no lock may be held around it.
void capture(Origin& origin);
PINWATCH_EXPORT void count_registration();
void release(const notifier::Change& change);
void invalidation(const notifier::Change& change, const Registration& registration,
                  const Stack* registered_at);

}  // namespace pinwatch::trace
