#pragma once

#include "base/containers/arena.h"
#include "base/containers/interval_tree.h"

namespace pinwatch {

// A set of addresses, kept as runs that neither overlap nor touch. Its size does not depend on
// their lengths. If the arena is exhausted it loses addresses, and never gains any. All bytes zero
// is an empty one. Not thread-safe.
class RangeSet {
 public:
  void add(Range range) {
    if (range.empty() || contains(range)) return;
    while (Run* run = runs_.first(range.with_edges())) {
      range = range.hull(run->key);
      erase(*run);
    }
    insert(range);
  }

  void remove(Range range) {
    while (Run* run = runs_.first(range)) {
      const Range old = run->key;
      erase(*run);
      insert(old.before(range));
      insert(old.after(range));
    }
  }

  [[nodiscard]] bool contains(Range range) const {
    const Run* run = runs_.first(range);
    return run != nullptr && run->key.contains(range);
  }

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

  [[nodiscard]] bool has_lost_addresses() const { return has_lost_addresses_; }

 private:
  struct Run : IntervalNode<Run> {};

  void insert(Range range) {
    Run* run = range.empty() ? nullptr : spares_.take(arena_);
    has_lost_addresses_ |= run == nullptr && !range.empty();
    if (run == nullptr) return;
    run->key = range;
    runs_.insert(*run);
  }

  void erase(Run& run) {
    runs_.remove(run);
    spares_.give_back(&run);
  }

  Arena arena_;
  IntervalTree<Run> runs_;
  Pool<Run> spares_{};
  bool has_lost_addresses_ = false;
};

}  // namespace pinwatch
