#pragma once

#include <atomic>

#include "base/range.h"

namespace pinwatch {

// The smallest range around all that were added. One thread at a time changes it, and any thread
// reads it without a lock. All bytes zero is an empty one.
class Hull {
 public:
  void add(Range range) {
    if (~range.start > inverted_start_.load()) inverted_start_.store(~range.start);
    if (range.end > end_.load()) end_.store(range.end);
  }
  void clear() {
    inverted_start_.store(0, std::memory_order_relaxed);
    end_.store(0, std::memory_order_relaxed);
  }

  // False only if nothing that was added overlaps `range` or lies beside it.
  [[nodiscard]] bool may_touch(Range range) const {
    return range.start <= end_.load() && range.end >= ~inverted_start_.load();
  }

 private:
  std::atomic<uintptr_t> inverted_start_{0};
  std::atomic<uintptr_t> end_{0};
};

}  // namespace pinwatch
