#pragma once

#include "base/containers/range_set.h"

namespace pinwatch::notifier::whole_mappings {

// What is registered with our userfaultfd. That is more than the watched pages: registering a part
// of a mapping would split it, so the whole is registered.
//
// A raw call can make this record wrong for a while. So it only decides what hooks do to save time
// or to keep mappings whole, and no watch is trusted because of it. The registry's lock guards it.
class RegisteredMappings {
 public:
  // Takes no lock. False only if no registered page overlaps `pages` or lies beside them.
  [[nodiscard]] bool may_touch(Range pages) const { return all_.may_touch(pages); }

  [[nodiscard]] const RangeSet& all() const { return all_; }
  // The private, anonymous and writable ones, which the kernel merges with a neighbour of their
  // kind.
  [[nodiscard]] const RangeSet& anonymous() const { return anonymous_; }

  // Pages whose last watch has gone, and whose mappings the worker thread is to unregister.
  RangeSet& unneeded() { return unneeded_; }

  void add(Range pages, bool anonymous) {
    all_.add(pages);
    if (anonymous) anonymous_.add(pages);
  }

  void remove(Range pages) {
    all_.remove(pages);
    anonymous_.remove(pages);
  }

 private:
  RangeSet all_;
  RangeSet anonymous_;
  RangeSet unneeded_;
};

[[gnu::visibility("hidden")]] extern ForkWiped<RegisteredMappings> record;

}  // namespace pinwatch::notifier::whole_mappings
