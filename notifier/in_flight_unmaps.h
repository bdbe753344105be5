#pragma once

#include <array>
#include <atomic>

#include "base/containers/per_thread.h"
#include "base/fences.h"
#include "notifier/mode.h"

namespace pinwatch::notifier {

// The ranges that hooked calls are changing at this moment. Opening and closing one takes no lock,
// and threads start their search for a slot at different cache lines.
class InFlightUnmaps {
 public:
  using Ticket = uint32_t;

  // A truncation has no address, so it uses this range, which no mapping can have.
  static constexpr Range kFiles{UINTPTR_MAX - 2, UINTPTR_MAX - 1};

  // A hook opens, then looks for watches. A miss inserts its watch, then calls overlaps(). Each has
  // a full barrier in between, so at least one of them sees the other.
  Ticket open(Range range) {
    for (auto ticket = static_cast<Ticket>(hash_to(kSpreadBits, this_thread())); ticket < kSlots;
         ++ticket) {
      Ticket used = used_.load();
      while (used <= ticket && !used_.compare_exchange_weak(used, ticket + 1)) {
      }
      uintptr_t free = 0;
      if (slots_[ticket].start.compare_exchange_strong(free, ~range.start)) {
        slots_[ticket].end.store(~range.end, std::memory_order_relaxed);
        fence_after_exchange();
        return ticket;
      }
    }
    without_slot_.fetch_add(1);
    fence_after_exchange();
    return kSlots;
  }

  void close(Ticket ticket) {
    if (ticket == kSlots) {
      without_slot_.fetch_sub(1);
      return;
    }
    // Both pair with the loads in overlaps().
    slots_[ticket].end.store(0, std::memory_order_release);
    slots_[ticket].start.store(0, std::memory_order_release);
  }

  [[nodiscard]] bool overlaps(Range range) const {
    if (without_slot_.load() != 0 || (forks.load() > 0 && mode().fork_loses_pages)) return true;
    return std::any_of(slots_.begin(), slots_.begin() + used_.load(), [&](const Slot& slot) {
      const uintptr_t start = slot.start.load();
      return start != 0 && range.overlaps({~start, ~slot.end.load()});
    });
  }

  std::atomic<int> forks{0};  // in progress; before_fork() pairs with overlaps()

 private:
  static constexpr Ticket kSlots = 256;
  static constexpr unsigned kSpreadBits = 4;

  // Both ends are stored inverted. So zero is a free slot, and a half-written one reaches upwards.
  struct alignas(64) Slot {
    std::atomic<uintptr_t> start;  // for both, open() and close() pair with overlaps()
    std::atomic<uintptr_t> end;
  };

  std::array<Slot, kSlots> slots_{};
  std::atomic<Ticket> used_{0};            // open() pairs with overlaps()
  std::atomic<uint32_t> without_slot_{0};  // the same; each of these overlaps everything
};

}  // namespace pinwatch::notifier
