#pragma once

#include <array>
#include <atomic>

#include "base/arena.h"

namespace pinwatch {

// A set of pages, as a radix tree of bitmaps. One thread at a time changes it, and any thread reads
// it without a lock. Nodes are never freed: they take 32 KiB for each GiB ever added.
class PageSet {
 public:
  static constexpr uintptr_t kLimit = uintptr_t{1} << 48;

  // False if the range lies above kLimit or the arena is exhausted. Part may then have been added.
  bool add(Range range, Arena& arena);
  void remove(Range range);

  [[nodiscard]] bool overlaps(Range range) const;

 private:
  static constexpr size_t kPerWord = 64;
  static constexpr size_t kPerLeaf = 32768;
  static constexpr size_t kLeaves = 512;
  static constexpr size_t kPerBranch = kPerLeaf * kLeaves;
  using Leaf =
      std::array<std::atomic<uint64_t>, kPerLeaf / kPerWord>;  // relaxed: the user orders them
  using Branch = std::array<std::atomic<Leaf*>, kLeaves>;

  // The loads pair with the stores of new nodes in add().
  [[nodiscard]] Leaf* leaf_of(uintptr_t unit) const {
    const Branch* branch = branches_[unit / kPerBranch].load(std::memory_order_acquire);
    if (branch == nullptr) return nullptr;
    return (*branch)[unit / kPerLeaf % kLeaves].load(std::memory_order_acquire);
  }

  // Visits each word that has a page of the range, with the mask of those, until one is accepted.
  template <class Accept>
  bool find_word(Range range, Accept accept) const;

  // add() pairs with leaf_of().
  std::array<std::atomic<Branch*>, (kLimit >> kUnitShift) / kPerBranch> branches_{};
};

}  // namespace pinwatch
