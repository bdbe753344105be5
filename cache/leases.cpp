#include "cache/leases.h"

#include <linux/membarrier.h>

#include "runtime/worker.h"

namespace pinwatch::cache {
namespace {

constexpr size_t kUnreadCounter = ThreadSlots::kCounters - 1;

struct State {
  SlotRecords threads;
  std::array<std::atomic<bool>, kUnreadCounter> counter_taken{};  // close() pairs with Leases()
  std::atomic<bool> prepared{false};  // prepare_barrier() pairs with itself
};
PINWATCH_FORK_WIPED(State, state);
constinit ThreadSlots no_slots;

// If two threads race here, either result only changes how exactly recency is kept.
void update_alone(const ThreadSlots* ending) {
  size_t threads = 0;
  for (const auto* thread = first_thread(); thread != nullptr; thread = thread->next_in_stack) {
    if (thread != ending && thread->claimed.load()) ++threads;
  }
  for (auto* thread = first_thread(); thread != nullptr; thread = thread->next_in_stack) {
    thread->alone.store(threads == 1, std::memory_order_relaxed);
  }
}

bool claim_own_slots() {
  SlotRecords::Record* record = state.threads.claim();
  if (record == nullptr) return false;
  SlotRecords::bind_to_this_thread(*record);
  SlotDirectory::Entry& entry = slot_directory.own_entry();
  if (uint64_t free = 0; entry.thread.compare_exchange_strong(free, this_thread())) {
    entry.slots = record;
  }
  if (&own_slots() != record) {  // the process has run out of pthread keys
    SlotRecords::give_up(*record);
    return false;
  }
  update_alone(nullptr);
  return true;
}

}  // namespace

PINWATCH_FORK_WIPED(SlotDirectory, slot_directory);

ThreadSlots& own_slots() {
  const SlotDirectory::Entry& entry = slot_directory.own_entry();
  if (hot::equals(entry.thread, this_thread())) return *entry.slots;
  SlotRecords::Record* record = SlotRecords::own();
  return record != nullptr && record->claimed.load(std::memory_order_relaxed) ? *record : no_slots;
}

void Slot::wake_worker() {
  if (wake_request_.load(std::memory_order_relaxed) == 0) {
    value_.store(0, std::memory_order_relaxed);  // the lease was inherited through fork
    return;
  }
  wake_request_.store(kNoRequest, std::memory_order_relaxed);
  worker::wake();
}

void ThreadSlots::thread_ends() const {
  SlotDirectory::Entry& entry = slot_directory.own_entry();
  if (hot::equals(entry.thread, this_thread())) entry.thread.store(0, std::memory_order_release);
  update_alone(this);
}

SlotRecords::Record* first_thread() { return state.threads.first(); }

Slot* find_free_slot() {
  ThreadSlots* own = &own_slots();
  if (own == &no_slots) {
    if (!claim_own_slots()) return nullptr;
    own = &own_slots();
  }
  auto& slots = own->slots;
  const size_t used = own->used.load(std::memory_order_relaxed);
  // Search onwards from the last one, because leases mostly end in the order in which they began.
  size_t& next = own->next;
  for (size_t tried = 0; tried < used; ++tried, next = next + 1 < used ? next + 1 : 0) {
    if (slots[next].is_free()) return &slots[next];
  }
  if (used == slots.size()) return nullptr;
  slots[used].prepare();
  own->used.store(used + 1);  // pairs with the load in for_each_slot()
  next = used;
  return &slots[next];
}

void prepare_barrier() {
  if (state.prepared.load()) return;
  if (sys::call(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) != 0) {
    slow_path.raise(SlowPathFlags::kNoMembarrier);
  }
  state.prepared.store(true);
}

void Leases::barrier_if_needed() {
  if (!std::exchange(needs_barrier_, false)) return;
  // A thread publishes its record with a full barrier before it first takes a slot. This fence
  // pairs with that, and with the one in hit_with_checks().
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const SlotRecords::Record* first = first_thread();
  if (first == nullptr || (first == &own_slots() && first->next_in_stack == nullptr)) return;
  if (!has_membarrier() || sys::call(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0) {
    return;
  }
  // A seccomp filter came later. Hits take a fence from now on, and the stores of those that have
  // checked the flags already leave their processors' buffers in far less time than this.
  slow_path.raise(SlowPathFlags::kNoMembarrier);
  sys::poll_until(20 * sys::kMillisecond, [] { return false; });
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

size_t Leases::scan(Scan how) {
  using Stage = Region::Stage;
  ++scans_;
  size_t bytes = 0;
  for_each_slot([&](Slot& slot) {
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
    region->seen_in_slot = scans_;
    if (region->stage == Stage::kIndexed && !region->has_counted_lease()) {
      bytes += region->pinned_bytes();
    }
  });
  return bytes;
}

}  // namespace pinwatch::cache
