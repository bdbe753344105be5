#pragma once

#include <array>
#include <atomic>

#include "base/arena.h"
#include "base/bits.h"

namespace pinwatch {

// A set of pages, as a radix tree of bitmaps. One thread at a time changes it, and any thread reads
// it without a lock. Nodes are never freed: they take 32 KiB for each GiB ever added.
class PageSet {
 public:
  static constexpr uintptr_t kLimit = uintptr_t{1} << 48;

  // False if the range lies above kLimit or the arena is exhausted. Part may then have been added.
  bool add(Range range, Arena& arena);
  void remove(Range range);

  // A quick test with no call and no loop. False means "unknown", as for any range over 64 pages.
  [[nodiscard, gnu::always_inline]] bool surely_lacks(Range range) const {
    const uintptr_t first = range.start >> kUnitShift;
    const uintptr_t last = (range.end - 1) >> kUnitShift;
    if ((first ^ last) >= Bits::kPerWord || range.start >= kLimit) return false;
    const Leaf* leaf = leaf_of(first);
    if (leaf == nullptr) return true;
    const uint64_t word =
        (*leaf)[first % kPerLeaf / Bits::kPerWord].load(std::memory_order_relaxed);
    return word << (~last % Bits::kPerWord) >> (~last % Bits::kPerWord) >>
               (first % Bits::kPerWord) ==
           0;
  }

  [[nodiscard]] bool overlaps(Range range) const {
    return !surely_lacks(range) && overlaps_many(range);
  }

 private:
  static constexpr size_t kPerLeaf = 32768;
  static constexpr size_t kLeaves = 512;
  static constexpr size_t kPerBranch = kPerLeaf * kLeaves;
  using Leaf = std::array<Bits::Word, kPerLeaf / Bits::kPerWord>;
  using Branch = std::array<std::atomic<Leaf*>, kLeaves>;

  // The loads pair with the stores of new nodes in add().
  [[nodiscard]] Leaf* leaf_of(uintptr_t unit) const {
    const Branch* branch = branches_[unit / kPerBranch].load(std::memory_order_acquire);
    if (branch == nullptr) return nullptr;
    return (*branch)[unit / kPerLeaf % kLeaves].load(std::memory_order_acquire);
  }

  template <class Accept>
  bool find_leaf(Range range, Accept accept) const;

  [[nodiscard]] bool overlaps_many(Range range) const;

  // add() pairs with leaf_of().
  std::array<std::atomic<Branch*>, (kLimit >> kUnitShift) / kPerBranch> branches_{};
};

}  // namespace pinwatch
