// Futex primitives. All bytes zero is the initial state of each, so they survive being wiped by
// fork, and none allocates.
#pragma once

#include "base/checks.h"
#include "base/containers/per_thread.h"
#include "base/linux/sys.h"
#include "base/scoped.h"

namespace pinwatch {

template <LockRank kRank>
class Lock {
 public:
  void lock() { try_lock_for(sys::kNever); }

  // With a timeout of zero it only spins for a moment.
  bool try_lock_for(sys::Nanos timeout) {
    if (PINWATCH_CHECKS) checks::before_lock(kRank, timeout == sys::kNever);
    const bool taken = try_once() || contend(timeout);
    if (PINWATCH_CHECKS && taken) checks::count_held(kRank, 1);
    return taken;
  }

  void unlock() {
    if (PINWATCH_CHECKS) checks::count_held(kRank, -1);
    if ((state_.exchange(0) & kContended) != 0) sys::futex_wake(low_half(), 1);
  }

  // A signal handler can ask whether it has interrupted the holder.
  [[nodiscard]] bool is_held_by_this_thread() const {
    return (state_.load(std::memory_order_relaxed) & ~kContended) == this_thread();
  }

 private:
  static constexpr uintptr_t kContended = 1;

  // Pairs with the exchange in unlock(). Both are sequentially consistent, so a thread that fails
  // to take the lock can leave work that the holder will find after unlocking.
  bool try_once(uintptr_t flag = 0) {
    uintptr_t free = 0;
    return state_.compare_exchange_strong(free, this_thread() | flag);
  }

  [[gnu::noinline]] bool contend(sys::Nanos timeout) {
    for (int spin = 0; spin < 100; ++spin) {
      sys::relax();
      if (state_.load(std::memory_order_relaxed) == 0 && try_once()) return true;
    }
    const sys::Nanos deadline = timeout == sys::kNever ? timeout : sys::now() + timeout;
    while (!try_once(kContended)) {
      uintptr_t held = state_.load();
      if (held == 0 || !state_.compare_exchange_strong(held, held | kContended)) continue;
      if (sys::now() >= deadline) return false;
      sys::futex_wait(low_half(), static_cast<uint32_t>(held | kContended), deadline);
    }
    return true;
  }

  const std::atomic<uint32_t>& low_half() {
    return *pointer_to<std::atomic<uint32_t>>(address_of(&state_));
  }

  std::atomic<uintptr_t> state_{0};  // 0, or the holder's thread pointer and maybe kContended
};

// A condition variable. Every call is made with the same Lock held.
class Condition {
 public:
  template <LockRank kRank, class Predicate>
  bool wait(Lock<kRank>& lock, Predicate holds, sys::Nanos deadline = sys::kNever) {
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
  std::atomic<uint32_t> changes_{0};  // relaxed
  uint32_t waiters_ = 0;
};

// Wakes one worker thread. signal() is safe anywhere, and makes a system call only if that
// sleeps. Another process can signal one that lies in shared memory.
class WakeUp {
 public:
  // Pairs with the last exchange in wait(): the worker sees what was done before the signal.
  void signal() {
    if (state_.exchange(kSignalled) == kAsleep) sys::futex_wake(state_, 1, sys::Futex::kShared);
  }

  void wait(sys::Nanos deadline = sys::kNever) {
    uint32_t expected = kQuiet;
    if (state_.compare_exchange_strong(expected, kAsleep)) {
      sys::futex_wait(state_, kAsleep, deadline, sys::Futex::kShared);
    }
    state_.exchange(kQuiet);
  }

 private:
  enum : uint32_t { kQuiet, kSignalled, kAsleep };
  std::atomic<uint32_t> state_{kQuiet};  // signal() pairs with wait()
};

// Keeps fork waiting while it lives, for a thread in a state that no child may inherit. That thread
// counts itself and then reads the number of forks, and a fork does the opposite.
class ForkDelay : Immovable {
 public:
  // The thread inside may be the one that forks, from a signal handler, so each wait of a fork
  // ends. It is brief where a program may spend much of its time, as in madvise.
  enum Length : uint8_t { kLong, kBrief };

  // `patience` is how long to wait for a fork that has begun.
  explicit ForkDelay(Length length = kLong, sys::Nanos patience = 0)
      : count_(inside.at(length)),
        holds_(sys::poll_until(patience, [&] { return try_to_enter(); })) {
    if (!holds_) ++count_;
  }
  ~ForkDelay() {
    if (--count_ < 0) ++count_;  // it began in the parent
  }

  // False if a fork has begun, and so will not wait.
  [[nodiscard]] bool holds() const { return holds_; }

  // At load.
  static void register_handlers() {
    const auto before = [] {
      ++forks;
      sys::poll_until(sys::kSecond, [] { return inside[kLong] <= 0; });
      sys::poll_until(100 * sys::kMillisecond, [] { return inside[kBrief] <= 0; });
    };
    pthread_atfork(
        before, [] { --forks; }, [] { inside[kLong] = inside[kBrief] = forks = 0; });
  }

 private:
  bool try_to_enter() {
    ++count_;
    if (forks.load() == 0) return true;
    --count_;
    return false;
  }

  static inline constinit std::array<std::atomic<int>, 2> inside{};  // pairs with a fork's `forks`
  static inline constinit std::atomic<int> forks{0};                 // pairs with try_to_enter()
  std::atomic<int>& count_;
  bool holds_;
};

// No thread forks while it lives. A fork in progress may want one of this thread's locks, so the
// wait for that is brief. Nothing inside may allocate, because a fork may hold the allocator's
// lock.
class NoFork {
  NoSignals no_signals_;
  ForkDelay delay_{ForkDelay::kLong, 100 * sys::kMillisecond};
};

}  // namespace pinwatch
