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
  static constexpr size_t kRoots = kKeys / kFanOut;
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
  [[nodiscard]] Entry& root(uint32_t key) const {
    return *reinterpret_cast<Entry*>(const_cast<uint64_t*>(&root_[key / kFanOut % kRoots]));
  }

  // `in_part` gets a root entry and some indexes in its leaf. `in_whole` gets adjacent root
  // entries.
  template <class InPart, class InWhole>
  void for_each_part(Range keys, InPart in_part, InWhole in_whole) {
    for (Range rest = Range::clamped(keys.start, std::min(keys.size(), kKeys)); !rest.empty();) {
      Entry& link = root(static_cast<uint32_t>(rest.start));
      const size_t first = rest.start % kFanOut;
      const size_t blocks = std::min(rest.size() / kFanOut, kRoots - rest.start / kFanOut % kRoots);
      if (first == 0 && blocks != 0) {
        in_whole(std::span(&link, blocks));
        rest.start += blocks * kFanOut;
      } else {
        in_part(link, Range{first, std::min(kFanOut, first + rest.size())});
        rest.start += kFanOut - first;
      }
    }
  }

  uint64_t offset_of(const Leaf* leaf) const { return (address_of(leaf) - base()) / sizeof(Entry); }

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

  // Plain words, because std::atomic has a constructor.
  alignas(64) std::array<std::byte, kMargin> margin_;
  std::array<uint64_t, kFanOut> blank_;
  std::array<uint64_t, kRoots> root_;
  Pool<Leaf> spares_;
};

}  // namespace pinwatch
