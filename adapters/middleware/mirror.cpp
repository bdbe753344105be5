#include "adapters/middleware/mirror.h"

#include <cerrno>
#include <mutex>

#include "base/saved_errno.h"
#include "base/threads.h"
#include "notifier/ladder.h"
#include "notifier/notifier.h"
#include "notifier/trace.h"

namespace pinwatch::middleware {
namespace {

constexpr size_t kMostEntries = 65536;

}  // namespace

class Mirror::Entry final : public notifier::Watch, public IntervalNode<Entry> {
 public:
  void belong_to(Mirror& mirror) { set_owner(&mirror); }
  void push_on(std::atomic<Entry*>& stack) {
    next = stack.load(std::memory_order_relaxed);
    while (!stack.compare_exchange_weak(next, this)) {  // pairs with the exchange that empties it
    }
    cache::janitor::wake();
  }

  bool foreign = false;
  Entry* next = nullptr;
  ListLink<Entry> age_link;
  Entry* next_spare = nullptr;

 private:
  [[nodiscard]] const Mirror& mirror() const { return *static_cast<Mirror*>(owner()); }
  bool changed(const notifier::Change& change, bool first) override;
  [[nodiscard]] trace::Registration describe() const override {
    return {.range = range(), .kind = mirror().kind_};
  }
  // Newer versions of UCX look some buffers up without our seeing it.
  [[nodiscard]] bool accepts_doubt() const override { return mirror().kind_ != trace::Kind::kUcx; }
};

// All bytes zero is its initial state.
struct Mirror::State {
  std::atomic<bool> started;
  std::atomic<Entry*> untold;
  std::atomic<Entry*> told;
  Lock lock;
  Arena arena;
  Pool<Entry> pool;
  IntervalTree<Entry> entries;
  List<Entry, &Entry::age_link> by_age;
  size_t count;
  uint64_t confirmed;
  uint64_t added;

  void count_confirmed() {
    ++confirmed;
    if (trace::active()) trace::ring().lookups_confirmed.fetch_add(1, std::memory_order_relaxed);
  }
};

bool Mirror::Entry::changed(const notifier::Change& /*change*/, bool first) {
  if (first) push_on(mirror().state_.load()->untold);
  return first;
}

Mirror::State* Mirror::current_state() const {
  State* state = state_.load();
  return state != nullptr && state->started.load() ? state : nullptr;
}

int Mirror::start() {
  if (current_state() != nullptr) return 0;
  if (const int error = notifier::start()) return error;
  if (State* none = nullptr; state_.load() == nullptr) {
    void* memory = map_private(sizeof(State));
    if (memory == nullptr) return -ENOMEM;
    if (!state_.compare_exchange_strong(none, static_cast<State*>(memory))) {
      unmap_private(memory, sizeof(State));
    }
  }
  State& state = *state_.load();
  const std::lock_guard guard(state.lock);
  if (!state.started.load()) state.started.store(cache::janitor::add(*this));
  return state.started.load() ? 0 : -EAGAIN;
}

// Under the lock. Null if the memory cannot be watched.
Mirror::Entry* Mirror::add(Range bytes, bool even_if_foreign) {
  const NoCancellation no_cancellation;
  const SavedErrno saved;
  State& state = *state_.load();
  ++state.added;
  Entry* entry = state.pool.take(state.arena);
  if (entry == nullptr) return nullptr;
  entry->belong_to(*this);
  const notifier::Armed armed = notifier::arm(*entry, bytes, bytes);
  entry->foreign = armed.memory.foreign;
  if ((armed.error != 0 && !(even_if_foreign && entry->foreign)) || !entry->publish()) {
    notifier::disarm(*entry);
    state.pool.give_back(entry);
    return nullptr;
  }
  entry->IntervalNode<Entry>::key = bytes;
  state.entries.insert(*entry);
  state.by_age.append(*entry);
  if (++state.count > kMostEntries) {
    Entry* oldest = state.by_age.first();
    while (oldest != nullptr && !oldest->invalidate()) oldest = oldest->age_link.next;
    if (oldest != nullptr) oldest->push_on(state.untold);
  }
  return entry;
}

// Several caches share the one watch of a range. While a changed one is still here, some of them
// may have a stale entry, which a new watch would vouch for. So the range goes uncached until then.
bool Mirror::subscribe(Range entry) {
  if (start() != 0) return false;
  State& state = *state_.load();
  const std::lock_guard guard(state.lock);
  Entry* known =
      state.entries.find(entry, [&](const Entry& other) { return other.range() == entry; });
  return known != nullptr ? notifier::may_use(*known, entry, true) : add(entry, false) != nullptr;
}

// Which part of the entry is wanted is not said, so no doubt is cleared.
bool Mirror::is_valid(Range entry) {
  State* state = current_state();
  if (state == nullptr) return false;
  const std::lock_guard guard(state->lock);
  Entry* known =
      state->entries.find(entry, [&](const Entry& other) { return other.range() == entry; });
  if (known == nullptr || !notifier::may_use(*known, entry, false)) return false;
  state->count_confirmed();
  return true;
}

// Whatever the middleware has under a valid watch, it registered after that was armed. A device's
// memory it follows by itself.
void Mirror::prepare_lookup(Range bytes) {
  if (start() != 0) return drop_(bytes.pages());
  State& state = *state_.load();
  const std::lock_guard guard(state.lock);
  const Entry* known = state.entries.find(bytes, [&](Entry& other) {
    return other.range().contains(bytes) &&
           (other.foreign ? other.valid() : notifier::may_use(other, bytes, true));
  });
  if (known != nullptr) return state.count_confirmed();
  add(bytes, true);
  drop_(bytes.pages());
}

void Mirror::tell() {
  State* state = current_state();
  if (state == nullptr || state->untold.load() == nullptr) return;
  for (Entry* entry = state->untold.exchange(nullptr); entry != nullptr;) {
    drop_(entry->range().pages());
    std::exchange(entry, entry->next)->push_on(state->told);
  }
}

void Mirror::forget(Entry& entry) {
  State& state = *state_.load();
  const std::lock_guard guard(state.lock);
  notifier::disarm(entry);
  state.entries.remove(entry);
  state.by_age.remove(entry);
  --state.count;
  state.pool.give_back(&entry);
}

void Mirror::add_to(cache::janitor::Totals& totals) {
  State& state = *state_.load();
  const std::lock_guard guard(state.lock);
  totals.hits += state.confirmed;
  totals.misses += state.added;
}

sys::Nanos Mirror::tend() {
  tell();
  for (Entry* entry = state_.load()->told.exchange(nullptr); entry != nullptr;) {
    forget(*std::exchange(entry, entry->next));
  }
  return sys::kNever;
}

}  // namespace pinwatch::middleware
