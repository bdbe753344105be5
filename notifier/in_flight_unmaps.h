#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "base/range.h"

namespace pinwatch::notifier {

// The ranges that hooked calls are changing at this moment. Opening and closing one takes no lock,
// and threads start their search for a slot at different cache lines.
class InFlightUnmaps {
 public:
  using Ticket = uint32_t;

  // A truncation has no address, so it announces this range, which no mapping can have.
  static constexpr Range kFiles{UINTPTR_MAX - 2, UINTPTR_MAX - 1};

  // A hook opens, then looks for watches. A miss lists its watch, then calls overlaps(). Each has a
  // full barrier in between, so at least one of them sees the other.
  Ticket open(Range range);
  void close(Ticket ticket);
  [[nodiscard]] bool overlaps(Range range) const;

 private:
  static constexpr Ticket kSlots = 256;
  static constexpr unsigned kSpreadBits = 4;

  // Both ends are stored inverted. So zero is a free slot, and a half-written one reaches upwards.
  struct alignas(64) Slot {
    std::atomic<uintptr_t> start;
    std::atomic<uintptr_t> end;
  };

  std::array<Slot, kSlots> slots_{};
  std::atomic<Ticket> used_{0};
  std::atomic<uint32_t> without_slot_{0};  // each of these overlaps everything
};

}  // namespace pinwatch::notifier
