#pragma once

#include "base/handoff_stack.h"
#include "cache/client.h"
#include "cache/eviction.h"
#include "cache/fresh_keys.h"
#include "cache/index.h"
#include "cache/leases.h"
#include "cache/reclaimer.h"
#include "notifier/notifier.h"

namespace pinwatch::cache {

// Decides what to register and what to retire. Its index, LRU order, leases and reclaimer keep the
// records. Its functions are in lookup.cpp, miss.cpp, covering.cpp and retire.cpp.
//
// No hook and no event source takes its lock: they pass regions on through invalidated(). The lock
// is never held around a backend's callback or an allocation.
class Cache final : public ClientInterface {
 public:
  // It must be built in zeroed memory.
  explicit Cache(const Setup& setup) : setup_(setup) {}

  // The whole of the commonest hit, in which the thread's next slot is free. After a failure that
  // slot may still be reserved. try_any_slot() frees it, because a call here would cost a stack
  // frame.
  [[gnu::always_inline]] bool try_next_slot(uintptr_t start, size_t length, uint32_t access,
                                            pinwatch_lease& lease) {
    const SlotDirectory::Entry& entry = slot_directory.own_entry();
    if (!hot::equals(entry.thread, this_thread())) [[unlikely]] {
      return false;
    }
    ThreadSlots& thread = *entry.slots;
    if (!thread.step_to_free()) [[unlikely]] {
      return false;
    }
    Region& region = index_.candidate_or_blank(start, access);
    Slot& slot = thread.latest();
    slot.reserve(&region);
    if (!hot::equals(region.flags_seen, slow_path.word())) [[unlikely]] {
      if (!hot::equals(region.flags_seen, slow_path.word_with_events())) return false;
    }
    if (!region.ready_for(start, length, access)) [[unlikely]] {
      return false;
    }
    leases_.finish_hit(thread, slot, region, lease);
    return true;
  }

  // Any other hit that needs no probe, no fence and no lock. If it fails, acquire() decides.
  bool try_any_slot(uintptr_t start, size_t length, uint32_t access, pinwatch_lease& lease);
  int acquire(const Request& request, pinwatch_lease& lease);
  void release_counted(Region& region);

  // The region has just become invalid. This is safe under the registry's lock.
  void invalidated(Region& region);

  int fence();
  int flush();
  // After a success nothing refers to the cache any more, and its memory can be unmapped.
  int close();
  // Does the same for a cache that was never used.
  void abandon();
  pinwatch_stats stats();

  [[nodiscard]] const Setup& setup() const override { return setup_; }
  [[nodiscard]] const Quarantine& quarantine() const override { return keys_.quarantine(); }
  int retry_deregistrations() override;
  sys::Nanos run() override;
  void evict_idle(size_t bytes) override;
  void evict_reserves() override { keys_.unpark_some(); }
  size_t idle_bytes_in_budget() override;
  void retire_for_budget() override;
  void add_to(worker::Totals& totals) override;

 private:
  using Batch = Reclaimer::Batch;
  using Scan = Leases::Scan;

  // lookup.cpp
  bool hit_with_checks(const Request& request, pinwatch_lease& lease);
  bool hit_with_lock(const Request& request, pinwatch_lease& lease);
  template <class Check>
  bool hit_in_slot(Region* region, pinwatch_lease& lease, Check is_usable);
  void prefetch(const pinwatch_region& region, Range bytes);

  // miss.cpp
  struct Plan {
    Range pages;
    uint32_t access;
    size_t merge_credit = 0;
    bool operator==(const Plan& other) const {
      return pages == other.pages && access == other.access;
    }
  };
  int miss(const Request& request, pinwatch_lease& lease);
  Region* new_region(CacheGuard& guard);
  Plan plan(const Request& request, size_t alignment);
  int build_widened(Region& region, const Request& request, Plan plan);
  int build_exact(Region& region, const Request& request);
  int build_uncached(Region& region, const Request& request);
  [[nodiscard]] bool can_page(const notifier::MappingInfo& memory, uint32_t access) const;
  [[nodiscard]] notifier::Purpose purpose() const;
  [[nodiscard]] bool is_left_to_its_disk(const notifier::MappingInfo& memory,
                                         uint32_t access) const;
  [[nodiscard]] bool may_keep_pinned(const notifier::Armed& armed, uint32_t access) const;
  [[nodiscard]] trace::Reason why_not_kept(const notifier::Armed& armed, uint32_t access) const;
  [[nodiscard]] bool prefers_paging(const notifier::Armed& armed, uint32_t access) const;
  int register_as(pinwatch_kind kind, Region& region, const Request& request, Plan plan,
                  bool evicts_on_enomem);
  void publish(CacheGuard& guard, Region& region, const Request& request);

  // covering.cpp
  int build_cover(Region& region, const Request& request);
  Range widen_cover(const notifier::MappingInfo& memory, Range pages);

  // retire.cpp. All but make_room() need the lock, and the last two may let go of it.
  struct Reclaim {
    const Region* incoming = nullptr;  // make room for this one
    size_t evict_bytes = 0;
    size_t retries = 0;  // how many failed deregistrations to try again
    Scan scan = Scan::kPlain;
  };
  bool retire(Region& region);
  bool retire_covered_by(const Region& cover);
  void retire_idle(sys::Nanos now);
  void unindex_invalid();
  [[nodiscard]] Amount excess(Amount gone, const Region* incoming) const;
  Region* oldest_idle(uint64_t now, bool must_be_pinned);
  void evict_for_budget();
  bool evict(Amount amount, Scan scan = Scan::kPlain);
  bool take_unleased(Batch& batch, Scan scan);
  bool look_at_leases(Scan scan = Scan::kPlain);
  int reclaim(CacheGuard& guard, const Reclaim& how);
  int deregister(CacheGuard& guard, Batch& batch);
  void forget_registration(Region& region);
  [[nodiscard]] bool expires(const Region& region) const;
  void make_room(Region& incoming);
  void keep_to_budget(CacheGuard& guard);
  void enforce_budget(CacheGuard& guard, bool scans);

  // A hit reads these three.
  RegionIndex index_;
  Leases leases_{arena_};
  EvictionOrder lru_;

  // Hooks write these two.
  alignas(64) HandoffStack<Region> invalid_;
  std::atomic<uint64_t> invalidations_{0};  // relaxed

  alignas(64) const Setup setup_;
  FreshKeys keys_{setup_};
  std::atomic<bool> cannot_prefetch_{false};  // relaxed

  CacheLock lock_;
  Arena arena_;
  Pool<Region> pool_{};
  Reclaimer reclaimer_;
  Range heap_cover_;
  Range mappings_cover_;
  Amount registered_;  // includes the regions that are being registered or deregistered
  Amount kept_;        // the same, without the transient ones
  size_t expiring_regions_ = 0;
  size_t unwatched_remote_regions_ = 0;
  sys::Nanos next_idle_check_ = sys::kNever;
  sys::Nanos next_full_scan_ = 0;     // by the worker
  bool leases_exceed_limit_ = false;  // as of the last look that was not put off
  pinwatch_stats counts_{};
};

}  // namespace pinwatch::cache
