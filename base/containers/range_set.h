#pragma once

#include <atomic>
#include <variant>

#include "base/containers/arena.h"
#include "base/containers/interval_tree.h"

namespace pinwatch {

// Gives some addresses a value, as runs that do not overlap. Its size does not depend on their
// lengths. If the arena is exhausted it loses addresses, and never gains any. All bytes zero is an
// empty one. Not thread-safe, except for may_touch().
template <class Value>
class RangeMap {
 public:
  struct Run : IntervalNode<Run> {
    [[no_unique_address]] Value value;
  };

  void assign(Range range, const Value& value) {
    remove(range);
    insert(range, value);
  }

  // What is left of a run keeps its value.
  void remove(Range range) {
    while (Run* run = runs_.first(range)) {
      const Run old = *run;
      erase(*run);
      insert(old.key.before(range), old.value);
      insert(old.key.after(range), old.value);
      if (runs_.first() != nullptr) continue;
      inverted_start_.store(0, std::memory_order_relaxed);
      end_.store(0, std::memory_order_relaxed);
    }
  }

  // The run that has all of `range`, or null.
  [[nodiscard]] const Run* find(Range range) const {
    const Run* run = runs_.first(range);
    return run != nullptr && run->key.contains(range) ? run : nullptr;
  }

  // False only if no run overlaps `range` or lies right beside it.
  [[nodiscard]] bool may_touch(Range range) const {
    return range.start <= end_.load() && range.end >= ~inverted_start_.load();
  }

  [[nodiscard]] bool has_lost_addresses() const { return has_lost_addresses_; }

 protected:
  void insert(Range range, const Value& value) {
    if (range.empty()) return;
    if (~range.start > inverted_start_.load()) inverted_start_.store(~range.start);
    if (range.end > end_.load()) end_.store(range.end);
    Run* const run = spares_.take(arena_);
    has_lost_addresses_ |= run == nullptr;
    if (run == nullptr) return;
    run->key = range;
    run->value = value;
    runs_.insert(*run);
  }

  void erase(Run& run) {
    runs_.remove(run);
    spares_.give_back(&run);
  }

  IntervalTree<Run> runs_;

 private:
  Arena arena_;
  Pool<Run> spares_{};
  bool has_lost_addresses_ = false;
  // The smallest range around all runs since the map was last empty.
  std::atomic<uintptr_t> inverted_start_{0};
  std::atomic<uintptr_t> end_{0};
};

// A set of addresses. Its runs do not touch each other either.
class RangeSet : public RangeMap<std::monostate> {
 public:
  void add(Range range) {
    if (range.empty() || contains(range)) return;
    while (Run* run = runs_.first(range.with_edges())) {
      range = range.hull(run->key);
      erase(*run);
    }
    insert(range, {});
  }

  [[nodiscard]] bool contains(Range range) const { return find(range) != nullptr; }
  [[nodiscard]] bool overlaps(Range range) const { return runs_.first(range) != nullptr; }

  // The lowest part of `range` that is in the set, or an empty range.
  [[nodiscard]] Range first_part(Range range) const {
    const Run* run = runs_.first(range);
    return run != nullptr ? run->key.intersection(range) : Range{};
  }

  // The whole run that an address lies in, or an empty range.
  [[nodiscard]] Range run_at(uintptr_t address) const {
    const Run* run = runs_.first(Range::clamped(address, 1));
    return run != nullptr ? run->key : Range{};
  }

  // Whether a run overlaps `range` or lies right beside it.
  [[nodiscard]] bool touches(Range range) const { return overlaps(range.with_edges()); }
};

}  // namespace pinwatch
