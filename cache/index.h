#pragma once

#include "base/containers/radix_table.h"
#include "cache/region.h"

namespace pinwatch::cache {

// Finds a cache's regions by address. A hit asks a radix table for a candidate, with no lock, and
// must then check it. An interval tree has every region, for use under the cache's lock. The index
// must be built in zeroed memory.
class RegionIndex {
 public:
  // Where there is no candidate, the result is all zeroes, which no request matches.
  [[gnu::always_inline]] Region& candidate_or_blank(uintptr_t start, uint32_t access) const {
    static_assert(sizeof(notifier::Watch) + sizeof(HitFields) <=
                  RadixTable<pinwatch_region>::kMargin);
    return static_cast<Region&>(*table_.find_or_blank(key_of(start, access)));
  }

  Region* candidate(uintptr_t start, uint32_t access) const {
    return static_cast<Region*>(table_.find(key_of(start, access)));
  }

  [[nodiscard]] Region* find(const Request& request) const {
    return tree_.find(request.bytes, [&](const Region& region) { return region.matches(request); });
  }

  template <class Accept>
  [[nodiscard]] Region* find(Range bytes, Accept accept) const {
    return tree_.find(bytes, accept);
  }

  [[nodiscard]] bool overlaps(Range range) const { return tree_.first(range) != nullptr; }

  template <class Visit>
  void for_each(Range range, Visit visit) const {
    tree_.for_each(range, visit);
  }

  // No hit finds it before make_candidate(), so one that has no key yet displaces no other.
  void insert(Region& region) {
    PINWATCH_ASSERT(region.stage == Stage::kUnused);
    region.IntervalNode<ByAddress>::key = region.extent();
    tree_.insert(region);
  }

  // A covering region can be the whole address space, so it is entered 1 GiB at a time, as it is
  // used.
  void make_candidate(Region& region, const Request& request, Arena& arena) {
    const Range first = Range::clamped(request.bytes.start, 1);
    const Region* const other = candidate(first.start, request.asked);
    if (other != nullptr && other->valid() &&
        !(other->extent().pages().contains(first) &&
          rights::serve(other->access, request.access))) {
      table_.grow(arena);  // two regions have one entry, and would keep taking it from each other
    }
    const Range bytes = region.lifetime == Lifetime::kBeyondItsMemory
                            ? region.extent().intersection(first.aligned(size_t{1} << 30))
                            : region.extent();
    table_.insert(keys_of(bytes, request.asked), &region, arena);
  }

  void remove(Region& region) {
    PINWATCH_ASSERT(region.is_indexed() && !region.valid());
    tree_.remove(region);
    table_.remove(keys_of(region.extent(), region.access), &region);
    if ((region.access & PINWATCH_LOCAL_WRITE) != 0) {
      table_.remove(keys_of(region.extent(), region.access & ~uint32_t{PINWATCH_LOCAL_WRITE}),
                    &region);
    }
  }

 private:
  // Each set of rights sees the pages at an offset of its own, far from the others' in a table of
  // any size.
  static uint32_t key_of(uintptr_t address, uint32_t access) {
    return static_cast<uint32_t>(address >> kUnitShift) + access * 0x1e3779b1U;
  }
  static Range keys_of(Range bytes, uint32_t access) {
    return Range::clamped(key_of(bytes.start, access), bytes.units().size());
  }

  RadixTable<pinwatch_region> table_;
  alignas(64) IntervalTree<Region, ByAddress> tree_;
};

}  // namespace pinwatch::cache
