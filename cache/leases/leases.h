// A hit stores the region in a slot and then reads the region's state. A reclaimer marks the region
// invalid, runs a membarrier and then reads the slots. So one of them sees the other, and only the
// reclaimer pays for it.
//
// Such a scan takes as long as there are slots, so most regions are reclaimed without one. Each
// barrier advances the epoch, which sends the next hit on each region off the fast path, and that
// hit marks the region. A region that no scan has found, and that has no mark, is in no slot. One
// that has only a mark can be in none but the slots that were taken since the last scan.
#pragma once

#include "base/fences.h"
#include "base/function_ref.h"
#include "cache/leases/slots.h"
#include "cache/region.h"

namespace pinwatch::cache {

// Without membarrier, a slow-path flag makes each hit take a fence.
void check_for_membarrier();
// The kernel takes milliseconds for this in a process that has threads, so the worker calls it.
void register_for_barriers();
inline bool has_membarrier() { return !slow_path.has(SlowPathFlags::kNoMembarrier); }

// The leases on the regions of one cache. A hit's lease is in a slot of its thread. Any other, such
// as that of a miss, is counted in its region. Only the first three functions need no lock of the
// cache's.
class Leases {
 public:
  enum class Scan : uint8_t {
    kPlain,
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

  // Both find the regions that are in slots, for in_slot(), and return their cost in slots. The
  // release of a retired one will wake the worker. After the second, a region that was invalid
  // before it is in no slot unless in_slot() says so.
  size_t scan_all_slots(Scan how, FunctionRef<void(Region&)> found);
  size_t scan_new_slots_behind_barrier(Scan how);
  // Whether a barrier would interrupt no other thread, because only this one takes slots.
  static bool barrier_is_free();
  // A release may not see such a request until the next barrier.
  [[nodiscard]] bool has_requested_wake_up() const { return has_requested_wake_up_; }

  // Whether the last scan of all slots, or any scan since, has found the region.
  [[nodiscard]] bool in_slot(const Region& region) const {
    return region.seen_in_slot == full_scans_;
  }
  [[nodiscard]] bool is_leased(const Region& region) const {
    return region.has_counted_lease() || in_slot(region);
  }
  // For a region that is invalid already.
  [[nodiscard]] bool may_be_in_slot(const Region& region) const {
    return in_slot(region) || region.leased_since_scan.load() == scans_.load();
  }

 private:
  Region* note(Slot& slot, Scan how, const Region* previous);
  size_t visit_slots(Scan how, bool all, FunctionRef<void(Region&)> found);

  alignas(64) size_t counter_ = 0;  // an index into ThreadSlots::hits
  std::atomic<uint64_t> scans_{1};  // a barrier's addition pairs with mark(), through the epoch
  alignas(64) const Arena& regions_;
  uint64_t hits_at_open_ = 0;
  uint64_t full_scans_ = 1;
  bool has_requested_wake_up_ = false;
};

}  // namespace pinwatch::cache
