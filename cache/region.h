#pragma once

#include <pinwatch/pinwatch.h>

#include "base/checks.h"
#include "base/sys.h"
#include "cache/rights.h"
#include "notifier/watch.h"
#include "runtime/pin_budget.h"
#include "runtime/slow_path.h"

namespace pinwatch::cache {

class Cache;
struct ByAddress;
struct ByAge;

struct Request {
  Range bytes;
  uint32_t asked = 0;   // the rights as the caller gave them
  uint32_t access = 0;  // those, and the rights that they imply
  uint64_t flags = 0;
  void* argument = nullptr;
};

// With the watch's state before it and the keys after it, this is the one cache line that a hit
// reads.
struct HitFields {
  // The slow-path word when the region got its LRU stamp, if no flag was raised then.
  hot::Word flags_seen{SlowPathFlags::kNeverSeen};  // stamp() pairs with the fast path
  uintptr_t end = 0;
  std::atomic<uint32_t> optional_rights{0};  // relaxed
};

// One registration. Its memory stays a Region of the same cache until that is closed, so a hit may
// look at one that has been recycled. Its state shows that, so a hit reads the state before any
// other member.
class Region final : public notifier::Watch,
                     public HitFields,
                     public pinwatch_region,
                     public IntervalNode<ByAddress>,
                     public IntervalNode<ByAge> {
 public:
  enum class Stage : uint8_t {
    kPrivate,  // one thread's: being built, or uncached
    kIndexed,  // can be found, though it may be invalid by now
    kRetired,  // cannot be found, and waits for its leases to end
  };

  Region() : pinwatch_region{} {}

  void set_cache(Cache& cache) { set_owner(&cache); }
  [[nodiscard]] Cache* cache() const { return static_cast<Cache*>(owner()); }

  bool leave_budget_if_above(size_t bytes) {
    if (budget != Budget::kUsed || !pin_budget::retire_if_above(bytes, pinned_bytes())) {
      return false;
    }
    budget = Budget::kRetired;
    return true;
  }
  void leave_budget() { leave_budget_if_above(0); }

  void note_unpinned() {
    leave_budget();
    if (std::exchange(budget, Budget::kNone) != Budget::kNone) {
      pin_budget::retired -= pinned_bytes();
    }
  }

  bool publish_for_hits() {
    flags_seen.store(SlowPathFlags::kNeverSeen, std::memory_order_relaxed);
    end = extent().end;
    optional_rights.store(access & PINWATCH_LOCAL_WRITE, std::memory_order_relaxed);
    return publish(access);
  }

  // Whether it is valid, needs no revalidation and serves the request, which is not checked yet.
  [[nodiscard, gnu::always_inline]] bool ready_for(uintptr_t start, size_t bytes,
                                                   uint32_t asked) const {
    return usable_with(asked | optional_rights.load(std::memory_order_relaxed)) &&
           start >= address_of(address) && start + bytes > start && start + bytes <= end;
  }

  // The same, if other pages of it need revalidation.
  [[nodiscard]] bool ready_in_part_for(uintptr_t start, size_t bytes, uint32_t asked) const {
    const Range part{start, start + bytes};
    return valid() && !part.empty() && extent().contains(part) &&
           usable_in(part, asked | optional_rights.load(std::memory_order_relaxed));
  }

  [[nodiscard]] bool serves(Range bytes, uint32_t asked) const {
    return extent().contains(bytes) && rights::serve(access, asked);
  }

  [[nodiscard]] bool matches(const Request& request) const {
    return valid() && serves(request.bytes, request.access);
  }
  [[nodiscard]] bool has_counted_lease() const {
    return counted_leases.load(std::memory_order_relaxed) != 0;
  }
  [[nodiscard]] Range extent() const { return Range::clamped(address_of(address), length); }
  [[nodiscard]] size_t pinned_bytes() const { return on_demand ? 0 : extent().pages().size(); }
  [[nodiscard]] bool is_remote() const { return (access & rights::kRemote) != 0; }

  [[nodiscard]] trace::Registration for_the_trace() const {
    return {.range = extent(),
            .lkey = lkey,
            .rkey = rkey,
            .kind = on_demand ? trace::Kind::kOdp : trace::Kind::kPinned};
  }

  std::atomic<uint64_t> last_used{0};  // relaxed; on the cache's clock
  // Leases that have no slot. It changes under the cache's lock, and only the trace reads it
  // without.
  std::atomic<size_t> counted_leases{0};  // relaxed
  // The latest scan after which a hit has taken a slot for it. Reuse of the region keeps it.
  std::atomic<uint64_t> leased_since_scan{0};  // Leases::mark() pairs with may_be_in_slot()
  Region* next_in_stack = nullptr;

  // The rest is under the cache's lock.
  Stage stage = Stage::kPrivate;
  bool on_demand = false;
  bool unwatched = false;  // on demand, and no source would see it unmapped
  bool covers = false;     // on demand, and meant to outlive its memory
  bool set_aside = false;  // see EvictionOrder
  bool transient = false;  // it goes with its leases, and so counts against no limit
  enum class Budget : uint8_t { kNone, kUsed, kRetired };
  Budget budget = Budget::kNone;  // which count of pin_budget.h has its bytes
  size_t merge_credit = 0;        // see Cache::plan()
  uint64_t seen_in_slot = 0;      // see Leases::in_slot()
  uint64_t last_used_when_checked = 0;
  sys::Nanos idle_since = 0;
  ListLink<Region> link;

 private:
  bool changed(const notifier::Change& change, bool first) override;
  [[nodiscard]] trace::Registration describe() const override;
  [[nodiscard]] bool follows_protection() const override;
};

// What some regions count against a cache's limits.
struct Amount {
  size_t regions = 0;
  size_t bytes = 0;

  [[nodiscard]] bool empty() const { return regions == 0 && bytes == 0; }
  void add(const Region& region) { *this = {regions + 1, bytes + region.pinned_bytes()}; }
  void remove(const Region& region) {
    PINWATCH_ASSERT(regions != 0 && bytes >= region.pinned_bytes());
    *this = {regions - 1, bytes - region.pinned_bytes()};
  }
};

}  // namespace pinwatch::cache
