#pragma once

#include "base/containers/index.h"
#include "cache/region.h"

namespace pinwatch::cache {

// The LRU order of a cache's idle regions. Only stamp() may be called without the cache's lock.
//
// The order is approximate. The clock advances at each miss, and a hit stamps its region once
// between two misses, so that threads that share a region do not keep writing to it. All hits
// between two misses therefore count as equally recent, except when a single thread uses a cache
// near its limits.
class EvictionOrder {
 public:
  explicit EvictionOrder(uint64_t advances = 0) : clock_((advances + 1) * kClockStep) {}

  void add(Region& region) { by_age_.insert(region, region.last_used.load(kRelaxed)); }
  void remove(Region& region) { by_age_.remove(region); }

  void set_near_limit(bool is_near) { near_limit_.store(is_near, kRelaxed); }

  // Returns a stamp that is later than that of every earlier hit, and earlier than every later
  // one's.
  uint64_t advance_clock() {
    const uint64_t clock = clock_.load(kRelaxed) + kClockStep;
    clock_.store(clock, kRelaxed);
    slow_path.next_epoch();
    return clock + ticks_.load(kRelaxed) - 1;
  }

  // `flags` is the slow-path word from before this call.
  void stamp(Region& region, uint64_t flags, bool is_only_thread) {
    const bool every_time = near_limit_.load(kRelaxed) && is_only_thread;
    if (is_only_thread) ticks_.store(ticks_.load(kRelaxed) + 1, kRelaxed);
    const uint64_t now = clock_.load(kRelaxed) + ticks_.load(kRelaxed);
    if (region.last_used.load(kRelaxed) < now) region.last_used.store(now, kRelaxed);
    if (!every_time && SlowPathFlags::all_clear(flags)) {
      region.flags_seen.store(flags, std::memory_order_release);  // after Leases::mark()
    }
  }

  // A hit changes a region's stamp and not its position, so this first moves the regions that have
  // been used. It moves none twice after `now`, or a region in constant use would keep it busy.
  template <class Accept>
  Region* oldest(uint64_t now, Accept accept) {
    while (Region* region = by_age_.find_if(accept)) {
      const uint64_t position = Index<Region, ByAge>::number_of(*region);
      if (position > now || position == region->last_used.load(kRelaxed)) return region;
      by_age_.renumber(*region, region->last_used.load(kRelaxed));
    }
    return nullptr;
  }

 private:
  static constexpr uint64_t kClockStep = 2;  // so that a miss's stamp lies between those of hits
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  // The time is the sum of these two, which would take centuries to wrap.
  alignas(64) std::atomic<uint64_t> clock_{0};  // relaxed
  std::atomic<uint64_t> ticks_{0};       // relaxed; the stamps of a thread that is the only one
  std::atomic<bool> near_limit_{false};  // relaxed
  alignas(64) Index<Region, ByAge> by_age_;
};

}  // namespace pinwatch::cache
