#include "cache/lease_slots.h"

#include <linux/membarrier.h>

#include "base/sys.h"
#include "cache/janitor.h"
#include "notifier/process.h"

namespace pinwatch::cache {
namespace {

using notifier::Gate;

constexpr size_t kUnreadCounter = ThreadSlots::kCounters - 1;

struct State {
  SlotRecords threads;
  std::array<std::atomic<bool>, kUnreadCounter> counter_taken{};
  std::atomic<bool> prepared{false};
};
constinit ForkWiped<State> state;
constinit ThreadSlots no_slots;

[[gnu::constructor]] void load() {
  state.arm_wipe();
  slot_directory.arm_wipe();
}

// If two threads race here, either result only changes how exactly recency is kept.
void update_alone(const ThreadSlots* ending) {
  size_t threads = 0;
  for (const auto* thread = first_thread(); thread != nullptr; thread = thread->next_record) {
    if (thread != ending && thread->claimed.load()) ++threads;
  }
  for (auto* thread = first_thread(); thread != nullptr; thread = thread->next_record) {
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

constinit ForkWiped<SlotDirectory> slot_directory;

ThreadSlots& own_slots() {
  const SlotDirectory::Entry& entry = slot_directory.own_entry();
  if (hot::equals(entry.thread, this_thread())) return *entry.slots;
  SlotRecords::Record* record = SlotRecords::own();
  return record != nullptr && record->claimed.load(std::memory_order_relaxed) ? *record : no_slots;
}

void Slot::answer() {
  if (mood_.load(std::memory_order_relaxed) == 0) {
    value_.store(0, std::memory_order_relaxed);  // the lease was inherited through fork
    return;
  }
  mood_.store(kQuiet, std::memory_order_relaxed);
  janitor::wake();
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
  // Onwards from the last one: leases tend to end in the order in which they began.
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
    notifier::process.gate.raise(Gate::kNoMembarrier);
  }
  state.prepared.store(true);
}

bool has_membarrier() { return !notifier::process.gate.has(Gate::kNoMembarrier); }

void barrier() {
  // A thread publishes its record with a full barrier before it first takes a slot.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const SlotRecords::Record* first = first_thread();
  if (first == nullptr || (first == &own_slots() && first->next_record == nullptr)) return;
  if (!has_membarrier() || sys::call(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0) {
    return;
  }
  // A seccomp filter came later. Hits take a fence from now on, and the stores of those that are
  // already past the gate leave their processors' buffers in far less time than this.
  notifier::process.gate.raise(Gate::kNoMembarrier);
  sys::poll_until(20 * sys::kMillisecond, [] { return false; });
}

void HitCounter::open() {
  index_ = 0;
  while (index_ < kUnreadCounter && state.counter_taken[index_].exchange(true)) ++index_;
  at_open_ = sum();
}

void HitCounter::close() const {
  if (index_ < kUnreadCounter) state.counter_taken[index_].store(false);
}

uint64_t HitCounter::sum() const {
  uint64_t hits = 0;
  for (const auto* thread = first_thread(); thread != nullptr; thread = thread->next_record) {
    hits += thread->hits[index_].load(std::memory_order_relaxed);
  }
  return hits;
}

uint64_t HitCounter::total() const { return index_ < kUnreadCounter ? sum() - at_open_ : 0; }

}  // namespace pinwatch::cache
