#pragma once

#include <optional>

#include "base/containers/hull.h"
#include "base/containers/index.h"
#include "base/linux/mappings.h"

namespace pinwatch::notifier {

// What is known of some mappings, so that a miss need not ask the kernel again. Whatever ends one
// is reported: by userfaultfd, with which all of it was registered at the time, or without that by
// the hooks. All bytes zero is an empty one. Not thread-safe, except for may_have().
class KnownMappings {
 public:
  [[nodiscard]] bool may_have(Range pages) const { return hull_.may_touch(pages); }

  // What is left of the mapping that has all of `pages`, or null.
  [[nodiscard]] const Mapping* find(Range pages) const {
    const Entry* entry = entries_.first(pages);
    return entry != nullptr && entry->key.contains(pages) ? &entry->mapping : nullptr;
  }

  void add(const Mapping& mapping) {
    forget(mapping.range);
    insert(mapping, mapping.range);
    hull_.add(mapping.range);
  }

  void forget(Range pages) {
    while (Entry* entry = entries_.first(pages)) {
      const Mapping old = entry->mapping;
      entries_.remove(*entry);
      spares_.give_back(entry);
      insert(old, old.range.before(pages));
      insert(old, old.range.after(pages));
      if (entries_.first() == nullptr) hull_.clear();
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
  Hull hull_;
};

}  // namespace pinwatch::notifier
