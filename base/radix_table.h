#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "base/arena.h"
#include "base/hot_atomics.h"
#include "base/range.h"

namespace pinwatch {

// Maps a key, such as a page number, to a T in two loads and no branch. One thread at a time
// changes it, and any thread reads it without a lock. A range takes one root entry for each 256
// keys that it covers whole, and all of those share one leaf.
//
// What it finds is a candidate, which the caller must check: it holds one T for each key, keys that
// are kKeys apart share an entry, and a reader can be inside a leaf that is being recycled. Every T
// ever inserted must therefore stay readable.
//
// Entries are offsets from the table. So a table of zeroes is empty, and its 8 MiB are only address
// space. It has no constructor, which would touch them: put it in zeroed memory.
template <class T>
class RadixTable {
 public:
  static constexpr size_t kKeys = size_t{1} << 28;
  static constexpr size_t kMargin = 256;

  // Where there is no entry, the result points at zeroes that belong to no T, and that reach
  // kMargin bytes to either side. The loads pair with the stores in put().
  [[gnu::always_inline]] T* find_or_blank(uint32_t key) const {
    const uint64_t index = hot::plus(key % kFanOut, root(key));
    const auto& entry = *pointer_to<Entry>(base() + index * sizeof(Entry));
    return pointer_to<T>(hot::plus(base(), entry));
  }

  [[nodiscard]] T* find(uint32_t key) const {
    T* item = find_or_blank(key);
    return address_of(item) != base() ? item : nullptr;
  }

  // Takes over the keys. Those for which the arena has no leaf stay as they were.
  void insert(Range keys, T* item, Arena& arena) {
    const uint64_t value = address_of(item) - base();
    Leaf* uniform = nullptr;
    for_each_block(keys, [&](Entry& link, Range part) {
      if (part.size() == kFanOut) {
        if (uniform == nullptr) uniform = new_leaf(value, arena);
        if (uniform != nullptr) attach(link, uniform);
      } else if (Leaf* leaf = leaf_of_its_own(link, arena)) {
        for (size_t index = part.start; index < part.end; ++index) leaf->set(index, value);
      }
    });
  }

  // Clears those of the keys that still map to `item`, which were inserted with the same range.
  void remove(Range keys, const T* item) {
    const uint64_t value = address_of(item) - base();
    for_each_block(keys, [&](Entry& link, Range part) {
      Leaf* leaf = leaf_at(link);
      if (leaf == nullptr) return;
      if (leaf->links > 1) {
        if (get(leaf->entries[0]) == value) attach(link, nullptr);
        return;
      }
      for (size_t index = part.start; index < part.end; ++index) {
        if (get(leaf->entries[index]) == value) leaf->set(index, 0);
      }
      if (leaf->used == 0) attach(link, nullptr);
    });
  }

 private:
  static constexpr size_t kFanOut = 256;
  static constexpr size_t kRoots = kKeys / kFanOut;
  using Entry = hot::Word;

  // A leaf with more than one link has the same item in every entry.
  struct Leaf {
    std::array<Entry, kFanOut> entries{};
    size_t used = 0;
    size_t links = 0;
    Leaf* next_spare = nullptr;

    void set(size_t index, uint64_t value) {
      used += static_cast<size_t>(value != 0) - static_cast<size_t>(get(entries[index]) != 0);
      put(entries[index], value);
    }
  };

  static uint64_t get(const Entry& entry) { return entry.load(std::memory_order_relaxed); }
  static void put(Entry& entry, uint64_t value) { entry.store(value, std::memory_order_release); }

  [[nodiscard]] uintptr_t base() const { return address_of(blank_.data()); }
  [[nodiscard]] Entry& root(uint32_t key) const {
    return *reinterpret_cast<Entry*>(const_cast<uint64_t*>(&root_[key / kFanOut % kRoots]));
  }

  // `visit` gets a root entry, and the indexes in its leaf.
  template <class Visit>
  void for_each_block(Range keys, Visit visit) {
    for (Range rest = Range::clamped(keys.start, std::min(keys.size(), kKeys)); !rest.empty();) {
      const Range block = Range{rest.start, rest.start + 1}.aligned(kFanOut);
      visit(root(static_cast<uint32_t>(rest.start)),
            rest.intersection(block).rebased(block.start, 0));
      rest = rest.after(block);
    }
  }

  Leaf* leaf_at(const Entry& link) const {
    return get(link) != 0 ? pointer_to<Leaf>(base() + get(link) * sizeof(Entry)) : nullptr;
  }

  Leaf* new_leaf(uint64_t value, Arena& arena) {
    auto* leaf =
        spares_ != nullptr ? std::exchange(spares_, spares_->next_spare) : arena.create<Leaf>();
    if (leaf == nullptr || (value == 0 && leaf->used == 0)) return leaf;
    for (Entry& entry : leaf->entries) put(entry, value);
    leaf->used = value != 0 ? kFanOut : 0;
    return leaf;
  }

  Leaf* leaf_of_its_own(Entry& link, Arena& arena) {
    Leaf* old = leaf_at(link);
    if (old != nullptr && old->links == 1) return old;
    Leaf* leaf = new_leaf(old != nullptr ? get(old->entries[0]) : 0, arena);
    if (leaf != nullptr) attach(link, leaf);
    return leaf;
  }

  void attach(Entry& link, Leaf* leaf) {
    Leaf* old = leaf_at(link);
    if (leaf != nullptr) ++leaf->links;
    put(link, leaf != nullptr ? (address_of(leaf) - base()) / sizeof(Entry) : 0);
    if (old != nullptr && --old->links == 0) old->next_spare = std::exchange(spares_, old);
  }

  // Plain words, because std::atomic has a constructor.
  alignas(64) std::array<std::byte, kMargin> margin_;
  std::array<uint64_t, kFanOut> blank_;
  std::array<uint64_t, kRoots> root_;
  Leaf* spares_;
};

}  // namespace pinwatch
