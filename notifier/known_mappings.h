#pragma once

#include <optional>

#include "base/containers/arena.h"
#include "base/containers/interval_tree.h"
#include "base/linux/mappings.h"

namespace pinwatch::notifier {

// What the kernel has said about some mappings, so that a miss need not ask again. Each was wholly
// registered with userfaultfd at that time, so the kernel reports its end. All bytes zero is an
// empty one. Not thread-safe.
class KnownMappings {
 public:
  // Changes with each call of forget().
  [[nodiscard]] uint64_t version() const { return version_; }

  // What is left of the mapping that has all of `pages`.
  [[nodiscard]] std::optional<Mapping> find(Range pages) const {
    const Entry* entry = entries_.first(pages);
    return entry != nullptr && entry->key.contains(pages) ? std::optional(entry->mapping)
                                                          : std::nullopt;
  }

  void add(const Mapping& mapping) {
    forget(mapping.range);
    insert(mapping, mapping.range);
  }

  void forget(Range pages) {
    ++version_;
    while (Entry* entry = entries_.first(pages)) {
      const Mapping old = entry->mapping;
      entries_.remove(*entry);
      spares_.give_back(entry);
      insert(old, old.range.before(pages));
      insert(old, old.range.after(pages));
    }
  }

 private:
  struct Entry : IntervalNode<Entry> {
    Mapping mapping;
  };

  void insert(const Mapping& mapping, Range part) {
    Entry* entry = part.empty() ? nullptr : spares_.take(arena_);
    if (entry == nullptr) return;
    entry->mapping = mapping;
    entry->mapping.offset = part.rebased(mapping.range.start, mapping.offset).start;
    entry->key = entry->mapping.range = part;
    entries_.insert(*entry);
  }

  Arena arena_;
  IntervalTree<Entry> entries_;
  Pool<Entry> spares_{};
  uint64_t version_ = 0;
};

}  // namespace pinwatch::notifier
