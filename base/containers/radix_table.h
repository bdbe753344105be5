#pragma once

#include <array>
#include <atomic>
#include <span>

#include "base/containers/arena.h"
#include "base/hot_atomics.h"

namespace pinwatch {

// Maps a key, such as a page number, to a T in two loads and no branch. One thread at a time
// changes it, and any thread reads it without a lock. A range takes one root entry for each 256
// keys that it covers whole, and all of those share one leaf.
//
// What it finds is a candidate, which the caller must check: it holds one T for each key, keys that
// are the table's size apart share an entry, and a reader can be inside a leaf that is being
// recycled. Every T ever inserted must therefore stay readable.
//
// Entries are offsets from the table, so a table of zeroes is empty. It has no constructor: put it
// in zeroed memory.
template <class T>
class RadixTable {
 public:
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

  // Empties the table and gives it 16 times as many keys, from 2^20 up to 2^28. Its root then takes
  // 8 MiB of address space. The old root stays readable.
  void grow(Arena& arena) {
    const size_t wanted = mask_.load() == 0 ? 4096 : 16 * roots();
    void* const larger = wanted <= (1 << 20) ? arena.allocate(wanted * sizeof(Entry)) : nullptr;
    if (larger == nullptr) return;
    for (Entry& link : std::span(&root(0), roots())) {
      if (Leaf* leaf = leaf_at(link)) unlink(*leaf, 1);
    }
    put(root_offset_, offset_of(larger));
    put(mask_, wanted - 1);
  }

  // Takes over the keys. Those for which the arena has no leaf stay as they were.
  void insert(Range keys, T* item, Arena& arena) {
    if (mask_.load() == 0) grow(arena);
    if (mask_.load() == 0) return;
    const uint64_t value = address_of(item) - base();
    const auto in_part = [&](Entry& link, Range part) {
      if (Leaf* leaf = leaf_of_its_own(link, arena)) leaf->fill(part, value);
    };
    for_each_part(keys, in_part, [&](std::span<Entry> links) {
      Leaf* uniform = new_leaf(value, arena);
      if (uniform == nullptr) return;
      uniform->links = links.size();
      const uint64_t offset = offset_of(uniform);
      for (Entry& link : links) {
        Leaf* old = leaf_at(link);
        put(link, offset);
        if (old != nullptr) unlink(*old, 1);
      }
    });
  }

  // Clears those of the keys that still map to `item`, which were inserted with the same range.
  void remove(Range keys, const T* item) {
    const uint64_t value = address_of(item) - base();
    const auto in_part = [&](Entry& link, Range part) {
      Leaf* leaf = leaf_at(link);
      if (leaf == nullptr || leaf->links > 1) return;
      leaf->clear(part, value);
      if (leaf->used != 0) return;
      put(link, 0);
      unlink(*leaf, 1);
    };
    for_each_part(keys, in_part, [&](std::span<Entry> links) {
      while (!links.empty()) {
        Leaf* leaf = leaf_at(links[0]);
        size_t run = 0;
        if (leaf != nullptr && leaf->links > 1 && get(leaf->entries[0]) == value) {
          const uint64_t offset = offset_of(leaf);
          while (run < links.size() && get(links[run]) == offset) put(links[run++], 0);
          unlink(*leaf, run);
        } else {
          in_part(links[run++], {0, kFanOut});
        }
        links = links.subspan(run);
      }
    });
  }

 private:
  static constexpr size_t kFanOut = 256;
  using Entry = hot::Word;

  // A leaf with more than one link has the same item in every entry.
  struct Leaf {
    std::array<Entry, kFanOut> entries{};
    size_t used = 0;
    size_t links = 0;

    void fill(Range indexes, uint64_t value) {
      size_t added = 0;
      for (Entry& entry : std::span(entries).subspan(indexes.start, indexes.size())) {
        added += static_cast<size_t>(get(entry) == 0);
        put(entry, value);
      }
      used += added;
    }

    void clear(Range indexes, uint64_t value) {
      size_t removed = 0;
      for (Entry& entry : std::span(entries).subspan(indexes.start, indexes.size())) {
        if (get(entry) != value) continue;
        put(entry, 0);
        ++removed;
      }
      used -= removed;
    }
  };

  static uint64_t get(const Entry& entry) { return entry.load(std::memory_order_relaxed); }
  static void put(Entry& entry, uint64_t value) { entry.store(value, std::memory_order_release); }

  [[nodiscard]] uintptr_t base() const { return address_of(blank_.data()); }
  [[nodiscard]] size_t roots() const { return get(mask_) + 1; }
  // The mask is loaded first and stored last, so it never reaches beyond its root.
  [[nodiscard, gnu::always_inline]] Entry& root(uint32_t key) const {
    const uint64_t index = hot::plus(hot::masked(key / kFanOut, mask_), root_offset_);
    return *pointer_to<Entry>(base() + index * sizeof(Entry));
  }

  // `in_part` gets a root entry and some indexes in its leaf. `in_whole` gets adjacent root
  // entries.
  template <class InPart, class InWhole>
  void for_each_part(Range keys, InPart in_part, InWhole in_whole) {
    Range rest = Range::clamped(keys.start, std::min(keys.size(), roots() * kFanOut));
    while (!rest.empty()) {
      Entry& link = root(static_cast<uint32_t>(rest.start));
      const size_t first = rest.start % kFanOut;
      const size_t blocks =
          std::min(rest.size() / kFanOut, roots() - (rest.start / kFanOut & get(mask_)));
      if (first == 0 && blocks != 0) {
        in_whole(std::span(&link, blocks));
        rest.start += blocks * kFanOut;
      } else {
        in_part(link, Range{first, std::min(kFanOut, first + rest.size())});
        rest.start += kFanOut - first;
      }
    }
  }

  uint64_t offset_of(const void* part) const { return (address_of(part) - base()) / sizeof(Entry); }

  Leaf* leaf_at(const Entry& link) const {
    return get(link) != 0 ? pointer_to<Leaf>(base() + get(link) * sizeof(Entry)) : nullptr;
  }

  Leaf* new_leaf(uint64_t value, Arena& arena) {
    Leaf* leaf = spares_.take(arena);
    if (leaf == nullptr || (value == 0 && leaf->used == 0)) return leaf;
    for (Entry& entry : leaf->entries) put(entry, value);
    leaf->used = value != 0 ? kFanOut : 0;
    return leaf;
  }

  Leaf* leaf_of_its_own(Entry& link, Arena& arena) {
    Leaf* old = leaf_at(link);
    if (old != nullptr && old->links == 1) return old;
    Leaf* leaf = new_leaf(old != nullptr ? get(old->entries[0]) : 0, arena);
    if (leaf == nullptr) return nullptr;
    leaf->links = 1;
    put(link, offset_of(leaf));
    if (old != nullptr) unlink(*old, 1);
    return leaf;
  }

  void unlink(Leaf& leaf, size_t links) {
    leaf.links -= links;
    if (leaf.links == 0) spares_.give_back(&leaf);
  }

  alignas(64) std::array<std::byte, kMargin> margin_;
  std::array<uint64_t, kFanOut> blank_;
  Entry mask_{0};  // grow() pairs with root(), for this and the next
  Entry root_offset_{0};
  Pool<Leaf> spares_;
};

}  // namespace pinwatch
