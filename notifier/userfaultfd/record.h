#pragma once

#include "base/containers/range_set.h"

namespace pinwatch::notifier::whole_mappings {

// What is registered with our userfaultfd. That is more than the watched pages: registering a part
// of a mapping would split it, so the whole is registered.
//
// A raw call can make this record wrong for a while. So it only decides what hooks do to save time
// or to keep mappings whole, and no watch is trusted because of it. The registry's lock guards it.
struct RegisteredMappings {
  RangeSet all;  // its may_touch() takes no lock
  // The private, anonymous and writable ones, which the kernel merges with a neighbour of their
  // kind.
  RangeSet anonymous;
  // Pages whose last watch has gone, and whose mappings the worker thread is to unregister.
  RangeSet unneeded;

  void add(Range pages, bool is_anonymous) {
    all.add(pages);
    if (is_anonymous) anonymous.add(pages);
  }

  void remove(Range pages) {
    all.remove(pages);
    anonymous.remove(pages);
  }
};

[[gnu::visibility("hidden")]] extern ForkWiped<RegisteredMappings> record;

}  // namespace pinwatch::notifier::whole_mappings
