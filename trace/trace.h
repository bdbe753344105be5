// The writing end of the trace. With no tool listening it costs two loads.
#pragma once

#include <optional>

#include "base/export.h"
#include "base/per_thread.h"
#include "base/sys.h"
#include "trace/format.h"

namespace pinwatch::trace {

// Never null. A tool's is set before the program starts, and kept across fork. Pairs with use().
PINWATCH_EXPORT extern std::atomic<void*> current_ring;

inline Ring& ring() { return *static_cast<Ring*>(current_ring.load(std::memory_order_acquire)); }
inline bool active() { return ring().listening.load(std::memory_order_relaxed); }
inline bool wants_all_changes() { return ring().all_changes.load(std::memory_order_relaxed); }

// At load. Maps the ring of the tool that the environment names. Without a tool, events go to the
// file, unless its name is null.
void attach(const char* file_name);
// Once in each process. Starts to write the file, and offers a Status to the tool.
void start();
void flush();  // at exit

// Null if there was no memory or descriptor for it.
Status* own_status();
// In the child of a fork, whose Status would be its parent's.
void drop_status();

// capture() unwinds, so no lock that a hook takes may be held around it.
PINWATCH_EXPORT void capture(Origin& origin);
// Returns null unless a tool listens. A tool may detach at any moment, so this looks only once.
inline const Origin* captured(Origin& room) {
  if (!active()) return nullptr;
  capture(room);
  return &room;
}

PINWATCH_EXPORT void count_registration();
void memory_change(const MemoryChange& change);
void invalidation(const MemoryChange& change, const Registration& registration,
                  const Stack* registered_at);

struct Timing {
  sys::Nanos started = 0;
  bool inner = false;  // the registration serves another one, which is timed too
};

// Lives while its thread registers, so that registered() knows how long that took.
class Stopwatch {
 public:
  PINWATCH_EXPORT Stopwatch();

 private:
  std::optional<PerThread<Timing>::Scope> scope_;
};

// These do nothing unless a tool listens. The first and the last unwind.
PINWATCH_EXPORT void registered(const Registration& registration, bool pins);
PINWATCH_EXPORT void deregistered(const Registration& registration, bool pins);
// `loss` has the bytes that the request names, and the origin of their unmap.
PINWATCH_EXPORT void stale_key(const MemoryChange& loss, const Registration& registration,
                               const Stack& registered_at);

}  // namespace pinwatch::trace
