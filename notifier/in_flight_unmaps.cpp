#include "notifier/in_flight_unmaps.h"

#include "base/per_thread.h"

namespace pinwatch::notifier {

InFlightUnmaps::Ticket InFlightUnmaps::open(Range range) {
  for (auto ticket = static_cast<Ticket>(hash_of_this_thread(kSpreadBits)); ticket < kSlots;
       ++ticket) {
    Ticket used = used_.load();
    while (used <= ticket && !used_.compare_exchange_weak(used, ticket + 1)) {
    }
    uintptr_t free = 0;
    if (slots_[ticket].start.compare_exchange_strong(free, ~range.start)) {
      slots_[ticket].end.store(~range.end, std::memory_order_relaxed);
      return ticket;
    }
  }
  without_slot_.fetch_add(1);
  return kSlots;
}

void InFlightUnmaps::close(Ticket ticket) {
  if (ticket == kSlots) {
    without_slot_.fetch_sub(1);
    return;
  }
  // Both pair with the loads in overlaps().
  slots_[ticket].end.store(0, std::memory_order_release);
  slots_[ticket].start.store(0, std::memory_order_release);
}

bool InFlightUnmaps::overlaps(Range range) const {
  if (without_slot_.load() != 0) return true;
  return std::any_of(slots_.begin(), slots_.begin() + used_.load(), [&](const Slot& slot) {
    const uintptr_t start = ~slot.start.load();
    return range.overlaps({start, ~slot.end.load()});
  });
}

}  // namespace pinwatch::notifier
