#pragma once

#include <atomic>
#include <mutex>

#include "base/containers/per_thread.h"
#include "base/linux/descriptor.h"
#include "base/lock.h"

namespace pinwatch::cache {

// With PINWATCH_MANUAL_PROGRESS the worker thread still decides what is to be deregistered. In
// place of calling a backend it makes a request here, which the cache's owner takes.
class Progress {
 public:
  [[nodiscard]] bool is_manual() const { return is_manual_.load(); }
  void make_manual() { is_manual_.store(true); }
  // Whether the owner has ever looked for a request, and so may be expected to again.
  [[nodiscard]] bool is_polled() const { return is_polled_.load(std::memory_order_relaxed); }
  // The owner is the thread that has last registered or made progress.
  void note_owner() {
    if (!is_owner()) owner_.store(this_thread(), std::memory_order_relaxed);
  }
  [[nodiscard]] bool is_owner() const {
    return owner_.load(std::memory_order_relaxed) == this_thread();
  }

  void request() { set_due(true); }
  bool take_request() {
    if (!is_polled()) is_polled_.store(true, std::memory_order_relaxed);
    note_owner();
    return is_due_.load() && set_due(false);
  }

  int descriptor() {
    is_polled_.store(true, std::memory_order_relaxed);
    const std::lock_guard guard(lock_);
    return event_.open(!is_due_.load(std::memory_order_relaxed));
  }
  void close() { event_ = QueueDescriptor(); }

 private:
  // Returns whether it was due before. The flag comes first, because an owner that the descriptor
  // wakes looks at it without the lock.
  bool set_due(bool is_due) {
    const std::lock_guard guard(lock_);
    const bool was_due = is_due_.exchange(is_due);
    event_.show(!is_due);
    return was_due;
  }

  std::atomic<bool> is_manual_{false};
  std::atomic<bool> is_polled_{false};
  std::atomic<uintptr_t> owner_{0};
  std::atomic<bool> is_due_{false};  // it changes under the lock
  Lock<LockRank::kLeaf> lock_;
  QueueDescriptor event_;
};

}  // namespace pinwatch::cache
