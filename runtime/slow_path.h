#pragma once

#include <atomic>

#include "base/containers/arena.h"
#include "base/hot_atomics.h"

namespace pinwatch {

// The one shared word that every cache hit reads. Its low 16 bits hold the reasons why a hit must
// take the slow path: some flags, and the number of changes in the notifier's backlog. The rest is
// an epoch that the cache advances at each miss and each scan of the lease slots. The notifier and
// the cache share the word so that a hit can check all of this with one comparison.
//
// A region's next hit must not find the epoch of its last one again. At a million epochs a second,
// 48 bits take nine years to wrap.
class SlowPathFlags {
 public:
  enum Flag : uint32_t {
    kDelivering = 1,  // an event source has events that are not applied to the watches yet
    kAlwaysProbe = 2,
    kNoMembarrier = 4,
    kHooksNotTrusted = 8,
  };
  static constexpr uint64_t kOneEpoch = 1 << 16;
  static constexpr uint64_t kNeverSeen = UINT64_MAX;  // differs from every value of the word

  // The loads pair with the read-modify-writes below. So a thread that finds a flag lowered, or the
  // backlog empty, also sees the changes that were applied before.
  [[nodiscard]] uint64_t word() const { return word_.load(std::memory_order_acquire); }
  [[nodiscard]] bool has(Flag flag) const { return (word_.load() & flag) != 0; }
  [[nodiscard]] bool has_backlog() const { return word_.load() % kOneEpoch >= kOneChange; }
  static bool all_clear(uint64_t word) { return (word % kOneEpoch & ~kWithEvents) == 0; }

  // With the kernel module, its counter of events adds to the epoch. The sum never equals word(),
  // so a hit looks at the counter only after that comparison has failed.
  [[nodiscard]] uint64_t word_with_events() const {
    const std::atomic<uint64_t>* const events = events_.load(std::memory_order_acquire);
    if (events == nullptr) return word();
    // In this form it needs one register, which is all that a hit has to spare.
    return hot::plus(events->load(std::memory_order_acquire) * kOneEpoch + kWithEvents, word_);
  }
  void follow(const std::atomic<uint64_t>& events) { events_.store(&events); }

  void next_epoch(uint64_t epochs = 1) { word_.fetch_add(epochs * kOneEpoch); }
  void raise(Flag flag) { word_.fetch_or(flag); }
  void lower(Flag flag) { word_.fetch_and(~uint64_t{flag}); }
  void add_to_backlog() { word_.fetch_add(kOneChange); }
  void take_from_backlog(uint32_t changes) { word_.fetch_sub(changes * kOneChange); }

 private:
  static constexpr uint64_t kWithEvents = 16;
  static constexpr uint64_t kOneChange = 32;  // the backlog counts a few hundred at most

  std::atomic<uint64_t> word_{0};  // its loads pair with its read-modify-writes
  std::atomic<const std::atomic<uint64_t>*> events_{nullptr};  // follow() pairs with its load
};

// Hidden, so that code outside libpinwatch.so fails to link rather than getting a copy of its own.
[[gnu::visibility("hidden")]] extern ForkWiped<SlowPathFlags> slow_path;

}  // namespace pinwatch
