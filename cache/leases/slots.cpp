#include "cache/leases/slots.h"

#include <memory>

#include "runtime/pin_budget.h"
#include "runtime/worker.h"

namespace pinwatch::cache {
namespace {

// Leaving the fast path costs about as much as looking at this many slots.
constexpr size_t kCostOfASearch = 8;

PINWATCH_FORK_WIPED(SlotRecords, threads);

}  // namespace

PINWATCH_FORK_WIPED(SlotDirectory, slot_directory);

SlotRecords::Record* first_thread() { return threads.first(); }

ThreadSlots* own_slots() {
  const SlotDirectory::Entry& entry = slot_directory.own_entry();
  if (hot::equals(entry.thread, this_thread())) return entry.slots;
  SlotRecords::Record* record = SlotRecords::own();
  return record != nullptr && record->claimed.load(std::memory_order_relaxed) ? record : nullptr;
}

ThreadSlots* claim_own_slots() {
  SlotRecords::Record* record = threads.claim();
  if (record == nullptr) return nullptr;
  record->prepare();
  SlotRecords::bind_to_this_thread(*record);
  SlotDirectory::Entry& entry = slot_directory.own_entry();
  if (uint64_t free = 0; entry.thread.compare_exchange_strong(free, this_thread())) {
    entry.slots = record;
  }
  if (own_slots() != record) {  // the process has run out of pthread keys
    SlotRecords::give_up(*record);
    return nullptr;
  }
  ++slot_directory.users;
  return record;
}

void Slot::finish_release() {
  if (wake_request_.load(std::memory_order_relaxed) == 0) {
    value_.store(0, std::memory_order_relaxed);  // the lease was inherited through fork
    return;
  }
  const uint64_t usual = usual_request();
  if (wake_request_.exchange(usual) == kWakeRequested) worker::wake();
  // The fork has kept the region for this lease, and the caller may free the buffer next.
  if (usual == kLookForAFork && fork_pins::is_forking()) pin_budget::wait_for_deregistrations();
}

void ThreadSlots::prepare() {
  if (ring_segments_ == 0 && grow()) enter(0);
}

void ThreadSlots::thread_ends() {
  SlotDirectory::Entry& entry = slot_directory.own_entry();
  if (hot::equals(entry.thread, this_thread())) entry.thread.store(0, std::memory_order_release);
  if (ring_segments_ != 0) --slot_directory.users;  // or fork has wiped both
  shrink();
}

size_t ThreadSlots::slots_in(size_t segments) {
  size_t slots = 0;
  for (size_t index = 0; index < segments; ++index) slots += size_of(index);
  return slots;
}

void ThreadSlots::cancel_reservation() const {
  const Slot::Contents left = latest().contents();
  if (left.region != nullptr && left.reserved) latest().release();
}

void ThreadSlots::enter(size_t index) {
  current_ = index;
  ++jumps_;
  latest_.store(segments_[index]);
  ++jumps_;
}

bool ThreadSlots::grow() {
  const size_t index = ring_segments_;
  if (index == kSegments) return false;
  if (segments_[index] == nullptr) {
    segments_[index] = index < kInlineSizes.size()
                           ? &inline_slots_[slots_in(index)]
                           : static_cast<Slot*>(map_dense(size_of(index) * sizeof(Slot)));
    if (segments_[index] == nullptr) return false;
    for (Slot& slot : segment(index)) slot.prepare();
  }
  if (++ring_segments_ > held_segments_.load()) held_segments_.store(ring_segments_);
  return true;
}

// Leases that end at random need 3 to 6 slots each, so a ring shrinks only well beyond that.
void ThreadSlots::shrink() {
  constexpr size_t kSlotsForEachLease = 16;
  if (held_segments_.load() <= kInlineSizes.size()) return;
  size_t leases = 0;
  size_t held = 0;
  for (size_t index = 0; index < held_segments_.load(); ++index) {
    const auto taken = std::ranges::count(segment(index), false, &Slot::is_free);
    leases += static_cast<size_t>(taken);
    if (taken != 0) held = index + 1;
  }
  while (ring_segments_ > kInlineSizes.size() &&
         slots_in(ring_segments_) > leases * kSlotsForEachLease) {
    --ring_segments_;
  }
  if (current_ >= ring_segments_) enter(0);
  held_segments_.store(std::max(held, ring_segments_));
}

void ThreadSlots::end_lap() {
  constexpr size_t kLapsBetweenCounts = 16;
  const bool is_crowded = std::exchange(waste_, 0) >= slots_in(ring_segments_) / 2;
  if (is_crowded && grow()) return enter(ring_segments_ - 1);
  enter(0);
  if (++laps_ % kLapsBetweenCounts == 0) shrink();
}

Slot* ThreadSlots::any_free() {
  if (step_to_free()) return &latest();
  if (refusals_ != 0) {
    --refusals_;
    return nullptr;
  }
  for (size_t skipped = 0; skipped <= 2 * slots_in(ring_segments_);) {
    const std::span<Slot> rest(&latest(), std::to_address(segment(current_).end()));
    const auto found = std::ranges::find_if(rest, &Slot::is_free);
    const auto busy = static_cast<size_t>(found - rest.begin());
    skipped += busy;
    waste_ += busy != 0 ? busy + kCostOfASearch : 0;
    if (found != rest.end()) {
      latest_.store(&*found);
      return &*found;
    }
    if (current_ + 1 < ring_segments_) {
      enter(current_ + 1);
    } else {
      end_lap();
    }
  }
  refusals_ = slots_in(ring_segments_);
  return nullptr;
}

}  // namespace pinwatch::cache
