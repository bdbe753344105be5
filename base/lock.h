// Futex primitives. All bytes zero is the initial state of each, so they survive being wiped by
// fork, and none allocates.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/sys.h"

namespace pinwatch {

class Lock {
 public:
  // Taking pairs with the exchange in unlock(). Both are sequentially consistent, so that a
  // thread that fails to take the lock can leave work for the holder to find after unlocking.
  bool try_lock() {
    uint32_t expected = kFree;
    return state_.compare_exchange_strong(expected, kHeld);
  }

  void lock() { try_lock_for(sys::kNever); }

  // With no patience it only spins for a moment.
  bool try_lock_for(sys::Nanos patience) { return try_lock() || contend(patience); }

  void unlock() {
    if (state_.exchange(kFree) == kContended) sys::futex_wake(state_, 1);
  }

 private:
  enum : uint32_t { kFree, kHeld, kContended };

  [[gnu::noinline]] bool contend(sys::Nanos patience) {
    for (int spin = 0; spin < 100; ++spin) {
      sys::relax();
      if (state_.load(std::memory_order_relaxed) == kFree && try_lock()) return true;
    }
    const sys::Nanos deadline = patience == sys::kNever ? patience : sys::now() + patience;
    while (state_.exchange(kContended) != kFree) {
      if (sys::now() >= deadline) return false;
      sys::futex_wait(state_, kContended, deadline);
    }
    return true;
  }

  std::atomic<uint32_t> state_{kFree};
};

// A condition variable. Every call is made with the same Lock held.
class Condition {
 public:
  template <class Predicate>
  bool wait(Lock& lock, Predicate holds, sys::Nanos deadline = sys::kNever) {
    while (!holds()) {
      if (sys::now() >= deadline) return false;
      const uint32_t seen = changes_.load(std::memory_order_relaxed);
      ++waiters_;
      lock.unlock();
      sys::futex_wait(changes_, seen, deadline);
      lock.lock();
      --waiters_;
    }
    return true;
  }

  void notify_all() {
    if (waiters_ == 0) return;
    changes_.fetch_add(1, std::memory_order_relaxed);
    sys::futex_wake(changes_);
  }

 private:
  std::atomic<uint32_t> changes_{0};
  uint32_t waiters_ = 0;
};

// Wakes one worker thread. Ringing is safe anywhere, and is a system call only if it sleeps.
class Doorbell {
 public:
  // Pairs with the last exchange in wait(): the worker sees what was done before the ring.
  void ring() {
    if (state_.exchange(kRung) == kAsleep) sys::futex_wake(state_);
  }

  void wait(sys::Nanos deadline = sys::kNever) {
    uint32_t expected = kQuiet;
    if (state_.compare_exchange_strong(expected, kAsleep)) {
      sys::futex_wait(state_, kAsleep, deadline);
    }
    state_.exchange(kQuiet);
  }

 private:
  enum : uint32_t { kQuiet, kRung, kAsleep };
  std::atomic<uint32_t> state_{kQuiet};
};

}  // namespace pinwatch
