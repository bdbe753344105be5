#pragma once

#include <atomic>

#include "base/containers/range_set.h"
#include "notifier/change.h"
#include "notifier/known_mappings.h"

namespace pinwatch::notifier {

// What is registered with our userfaultfd. That is more than the watched pages: registering a part
// of a mapping would split it, so the whole is registered.
//
// A raw call can make this record wrong for a while. So it only decides what hooks do to save time
// or to keep mappings whole, and no watch is trusted because of any part but known(). The
// registry's lock guards it.
class RegisteredMappings {
 public:
  // Takes no lock. False only if no registered page overlaps `pages` or lies beside them.
  [[nodiscard]] bool may_touch(Range pages) const {
    return pages.start <= end_.load(std::memory_order_relaxed) &&
           pages.end >= ~inverted_start_.load(std::memory_order_relaxed);
  }

  [[nodiscard]] const RangeSet& all() const { return all_; }
  // The private, anonymous and writable ones, which the kernel merges with a neighbour of their
  // kind.
  [[nodiscard]] const RangeSet& anonymous() const { return anonymous_; }

  // Unlike the rest, this is exact once the source's events have been applied.
  KnownMappings& known() { return known_; }
  // Pages whose last watch has gone, and whose mappings the worker thread is to unregister.
  RangeSet& unneeded() { return unneeded_; }

  void add(Range pages, bool anonymous) {
    all_.add(pages);
    if (anonymous) anonymous_.add(pages);
    constexpr auto kRelaxed = std::memory_order_relaxed;
    inverted_start_.store(std::max(inverted_start_.load(kRelaxed), ~pages.start), kRelaxed);
    end_.store(std::max(end_.load(kRelaxed), pages.end), kRelaxed);
  }

  void remove(Range pages) {
    known_.forget(pages);
    all_.remove(pages);
    anonymous_.remove(pages);
    if (all_.overlaps(Range::everything())) return;
    inverted_start_.store(0, std::memory_order_relaxed);
    end_.store(0, std::memory_order_relaxed);
  }

  // A moved mapping stays registered. The kernel then reports its old place as unmapped.
  void apply_kernel_event(const Change& change) {
    if (change.cause == PINWATCH_UNMAPPED) remove(change.range);
    if (change.cause == PINWATCH_REQUESTED) known_.forget(change.range);  // events were lost
    if (change.cause != PINWATCH_MOVED) return;
    add(change.range.rebased(change.range.start, change.moved_to),
        anonymous_.overlaps(change.range));
  }

 private:
  RangeSet all_;
  RangeSet anonymous_;
  RangeSet unneeded_;
  KnownMappings known_;
  std::atomic<uintptr_t> inverted_start_{0};  // relaxed; inverted so that zero is empty
  std::atomic<uintptr_t> end_{0};             // relaxed
};

}  // namespace pinwatch::notifier
