#pragma once

#include <array>
#include <atomic>

#include "notifier/change.h"
#include "runtime/slow_path.h"

namespace pinwatch::notifier {

// Changes left for the holder of the registry's lock by threads that may not wait for it. The
// slow-path word counts them, and so keeps every hit off its fast path until they are applied.
class Backlog {
 public:
  // Never waits and never fails. If a change does not fit, every watch is invalidated.
  void push(const Change& change) {
    slow_path.add_to_backlog();
    // All changes that do not fit count as one.
    if (!store(change) && overflowed_.exchange(true)) slow_path.take_from_backlog(1);
    pending_.store(true);
  }

  // Pairs with the last store in push().
  [[nodiscard]] bool pending() const { return pending_.load(); }

  template <class Apply>
  void drain(Apply apply) {
    if (!pending() || !pending_.exchange(false)) return;
    uint32_t applied = overflowed_.exchange(false) ? 1 : 0;
    if (applied != 0) apply(Change::events_were_lost());
    // Hooks first: a kernel event that overtook its hook would look like a raw unmap.
    for (const bool with_kernel : {false, true}) {
      for (Entry& entry : entries_) {
        if (entry.state.load() != kFull) continue;
        if (entry.change.source == PINWATCH_FROM_KERNEL && !with_kernel) continue;
        apply(entry.change);
        entry.state.store(kFree);
        ++applied;
      }
    }
    slow_path.take_from_backlog(applied);
  }

 private:
  enum State : uint32_t { kFree, kFilling, kFull };

  struct Entry {
    std::atomic<uint32_t> state;  // store() pairs with drain() in both directions, for `change`
    Change change;
  };

  bool store(const Change& change) {
    for (Entry& entry : entries_) {
      uint32_t expected = kFree;
      if (entry.state.load(std::memory_order_relaxed) != kFree ||
          !entry.state.compare_exchange_strong(expected, kFilling)) {
        continue;
      }
      entry.change = change;
      entry.state.store(kFull);
      return true;
    }
    return false;
  }

  std::array<Entry, 256> entries_{};
  std::atomic<bool> overflowed_{false};  // push() pairs with drain()
  std::atomic<bool> pending_{false};     // push() pairs with pending()
};

}  // namespace pinwatch::notifier
