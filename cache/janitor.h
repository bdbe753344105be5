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

  // The same, for pins that are not idle but can be done without.
  virtual void shed_reserves() {}

  // For pin_budget.h: its idle bytes that count there, and a call that retires as many of them as
  // it can up to `bytes`. The janitor deregisters them. Both run on any thread.
  virtual size_t idle_bytes_in_budget() { return 0; }
  virtual void retire_idle_bytes(size_t /*bytes*/) {}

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

// Waits, for `patience` at most, until every chore has been tended once more.
void wait_for_a_round(sys::Nanos patience);

// Retires idle regions until the caches are within the shared budget, those of the cache with the
// most first. Returns whether it retired any.
bool enforce_pin_budget(size_t budget);

// Counts the deregistrations of every cache. They are what makes room under RLIMIT_MEMLOCK.
extern std::atomic<uint64_t> deregistrations;

// Gives up pins for a call that has failed with ENOMEM, more each time.
class PINWATCH_EXPORT Eviction {
 public:
  enum class Reserves : bool { kKeep, kGiveUp };

  // `bytes` is what the call pins, or 0 if that is not known.
  explicit Eviction(size_t bytes, Reserves reserves = Reserves::kGiveUp);

  // False if nothing was left to give up, or if the call cannot fit anyway. Leaves errno alone.
  bool make_room();

 private:
  size_t needed_;
  size_t next_;
  Reserves reserves_;
  int rounds_ = 0;
  uint64_t seen_;
};

// Calls `attempt` until it stops giving -ENOMEM or no cache has anything left to give up.
template <class Attempt>
int retry_with_eviction(Eviction eviction, Attempt attempt) {
  int error = attempt();
  while (error == -ENOMEM && eviction.make_room()) error = attempt();
  return error;
}

}  // namespace pinwatch::cache::janitor
