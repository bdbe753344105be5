#include "cache/leases/leases.h"

#include <linux/membarrier.h>

namespace pinwatch::cache {
namespace {

constexpr size_t kUnreadCounter = ThreadSlots::kCounters - 1;

struct State {
  std::array<std::atomic<bool>, kUnreadCounter> counter_taken{};  // close() pairs with Leases()
  std::atomic<bool> prepared{false};  // prepare_barrier() pairs with itself
};
PINWATCH_FORK_WIPED(State, state);

// Any thread can release a lease, but only one with a record can take one.
void barrier(bool for_releases) {
  // A thread publishes its record with a full barrier before it first takes a slot. This fence
  // pairs with that, and with the one in hit_with_checks().
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const SlotRecords::Record* first = first_thread();
  if (first == nullptr) return;
  if (!for_releases && first == own_slots() && first->next_in_stack == nullptr) return;
  if (!has_membarrier() || sys::call(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0) {
    return;
  }
  // A seccomp filter came later. Hits take a fence from now on, and the stores of those that have
  // checked the flags already leave their processors' buffers in far less time than this.
  slow_path.raise(SlowPathFlags::kNoMembarrier);
  sys::poll_until(20 * sys::kMillisecond, [] { return false; });
}

}  // namespace

void prepare_barrier() {
  if (state.prepared.load()) return;
  if (sys::call(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) != 0) {
    slow_path.raise(SlowPathFlags::kNoMembarrier);
  }
  state.prepared.store(true);
}

Leases::Leases(const Arena& regions) : regions_(regions) {
  while (counter_ < kUnreadCounter && state.counter_taken[counter_].exchange(true)) ++counter_;
  hits_at_open_ = hits();
}

void Leases::close() const {
  if (counter_ < kUnreadCounter) state.counter_taken[counter_].store(false);
}

uint64_t Leases::hits() const {
  uint64_t sum = 0;
  for (const auto* thread = first_thread(); thread != nullptr; thread = thread->next_in_stack) {
    sum += thread->hits[counter_].load(std::memory_order_relaxed);
  }
  return counter_ < kUnreadCounter ? sum - hits_at_open_ : 0;
}

bool Leases::any() const {
  bool leased = counted_ != 0;
  for_each_slot([&](const Slot& slot) { leased |= regions_.contains(slot.look().region); });
  return leased;
}

bool Leases::add_counted(Region& region) {
  ++counted_;
  return region.counted_leases.fetch_add(1, std::memory_order_relaxed) == 0;
}

bool Leases::remove_counted(Region& region) {
  if (!region.has_counted_lease()) return false;  // a second copy of the lease was released
  PINWATCH_ASSERT(counted_ != 0);
  --counted_;
  return region.counted_leases.fetch_sub(1, std::memory_order_relaxed) == 1;
}

bool Leases::Price::is_due(Scan how) {
  credit += kCheapLook;
  return how != Scan::kIfCheap || credit >= cost;
}

bool Leases::look(Scan how) {
  if (!of_all_.is_due(how)) return false;
  ++looks_;
  bytes_in_slots_ = 0;
  of_all_ = {visit_slots(how, true)};
  return true;
}

bool Leases::scan_new(Scan how) {
  if (!of_new_.is_due(how)) return false;
  if (std::exchange(needs_barrier_, false)) {
    ++scans_;
    slow_path.next_epoch();
    barrier(std::exchange(requested_wake_up_, false));
  }
  of_new_ = {visit_slots(how, false)};
  return true;
}

// `previous` is the last region that was noted, as many leases in a row are often on one.
void Leases::note(Slot& slot, Scan how, Region*& previous) {
  using Stage = Region::Stage;
  Slot::Contents contents = slot.look();
  if (contents.region == nullptr ||
      (contents.region != previous && !regions_.contains(contents.region))) {
    return;
  }
  Region& region = *(previous = static_cast<Region*>(contents.region));
  if (how == Scan::kExact && contents.reserved && region.stage == Stage::kRetired) {
    sys::poll_until(sys::kNever, [&] {
      contents = slot.look();
      return contents.region != &region || !contents.reserved;
    });
    if (contents.region != &region) return;  // a later hit finds any retired region invalid
  }
  if (how == Scan::kWakeOnAny || region.stage == Stage::kRetired) {
    if (slot.request_wake_up()) needs_barrier_ = requested_wake_up_ = true;
  }
  if (std::exchange(region.seen_in_slot, looks_) != looks_ && region.stage == Stage::kIndexed &&
      !region.has_counted_lease()) {
    bytes_in_slots_ += region.pinned_bytes();
  }
}

size_t Leases::visit_slots(Scan how, bool all) {
  constexpr size_t kCostOfAThread = 32;  // its record is seldom in the processor's caches
  size_t cost = 0;
  size_t taken = 0;
  Region* previous = nullptr;
  const auto visit = [&](Slot& slot) { ++taken, note(slot, how, previous); };
  for (auto* thread = first_thread(); thread != nullptr; thread = thread->next_in_stack) {
    cost +=
        kCostOfAThread + (counter_ == kUnreadCounter
                              ? thread->for_each(visit)
                              : thread->for_each_since(thread->position_of(counter_), all, visit));
  }
  // A thread that is back to one lease at a time never ends a lap of its ring.
  if (ThreadSlots* own = own_slots(); all && own != nullptr && taken < cost / 32) own->shrink();
  work_ += cost;
  return cost;
}

}  // namespace pinwatch::cache
