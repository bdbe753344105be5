#include "adapters/external_cache_monitor.h"

#include <mutex>

#include "base/containers/handoff_stack.h"
#include "notifier/notifier.h"
#include "runtime/summary.h"
#include "trace/trace.h"

namespace pinwatch::middleware {
namespace {

constexpr size_t kMostEntries = 65536;
constexpr sys::Nanos kNotifyTimeout = 100 * sys::kMillisecond;

}  // namespace

class ExternalCacheMonitor::Entry final : public notifier::Watch, public IntervalNode<Entry> {
 public:
  void belong_to(ExternalCacheMonitor& cache_monitor) { set_owner(&cache_monitor); }

  bool in_part = false;  // it can be unmapped without any event
  bool awaits_registration = false;
  Entry* next_in_stack = nullptr;
  ListLink<Entry> age_link;

 private:
  [[nodiscard]] const ExternalCacheMonitor& cache_monitor() const {
    return *static_cast<ExternalCacheMonitor*>(owner());
  }
  bool changed(const notifier::Change& change, bool first) override;
  [[nodiscard]] trace::Registration describe() const override {
    return {.range = range(), .kind = cache_monitor().kind_};
  }
};

// All bytes zero is its initial state.
struct ExternalCacheMonitor::State {
  std::atomic<bool> started;  // start() pairs with current_state()
  HandoffStack<Entry> unnotified;
  HandoffStack<Entry> notified;
  std::atomic<uint64_t> changes;           // invalid entries; report() pairs with notify()
  std::atomic<uint64_t> notified_changes;  // dropped ones; notify() pairs with itself
  PerThread<bool> notifying;
  Lock<LockRank::kExternalCache> lock;
  Arena arena;
  Pool<Entry> pool;
  IntervalTree<Entry> entries;
  List<Entry, &Entry::age_link> by_age;
  size_t count;
  uint64_t confirmed;
  uint64_t added;

  void report(Entry& invalid) {
    ++changes;
    unnotified.push(invalid);
    worker::wake();
  }

  void count_confirmed() {
    ++confirmed;
    if (trace::active()) trace::ring().lookups_confirmed.fetch_add(1, std::memory_order_relaxed);
  }
};

bool ExternalCacheMonitor::Entry::changed(const notifier::Change& /*change*/, bool first) {
  if (!first) return false;
  summary::count(summary::Count::kStaleEntries);
  cache_monitor().state_.load()->report(*this);
  return true;
}

ExternalCacheMonitor::State* ExternalCacheMonitor::current_state() const {
  State* state = state_.load();
  return state != nullptr && state->started.load() ? state : nullptr;
}

int ExternalCacheMonitor::start() {
  if (current_state() != nullptr) return 0;
  if (const int error = notifier::start()) return error;
  if (!worker::start()) return -EAGAIN;
  if (State* none = nullptr; state_.load() == nullptr) {
    void* memory = map_private(sizeof(State));
    if (memory == nullptr) return -ENOMEM;
    if (!state_.compare_exchange_strong(none, static_cast<State*>(memory))) {
      unmap_private(memory, sizeof(State));
    }
  }
  State& state = *state_.load();
  const std::lock_guard guard(state.lock);
  if (!state.started.load()) worker::add(*this);
  state.started.store(true);
  return 0;
}

// Needs the lock. Returns null if the memory cannot be watched.
ExternalCacheMonitor::Entry* ExternalCacheMonitor::add(Range bytes, bool around_lookup) {
  const CallerState caller;
  State& state = *state_.load();
  ++state.added;
  Entry* entry = state.pool.take(state.arena);
  if (entry == nullptr) return nullptr;
  entry->belong_to(*this);
  const notifier::Armed armed =
      notifier::arm(*entry, bytes, bytes, notifier::Purpose::kRegistration,
                    around_lookup ? notifier::Registers::kNext : notifier::Registers::kNoMore);
  entry->awaits_registration = around_lookup;
  entry->in_part = armed.error != 0;
  // The middleware follows device memory by itself. Without /proc, our hooks do what its own would.
  const bool keeps = armed.memory.device_memory || armed.memory.unknown;
  if ((entry->in_part && !(around_lookup && keeps)) || !entry->publish()) {
    notifier::disarm(*entry);
    state.pool.give_back(entry);
    trace::slowdown(armed.reason());
    return nullptr;
  }
  entry->IntervalNode<Entry>::key = bytes;
  state.entries.insert(*entry);
  state.by_age.append(*entry);
  if (++state.count > kMostEntries) {
    Entry* oldest = state.by_age.first();
    while (oldest != nullptr && !oldest->invalidate()) oldest = oldest->age_link.next;
    if (oldest != nullptr) state.report(*oldest);
  }
  return entry;
}

// Several caches share the one watch of a range. While a changed one is still here, some of them
// may have a stale entry, which a new watch would make look valid. So the range goes uncached until
// then.
bool ExternalCacheMonitor::subscribe(Range entry) {
  if (start() != 0) return false;
  State& state = *state_.load();
  const std::lock_guard guard(state.lock);
  Entry* known =
      state.entries.find(entry, [&](const Entry& other) { return other.range() == entry; });
  return known != nullptr ? notifier::may_use(*known, entry) : add(entry, false) != nullptr;
}

bool ExternalCacheMonitor::is_valid(Range entry) {
  State* state = current_state();
  if (state == nullptr) return false;
  const std::lock_guard guard(state->lock);
  Entry* known =
      state->entries.find(entry, [&](const Entry& other) { return other.range() == entry; });
  if (known == nullptr || !notifier::may_use(*known, entry)) return false;
  state->count_confirmed();
  return true;
}

// Under the lock. An entry covers whole pages, since a page stays while any of its bytes do.
Range ExternalCacheMonitor::first_unwatched(Range bytes) {
  Range first;
  const auto covered_by = [&](Entry& entry) {
    const Range part = entry.range().pages().intersection(bytes);
    const bool good = entry.in_part ? notifier::is_valid(entry) : notifier::may_use(entry, part);
    return good ? entry.range().pages() : Range{};
  };
  state_.load()->entries.for_each_gap(bytes.pages(), covered_by, [&](Range gap) {
    if (first.empty()) first = gap.intersection(bytes);
  });
  return first;
}

// Every entry of the middleware has been watched since before it was registered, and is dropped
// before its watch is forgotten. So starting a new watch needs no drop().
ExternalCacheMonitor::Lookup ExternalCacheMonitor::prepare_lookup(Range bytes) {
  Lookup lookup{.bytes = bytes};
  if (start() == 0) {
    State& state = *state_.load();
    notifier::wait_for_unmarked_events();
    lookup.changes = state.changes.load();
    const std::lock_guard guard(state.lock);
    Range gap = first_unwatched(bytes);
    if (gap.empty()) state.count_confirmed();
    while (!gap.empty()) {
      // An entry that is still valid could not be checked just now, and may be stale.
      state.entries.for_each(gap.pages(), [&](Entry& entry) {
        if (entry.invalidate()) state.report(entry);
      });
      if (add(gap, true) == nullptr) break;
      lookup.added = true;
      gap = first_unwatched(bytes.after(gap.pages()));
    }
    lookup.watched = gap.empty();
  }
  notify();
  if (!lookup.watched) drop(bytes.pages());
  return lookup;
}

void ExternalCacheMonitor::finish_lookup(const Lookup& lookup) {
  if (State* state = current_state(); lookup.added && notifier::mode().module) {
    const std::lock_guard guard(state->lock);
    state->entries.for_each(lookup.bytes, [](Entry& entry) {
      if (std::exchange(entry.awaits_registration, false)) {
        notifier::note_registered(entry, notifier::Paging::kPinned);
      }
    });
  }
  bool watched = lookup.watched;
  if (State* state = current_state(); watched && state->changes.load() != lookup.changes) {
    // A watch may have ended, and the middleware been notified, before it registered the range.
    const std::lock_guard guard(state->lock);
    watched = first_unwatched(lookup.bytes).empty();
  }
  if (!watched) drop(lookup.bytes.pages());
}

void ExternalCacheMonitor::notify() {
  State* state = current_state();
  if (state == nullptr) return;
  const uint64_t changes = state->changes.load();
  if (state->notified_changes.load() >= changes) return;
  // The middleware may free memory as it drops an entry, and so come here again.
  const PerThread<bool>::Scope notifying(state->notifying, true);
  const auto notify_the_rest = [&] {
    state->unnotified.drain([&](Entry& entry) {
      const checks::NotInHook not_in_hook;
      drop(entry.range().pages());
      state->notified.push(entry);
      worker::wake();
      ++state->notified_changes;
    });
    return state->notified_changes.load() >= state->changes.load();
  };
  // Another thread may have taken an entry and not yet notified the middleware. It may be waiting
  // for a lock that our caller holds, so there is a timeout.
  sys::poll_until(notifying.outer() ? 0 : kNotifyTimeout, notify_the_rest);
}

void ExternalCacheMonitor::add_to(trace::Totals& totals) {
  State& state = *state_.load();
  const std::lock_guard guard(state.lock);
  totals.hits += state.confirmed;
  totals.misses += state.added;
}

sys::Nanos ExternalCacheMonitor::run() {
  if (drops_ == Drops::kOnAnyThread) notify();
  State& state = *state_.load();
  state.notified.drain([&](Entry& entry) {
    const std::lock_guard guard(state.lock);
    notifier::disarm(entry);
    state.entries.remove(entry);
    state.by_age.remove(entry);
    --state.count;
    state.pool.give_back(&entry);
  });
  return sys::kNever;
}

}  // namespace pinwatch::middleware
