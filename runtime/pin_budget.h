// RLIMIT_MEMLOCK is one limit for all the registrations and queues of a process. So the caches that
// have no limit of their own share one budget, and all caches evict when any call hits the limit.
#pragma once

#include <atomic>
#include <cerrno>

#include "base/containers/arena.h"
#include "base/export.h"

namespace pinwatch::worker {
class Task;
}

namespace pinwatch::pin_budget {

// Leaves part of the limit to the program's queues and its own registrations.
size_t default_bytes();
// Returns the limit that the kernel applies to this process, or SIZE_MAX.
PINWATCH_EXPORT size_t enforced_memlock();

// The budget. Each cache that shares it sets it as it starts.
extern std::atomic<size_t> limit;
// The bytes that the caches which share the budget have pinned, or are about to pin.
extern ForkWiped<std::atomic<size_t>> used;
// Their bytes that no longer count against the budget, and are not deregistered yet.
extern ForkWiped<std::atomic<size_t>> retired;

// The bytes of GPU memory that all caches have registered. They are no part of the budget.
extern ForkWiped<std::atomic<size_t>> on_gpus;

inline bool is_exceeded() { return used.load() > limit.load(); }

// Retires idle regions until the caches are within the budget, starting with the cache that has the
// most idle bytes. Returns whether it retired any.
bool enforce();

// For all caches, so that an Eviction can tell whether it has made room.
void count_deregistration();

// Waits until the worker thread has deregistered what is retired. The caller may hold a lock that a
// backend wants, so it returns false after 0.2 s in which that thread has ended none. It takes no
// lock.
bool wait_for_deregistrations();

// Unpins memory for a call that has failed with ENOMEM, twice as much after each further failure.
class Eviction {
 public:
  enum class ParkedKeys : bool { kKeep, kGiveUp };

  // `bytes` is what the call pins, or 0 if that is not known. For a GPU's memory, what runs out is
  // its window on the PCI bus (BAR1), and the drivers may say so with EFAULT. `own` is the cache
  // that the call is on.
  PINWATCH_EXPORT explicit Eviction(size_t bytes, bool is_for_gpu = false,
                                    ParkedKeys parked_keys = ParkedKeys::kGiveUp,
                                    const worker::Task* own = nullptr);

  // Calls `attempt` until it stops lacking memory or keys, or no cache has anything left to unpin.
  // A card whose table of keys is full may give -EAGAIN.
  template <class Attempt>
  int retry(Attempt attempt) {
    int error = attempt();
    while ((error == -ENOMEM || error == -EAGAIN || (is_for_gpu_ && error == -EFAULT)) &&
           make_room(error == -EAGAIN)) {
      error = attempt();
    }
    return error;
  }

 private:
  PINWATCH_EXPORT bool make_room(bool lacks_keys);
  void unpin(bool on_gpu) const;
  [[nodiscard]] bool may_call(worker::Task& task) const;

  size_t needed_;
  size_t next_;
  ParkedKeys parked_keys_;
  bool is_for_gpu_;
  const worker::Task* own_;
  int rounds_ = 0;
  uint64_t seen_;
};

}  // namespace pinwatch::pin_budget
