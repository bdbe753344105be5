#include "cache/leases.h"

#include <linux/membarrier.h>

namespace pinwatch::cache {
namespace {

constexpr size_t kUnreadCounter = ThreadSlots::kCounters - 1;
// Looking at this many slots is a small part of a miss.
constexpr size_t kCheapLook = 256;

struct State {
  std::array<std::atomic<bool>, kUnreadCounter> counter_taken{};  // close() pairs with Leases()
  std::atomic<bool> prepared{false};  // prepare_barrier() pairs with itself
};
PINWATCH_FORK_WIPED(State, state);

void barrier() {
  // A thread publishes its record with a full barrier before it first takes a slot. This fence
  // pairs with that, and with the one in hit_with_checks().
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const SlotRecords::Record* first = first_thread();
  if (first == nullptr || (first == own_slots() && first->next_in_stack == nullptr)) return;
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
    sum += hits_of(*thread);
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

bool Leases::is_due(Scan how) {
  credit_ += kCheapLook;
  return how != Scan::kIfCheap || credit_ >= cost_;
}

bool Leases::look(Scan how) {
  if (!is_due(how)) return false;
  visit_slots(how);
  return true;
}

bool Leases::scan(Scan how) {
  if (!is_due(how)) return false;
  if (std::exchange(needs_barrier_, false)) {
    ++scans_;
    slow_path.next_epoch();
    barrier();
  }
  visit_slots(how);
  return true;
}

void Leases::visit_slots(Scan how) {
  using Stage = Region::Stage;
  ++looks_;
  credit_ = bytes_in_slots_ = 0;
  size_t taken = 0;
  cost_ = for_each_slot([&](Slot& slot) {
    ++taken;
    Region* region = nullptr;
    sys::poll_until(how == Scan::kExact ? sys::kNever : 0, [&] {
      const Slot::Contents contents = slot.look();
      region = regions_.contains(contents.region) ? static_cast<Region*>(contents.region) : nullptr;
      return region == nullptr || !contents.reserved || region->stage != Stage::kRetired;
    });
    if (region == nullptr) return;
    if (how == Scan::kWakeOnAny || region->stage == Stage::kRetired) {
      needs_barrier_ |= slot.request_wake_up();
    }
    if (in_slot(*region)) return;
    region->seen_in_slot = looks_;
    mark(*region);
    if (region->stage == Stage::kIndexed && !region->has_counted_lease()) {
      bytes_in_slots_ += region->pinned_bytes();
    }
  });
  // A thread that is back to one lease at a time never ends a lap of its ring.
  if (ThreadSlots* own = own_slots(); own != nullptr && taken < cost_ / 32) own->shrink();
}

}  // namespace pinwatch::cache
