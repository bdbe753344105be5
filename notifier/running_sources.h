// The event source for host memory that runs in this process, as the rest of the notifier uses it.
#pragma once

#include "notifier/process.h"

namespace pinwatch::notifier::sources {

// Null if none is running.
inline Source* running() { return process.source.load(); }

// Starts a source if none is running, with the settings in `process`.
void start();
// A MarkingSource goes on. Returns whether any other was running. Watches stay as they are, and
// their probes fail.
bool stop();
void drop_inherited();

// Waits briefly until the source has begun to deliver every change so far. Returns false if that
// took too long, or if the source no longer runs. The caller must hold no lock that a hook takes.
bool probe(Source& source);

// Waits only for the Delivery in progress, so that a stream of events cannot starve the caller. A
// hook gives a timeout.
inline void wait_for_delivery(sys::Nanos timeout = sys::kNever) {
  const uint32_t seen = process.deliveries.load();
  if (seen % 2 == 0) return;
  sys::poll_until(timeout, [&] { return process.deliveries.load() != seen; });
}

// A source's thread may have a descriptor table of its own, and then cannot use ours.
inline bool this_thread_delivers() {
  return process.delivering_thread.load(std::memory_order_relaxed) == this_thread();
}

}  // namespace pinwatch::notifier::sources
