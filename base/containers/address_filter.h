#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "base/range.h"

namespace pinwatch {

// Rules out most ranges that overlap none of those that were added. It counts the ranges in each
// block of addresses, and blocks that are kCounters apart share a counter, so its size is fixed.
// One thread at a time changes it, and any thread reads it without a lock.
template <size_t kBlockBytes, size_t kCounters>
class AddressFilter {
 public:
  void add(Range range) { count(range, 1); }
  // The range must have been added.
  void remove(Range range) { count(range, -1); }

  [[nodiscard]] bool may_overlap(Range range) const {
    for (Range blocks = blocks_of(range); !blocks.empty(); ++blocks.start) {
      if (counters_[blocks.start % kCounters].load(std::memory_order_relaxed) != 0) return true;
    }
    return false;
  }

 private:
  static Range blocks_of(Range range) {
    const size_t first = range.start / kBlockBytes;
    const size_t blocks = range.empty() ? 0 : (range.end - 1) / kBlockBytes + 1 - first;
    return {first, first + std::min(blocks, kCounters)};
  }

  void count(Range range, int change) {
    for (Range blocks = blocks_of(range); !blocks.empty(); ++blocks.start) {
      std::atomic<int64_t>& counter = counters_[blocks.start % kCounters];
      counter.store(counter.load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
    }
  }

  std::array<std::atomic<int64_t>, kCounters> counters_{};  // relaxed: the user orders them
};

}  // namespace pinwatch
