#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "base/arena.h"
#include "base/range.h"

namespace pinwatch {

// Maps an address to a T in three loads. One thread at a time changes it, and any thread reads it
// without a lock. A range that covers a whole 2 MiB block takes one entry there, not 512.
//
// What find() returns is a candidate, which the caller must check: the table holds one T for each
// page, addresses 1 TiB apart share an entry, and a reader can be inside a leaf that is being
// recycled. Every T ever inserted must therefore stay readable.
template <class T>
class RadixTable {
 public:
  // The loads pair with the release stores in put() and create_branch().
  [[nodiscard]] T* find(uintptr_t address) const {
    const Branch* branch =
        root_[(address >> kBranchShift) % kRoots].load(std::memory_order_acquire);
    if (branch == nullptr) return nullptr;
    const uintptr_t entry =
        (*branch)[(address >> kBlockShift) % kFanOut].load(std::memory_order_acquire);
    if (!is_leaf(entry)) return pointer_to<T>(entry);
    return pointer_to<T>(
        to_leaf(entry)->entries[(address >> kUnitShift) % kFanOut].load(std::memory_order_acquire));
  }

  // Takes over the pages of `range`. Those for which the arena has no node stay as they were.
  void insert(Range range, T* item, Arena& arena) {
    for_each_block(range, [&](Range block, Range part) {
      Branch* branch = create_branch(block.start, arena);
      if (branch == nullptr) return;
      Entry& entry = (*branch)[(block.start >> kBlockShift) % kFanOut];
      if (part == block) {
        replace(entry, address_of(item));
      } else if (Leaf* leaf = create_leaf(entry, arena)) {
        for_each_entry(*leaf, part, [&](Entry& page) { leaf->set(page, address_of(item)); });
      }
    });
  }

  // Clears the pages of `range` that still map to `item`.
  void remove(Range range, const T* item) {
    for_each_block(range, [&](Range block, Range part) {
      Branch* branch =
          root_[(block.start >> kBranchShift) % kRoots].load(std::memory_order_relaxed);
      if (branch == nullptr) return;
      Entry& entry = (*branch)[(block.start >> kBlockShift) % kFanOut];
      if (get(entry) == address_of(item)) put(entry, 0);
      if (!is_leaf(get(entry))) return;
      Leaf* leaf = to_leaf(get(entry));
      for_each_entry(*leaf, part, [&](Entry& page) {
        if (get(page) == address_of(item)) leaf->set(page, 0);
      });
      if (leaf->used == 0) replace(entry, 0);
    });
  }

 private:
  static constexpr size_t kRoots = 1024;
  static constexpr size_t kFanOut = 512;
  static constexpr unsigned kBlockShift = kUnitShift + 9;
  static constexpr unsigned kBranchShift = kBlockShift + 9;

  using Entry = std::atomic<uintptr_t>;  // null, a T*, or in a branch a Leaf* plus one
  using Branch = std::array<Entry, kFanOut>;

  struct Leaf {
    std::array<Entry, kFanOut> entries{};
    size_t used = 0;
    Leaf* next_spare = nullptr;

    void set(Entry& entry, uintptr_t value) {
      used += static_cast<size_t>(value != 0) - static_cast<size_t>(get(entry) != 0);
      put(entry, value);
    }
    void fill(uintptr_t value) {
      if (value == 0 && used == 0) return;
      for (Entry& entry : entries) set(entry, value);
    }
  };

  static bool is_leaf(uintptr_t entry) { return (entry & 1) != 0; }
  static Leaf* to_leaf(uintptr_t entry) { return pointer_to<Leaf>(entry - 1); }
  static uintptr_t get(const Entry& entry) { return entry.load(std::memory_order_relaxed); }
  static void put(Entry& entry, uintptr_t value) { entry.store(value, std::memory_order_release); }

  template <class Visit>
  static void for_each_block(Range range, Visit visit) {
    constexpr size_t kBlock = size_t{1} << kBlockShift;
    const Range blocks = range.aligned(kBlock);
    for (uintptr_t start = blocks.start; start < blocks.end; start += kBlock) {
      const Range block{start, start + kBlock};
      visit(block, block.intersection(range));
    }
  }

  template <class Visit>
  static void for_each_entry(Leaf& leaf, Range part, Visit visit) {
    const Range units = part.units();
    for (uintptr_t unit = units.start; unit < units.end; ++unit)
      visit(leaf.entries[unit % kFanOut]);
  }

  Branch* create_branch(uintptr_t address, Arena& arena) {
    std::atomic<Branch*>& link = root_[(address >> kBranchShift) % kRoots];
    if (link.load(std::memory_order_relaxed) == nullptr) {
      link.store(arena.create<Branch>(), std::memory_order_release);
    }
    return link.load(std::memory_order_relaxed);
  }

  Leaf* create_leaf(Entry& entry, Arena& arena) {
    if (is_leaf(get(entry))) return to_leaf(get(entry));
    Leaf* leaf = leaves_.take(arena);
    if (leaf == nullptr) return nullptr;
    leaf->fill(get(entry));
    put(entry, address_of(leaf) + 1);
    return leaf;
  }

  void replace(Entry& entry, uintptr_t value) {
    const uintptr_t old = get(entry);
    put(entry, value);
    if (is_leaf(old)) leaves_.give_back(to_leaf(old));
  }

  std::array<std::atomic<Branch*>, kRoots> root_{};
  Pool<Leaf> leaves_;
};

}  // namespace pinwatch
