// A hit stores the region in a slot and then reads the region's state. A reclaimer marks the region
// invalid, runs a membarrier and then reads the slots. So one of them sees the other, and only the
// reclaimer pays for it.
//
// Such a scan takes as long as there are slots, so most regions are reclaimed without one. Each
// scan advances the epoch, which sends the next hit on each region off the fast path, and that hit
// marks the region. A region that no look has found, and that has no mark, is in no slot. One that
// has only a mark can be in none but the slots that were taken since the last look.
#pragma once

#include "base/fences.h"
#include "cache/region.h"
#include "cache/leases/slots.h"

namespace pinwatch::cache {

// Asks for membarrier. Without it, a slow-path flag makes each hit take a fence.
void prepare_barrier();
inline bool has_membarrier() { return !slow_path.has(SlowPathFlags::kNoMembarrier); }

// The leases on the regions of one cache. A hit's lease is in a slot of its thread. Any other, such
// as that of a miss, is counted in its region. Only the first three functions need no lock of the
// cache's.
class Leases {
 public:
  enum class Scan : uint8_t {
    kPlain,
    kIfCheap,    // where the slots are many, several calls share one look at them
    kExact,      // waits for hits that are only checking a retired region
    kWakeOnAny,  // makes the release of any lease wake the worker
  };

  [[gnu::always_inline]] void finish_hit(ThreadSlots& thread, Slot& slot, const Region& region,
                                         pinwatch_lease& lease) const {
    slot.confirm();
    lease.region = &region;
    lease.opaque[0] = address_of(&slot);
    hot::increment(thread.hits[counter_]);
  }

  // Off the fast path, a hit calls it after it has read the slow-path word, and before it reads the
  // region's state.
  void mark(Region& region) const {
    const uint64_t scan = scans_.load();
    uint64_t before = region.leased_since_scan.load();
    while (before < scan && !region.leased_since_scan.compare_exchange_weak(before, scan)) {
    }
    fence_after_exchange();
  }

  // `regions` is the arena that the cache's regions come from.
  explicit Leases(const Arena& regions);
  void close() const;
  [[nodiscard]] uint64_t hits() const;
  [[nodiscard]] bool any() const;

  // These return whether it was the region's first counted lease, or its last.
  bool add_counted(Region& region);
  bool remove_counted(Region& region);

  // Finds the regions that are in slots, for in_slot(). Releasing a retired one will wake the
  // worker. It returns false if it has left that to a later call.
  bool look(Scan how = Scan::kPlain);
  // Does the same for the leases that are new since the last look, behind a barrier if
  // needs_barrier(). Afterwards a retired region is in no slot unless in_slot() says so.
  bool scan_new(Scan how);

  // Whether the last look at all slots, or any since, has found it.
  [[nodiscard]] bool in_slot(const Region& region) const { return region.seen_in_slot == looks_; }
  // Right after look(): of the regions that are indexed and have no counted lease.
  [[nodiscard]] size_t bytes_in_slots() const { return bytes_in_slots_; }
  [[nodiscard]] bool is_costly() const { return of_all_.cost > 4 * kCheapLook; }
  // What all looks so far have cost, in slots.
  [[nodiscard]] uint64_t work() const { return work_; }

  // For a region that is invalid already.
  [[nodiscard]] bool may_be_in_slot(const Region& region) const {
    return in_slot(region) || region.leased_since_scan.load() == scans_.load();
  }
  void note_retired(const Region& region) { needs_barrier_ |= may_be_in_slot(region); }
  [[nodiscard]] bool needs_barrier() const { return needs_barrier_; }

 private:
  // Looking at this many slots is a small part of a miss.
  static constexpr size_t kCheapLook = 256;

  // Lets several calls share one look, if that is costly. Both numbers are in slots.
  struct Price {
    size_t cost = 0;
    size_t credit = 0;
    bool is_due(Scan how);
  };

  void note(Slot& slot, Scan how, Region*& previous);
  size_t visit_slots(Scan how, bool all);

  alignas(64) size_t counter_ = 0;  // an index into ThreadSlots::hits
  std::atomic<uint64_t> scans_{1};  // scan_new() pairs with mark(), through the slow-path word
  alignas(64) const Arena& regions_;
  uint64_t hits_at_open_ = 0;
  uint64_t looks_ = 1;
  size_t bytes_in_slots_ = 0;
  uint64_t work_ = 0;
  Price of_all_;
  Price of_new_;
  size_t counted_ = 0;
  bool needs_barrier_ = false;  // a region was retired, or a wake-up was requested
  bool requested_wake_up_ = false;
};

}  // namespace pinwatch::cache
