#include "cache/leases/leases.h"
#include "base/threads.h"

#include <linux/membarrier.h>

namespace pinwatch::cache {
namespace {

constexpr size_t kUnreadCounter = ThreadSlots::kCounters - 1;

struct State {
  std::array<std::atomic<bool>, kUnreadCounter> counter_taken{};  // close() pairs with Leases()
  std::atomic<bool> is_registered{false};
};
PINWATCH_FORK_WIPED(State, state);

void interrupt_running_threads() {
  register_for_barriers();
  if (!has_membarrier() || sys::call(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0) {
    return;
  }
  // A seccomp filter came later. Hits take a fence from now on, and the stores of those that have
  // checked the flags already leave their processors' buffers in far less time than this.
  slow_path.raise(SlowPathFlags::kNoMembarrier);
  sys::poll_until(20 * sys::kMillisecond, [] { return false; });
}

}  // namespace

void check_for_membarrier() {
  const long commands = sys::call(SYS_membarrier, MEMBARRIER_CMD_QUERY, 0, 0);
  if (commands < 0 || (commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0) {
    slow_path.raise(SlowPathFlags::kNoMembarrier);
  } else if (!state.is_registered.load() && count_threads() == 1) {
    register_for_barriers();
  }
}

// If this fails, so does the first barrier.
void register_for_barriers() {
  if (state.is_registered.load() || !has_membarrier()) return;
  sys::call(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
  state.is_registered.store(true);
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

size_t Leases::scan_all_slots(Scan how, FunctionRef<void(Region&)> found) {
  ++full_scans_;
  return visit_slots(how, true, found);
}

bool Leases::barrier_is_free() {
  const SlotRecords::Record* first = first_thread();
  return first == nullptr || (first == own_slots() && first->next_in_stack == nullptr);
}

size_t Leases::scan_new_slots_behind_barrier(Scan how) {
  ++scans_;
  slow_path.next_epoch();
  // A thread publishes its record with a full barrier before it first takes a slot. This fence
  // pairs with that, and with the one in Cache::hit_in_slot().
  std::atomic_thread_fence(std::memory_order_seq_cst);
  // Any thread can release a lease, and not only those that take slots.
  if (std::exchange(has_requested_wake_up_, false) || !barrier_is_free()) {
    interrupt_running_threads();
  }
  return visit_slots(how, false, [](Region& /*found*/) {});
}

// Returns the slot's region if that is this cache's. `previous` is the last result, as many leases
// in a row are often on one region.
Region* Leases::note(Slot& slot, Scan how, const Region* previous) {
  Slot::Contents contents = slot.contents();
  if (contents.region == nullptr ||
      (contents.region != previous && !regions_.contains(contents.region))) {
    return nullptr;
  }
  auto* const region = static_cast<Region*>(contents.region);
  const bool is_retired = region->stage >= Stage::kRetiredLeased;
  if (how == Scan::kExact && contents.reserved && is_retired) {
    sys::poll_until(sys::kNever, [&] {
      contents = slot.contents();
      return contents.region != region || !contents.reserved;
    });
    if (contents.region != region) return nullptr;  // a later hit finds a retired region invalid
  }
  if (how == Scan::kWakeOnAny || is_retired) has_requested_wake_up_ |= slot.request_wake_up();
  return region;
}

size_t Leases::visit_slots(Scan how, bool all, FunctionRef<void(Region&)> found) {
  constexpr size_t kCostOfAThread = 32;  // its record is seldom in the processor's caches
  size_t cost = 0;
  size_t taken = 0;
  Region* previous = nullptr;
  const auto visit = [&](Slot& slot) {
    ++taken;
    previous = note(slot, how, previous);
    if (previous != nullptr && std::exchange(previous->seen_in_slot, full_scans_) != full_scans_) {
      found(*previous);
    }
  };
  for (auto* thread = first_thread(); thread != nullptr; thread = thread->next_in_stack) {
    cost +=
        kCostOfAThread + (counter_ == kUnreadCounter
                              ? thread->for_each(visit)
                              : thread->for_each_since(thread->position_of(counter_), all, visit));
  }
  // A thread that is back to one lease at a time never ends a lap of its ring.
  if (ThreadSlots* own = own_slots(); all && own != nullptr && taken < cost / 32) own->shrink();
  return cost;
}

}  // namespace pinwatch::cache
