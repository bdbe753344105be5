// The one thread that deregisters what hooks and the reader may only mark.
#pragma once

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstddef>

#include "base/export.h"
#include "base/list.h"
#include "base/sys.h"

namespace pinwatch::cache::janitor {

struct Totals {
  uint64_t hits = 0, misses = 0, regions = 0, bytes = 0;
};

class PINWATCH_EXPORT Chore {
 public:
  // Runs on the janitor after each wake(). Returns when it is due again without one.
  virtual sys::Nanos tend() = 0;

  // Someone is out of locked memory: unpin this much that is idle. Runs on any thread.
  virtual void shed(size_t /*bytes*/) {}

  // A tool asks. Runs on a thread of ours.
  virtual void add_to(Totals& /*totals*/) {}

  // The janitor's own, under its lock.
  ListLink<Chore> link;
  unsigned visitors = 0;
  bool leaving = false;

 protected:
  ~Chore() = default;
};

// False if the thread cannot be started.
PINWATCH_EXPORT bool add(Chore& chore);

// Waits until nobody is inside the chore.
void remove(Chore& chore);

// Safe in a hook and in a signal handler.
PINWATCH_EXPORT void wake();

// The same, for a caller that will wait: it also cuts the janitor's rest short.
PINWATCH_EXPORT void hurry();

PINWATCH_EXPORT bool is_this_thread();

// Calls shed() on every chore.
PINWATCH_EXPORT void shed_everywhere(size_t bytes);

// Counts the deregistrations of every cache. They are what makes room under RLIMIT_MEMLOCK.
PINWATCH_EXPORT extern std::atomic<uint64_t> deregistrations;

// Calls `attempt` until it stops giving -ENOMEM or no cache has anything left to give up.
template <class Attempt>
int retry_with_eviction(size_t bytes, Attempt attempt) {
  for (int round = 0;; ++round) {
    const uint64_t before = deregistrations.load();
    const int error = attempt();
    if (error != -ENOMEM || round == 64) return error;
    shed_everywhere(bytes);
    if (deregistrations.load() == before) return error;
    bytes = std::min(bytes, SIZE_MAX / 2) * 2;
  }
}

}  // namespace pinwatch::cache::janitor
