#pragma once

#include "base/containers/handoff_stack.h"
#include "cache/engines/background.h"
#include "cache/client.h"
#include "cache/domains/domains.h"
#include "cache/eviction.h"
#include "cache/index.h"
#include "cache/leases/leases.h"
#include "cache/reclaimer.h"
#include "notifier/gpu/gpu.h"
#include "notifier/notifier.h"

namespace pinwatch::cache {

// Decides what to register and what to retire. Its index, LRU order, leases and reclaimer keep the
// records. Its functions are in the files that are named below.
//
// No hook and no event source takes its lock: they pass regions on through invalidated(). The lock
// is never held around a backend's callback or an allocation.
class Cache final : public ClientInterface {
 public:
  // It must be built in zeroed memory.
  Cache(const Setup& setup, Devices& devices) : setup_(setup), domains_(setup_, devices) {}

  // The whole of the commonest hit, in which the thread's next slot is free. After a failure that
  // slot may still be reserved. try_any_slot() frees it, because a call here would cost a stack
  // frame. `take` checks the region as Region::ready_for() does.
  template <class Take>
  [[gnu::always_inline]] bool try_next_slot(uintptr_t start, uint32_t access, pinwatch_lease& lease,
                                            Take take) {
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
    if (!take(region)) [[unlikely]] {
      return false;
    }
    leases_.finish_hit(thread, slot, region, lease);
    return true;
  }

  // Any other hit that needs no probe, no fence and no lock. If it fails, acquire() decides.
  bool try_any_slot(uintptr_t start, size_t length, uint32_t access, DomainSet domains,
                    pinwatch_lease& lease);
  int acquire(Request request, pinwatch_lease& lease);
  void release_counted(Region& region);

  // multi.cpp
  int acquire(Request request, pinwatch_multi_lease& lease);
  int start(Request request, uint64_t cookie);
  bool read(pinwatch_completion& completion);
  int completion_descriptor() { return background_.descriptor(); }
  // Releases the pieces of a request that has failed, and deregisters those that it has made.
  void undo(std::unique_ptr<Pieces> pieces);

  // Makes the keys that a lease from reserve() or join() lacks. Any thread may call it.
  int complete(Request request, pinwatch_lease& lease);

  // membership.cpp
  int add_domain(const Device& device);
  int remove_domain(size_t domain);
  [[nodiscard]] DomainSet open_domains() const { return domains_.open(); }

  // Whether the request's region will be pinned, and uncached because it could go stale unseen.
  [[nodiscard]] bool stays_only_while_leased(const notifier::MappingInfo& memory,
                                             const Request& request) const;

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
  [[nodiscard]] const Device* first_device() const override {
    return (open_domains() & kFirstDomain) != 0 ? &domains_.device(0) : nullptr;
  }
  [[nodiscard]] const Quarantine& quarantine() const override {
    return domains_.keys(0).quarantine();
  }
  int retry_deregistrations() override;
  sys::Nanos run() override;
  // The preload closes its caches before their devices.
  [[nodiscard]] bool runs_during_exit() const override { return setup_.registers_as_asked; }
  void evict_idle(size_t bytes) override;
  void evict_idle_gpu_memory(size_t bytes) override;
  void evict_reserves() override;
  size_t idle_bytes_in_budget() override;
  void retire_for_budget() override;
  bool finish_unpinning_for_fork() override;
  void add_to(worker::Totals& totals) override;

 private:
  using Batch = Reclaimer::Batch;
  using Scan = Leases::Scan;
  using GpuMemory = notifier::gpu::Memory;

  // Another thread's callback may be waiting for a lock that our caller holds.
  static constexpr sys::Nanos kCallbackTimeout = 200 * sys::kMillisecond;

  // lookup.cpp
  static bool can_still_page(Region& region, Range bytes);
  static bool usable(Region& region, Range bytes);
  static bool usable_under_lock(Region& region, Range bytes);
  bool hit(const Request& request, pinwatch_lease& lease);
  bool hit_with_checks(Region* region, const Request& request, pinwatch_lease& lease);
  bool hit_with_lock(const Request& request, pinwatch_lease& lease);
  template <class Check>
  bool hit_in_slot(Region* region, pinwatch_lease& lease, Check is_usable);
  void lease_counted(Region& region, const Request& request, pinwatch_lease& lease);
  void prefetch(const Request& request, const pinwatch_lease& lease);

  // multi.cpp
  size_t chunk_bytes_for(const Request& request);
  int prepare(Job& job, size_t chunk_bytes);
  int deliver(Job& job, pinwatch_multi_lease& lease) const;
  int acquire_for(const Job& job, pinwatch_multi_lease& lease);

  // keys.cpp. Only join() needs the lock.
  struct Joinable {
    bool pinned = false;
    bool paged = false;
  };
  static bool is_adding_keys();
  [[nodiscard]] Joinable joinable_for(const Request& request) const;
  bool join(const Request& request, Joinable joinable, pinwatch_lease& lease);
  int reserve(const Request& request, pinwatch_lease& lease);
  int add_keys(Region& region, const Request& request);
  int make_keys(pinwatch_region& first, const Request& request, DomainSet set,
                bool evicts_on_enomem, pinwatch_key* keys, Region* unrecorded);
  static void trace_keys(const Region& region, const Request& request, DomainSet set);
  int drop_keys(Region& region, DomainSet& dropped);

  // membership.cpp
  void update_max_regions();
  void drop_keys_of(size_t domain);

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
  Region* new_region(CacheGuard& guard, const Request& request, const GpuMemory& gpu);
  Plan plan(const Request& request, size_t alignment, const GpuMemory& gpu);
  int build_on_host(Region& region, const Request& request, Plan aligned, Plan merged);
  int build_widened(Region& region, const Request& request, Plan plan);
  int build_exact(Region& region, const Request& request, Plan plan);
  int build_uncached(Region& region, const Request& request, Plan plan);
  static bool allows_paging(const notifier::MappingInfo& memory, uint32_t access);
  [[nodiscard]] bool can_page(const notifier::MappingInfo& memory, const Request& request,
                              uint32_t access) const;
  [[nodiscard]] notifier::Purpose purpose() const;
  [[nodiscard]] bool may_lose_pages_unseen(const notifier::MappingInfo& memory,
                                           uint32_t access) const;
  [[nodiscard]] bool may_keep_pinned(const notifier::Armed& armed, const Request& request,
                                     uint32_t access) const;
  [[nodiscard]] trace::Reason why_not_kept(const notifier::Armed& armed, uint32_t access) const;
  [[nodiscard]] bool prefers_paging(const notifier::Armed& armed, uint32_t access) const;
  int register_as(pinwatch_kind kind, Region& region, const Request& request, Plan plan,
                  bool evicts_on_enomem);
  void publish(CacheGuard& guard, Region& region, const Request& request);
  void add_to_index(Region& region);

  [[nodiscard]] bool exceeds_a_limit(const Region& region) const {
    return region.pinned_bytes() > setup_.max_pinned_bytes ||
           region.gpu_bytes() > setup_.max_gpu_bytes;
  }

  // gpu.cpp
  [[nodiscard]] GpuMemory find_gpu_memory(const Request& request) const;
  [[nodiscard]] bool may_keep_gpu_memory() const;
  [[nodiscard]] pinwatch_kind kind_for(const GpuMemory& gpu, const Request& request) const;
  int build_on_gpu(Region& region, const Request& request, const GpuMemory& gpu, Plan plan,
                   bool cacheable);
  int register_in(size_t domain, pinwatch_region& region, Descriptor& dmabuf);

  // huge_pages.cpp. These need the lock.
  void count_huge_pages(Region& region, DomainSet set);
  void pay_for_huge_page(Region& region, Range huge_page);
  void pass_huge_pages_on(Region& payer);

  // fork.cpp. It needs the lock, and lets go of it.
  void unpin_for_fork(CacheGuard& guard);

  // covering.cpp
  int build_cover(Region& region, const Request& request);
  Range widen_cover(const notifier::MappingInfo& memory, const Request& request);

  // retire.cpp. All but make_room() need the lock, and the last two may let go of it.
  struct Reclaim {
    const Region* incoming = nullptr;  // make room for this one
    Amount evict{};
    size_t retries = 0;  // how many failed deregistrations to try again
    Scan scan = Scan::kPlain;
  };
  bool retire(Region& region);
  bool retire_covered_by(const Region& cover);
  void retire_idle(sys::Nanos now);
  void unindex_invalid();
  [[nodiscard]] Amount excess(Amount gone, const Region* incoming) const;
  Region* oldest_idle(uint64_t now, Amount wanted);
  void evict_for_budget();
  bool evict(Amount amount, Scan scan = Scan::kPlain);
  bool take_unleased(Batch& batch, Scan scan);
  bool look_at_leases(Scan scan = Scan::kPlain);
  int reclaim(CacheGuard& guard, const Reclaim& how);
  int deregister(CacheGuard& guard, Batch& batch);
  [[nodiscard]] uint8_t pins_for(DomainSet domains) const;
  void count_in(Region& region);
  void count_pins(Region& region) { count_pins(region, region.huge_page_bytes); }
  void count_pins(Region& region, size_t huge_page_bytes);
  void forget_registration(Region& region);
  [[nodiscard]] bool expires(const Region& region) const;
  void make_room(Region& incoming);
  void keep_to_budget(CacheGuard& guard);
  void enforce_budget(CacheGuard& guard, bool scans);

  // A hit reads these three.
  RegionIndex index_;
  Leases leases_{arena_};
  EvictionOrder lru_;

  // Hooks write these three.
  alignas(64) HandoffStack<Region> invalid_;
  std::atomic<uint64_t> invalidations_{0};    // relaxed
  std::atomic<bool> lost_gpu_memory_{false};  // invalidated() pairs with run()

  alignas(64) const Setup setup_;
  Domains domains_;
  Lock<LockRank::kHandle> changing_domains_;
  // Whether a region may lack a request's keys, so that a miss must look for one to join.
  std::atomic<bool> may_lack_keys_{count_of(domains_.open()) > 1};  // relaxed
  std::atomic<bool> has_paged_{false};  // relaxed; it has had an ODP region
  Background background_{*this, setup_};

  CacheLock lock_;
  Arena arena_;
  Pool<Region> pool_{};
  Reclaimer reclaimer_;
  Condition keys_made_;
  List<Region, &Region::link_of_all> all_;  // those that `registered_` counts
  Range heap_cover_;
  Range mappings_cover_;
  size_t max_regions_ = domains_.max_regions();
  Amount registered_;  // includes the regions that are being registered or deregistered
  Amount kept_;        // the same, without the transient ones
  size_t expiring_regions_ = 0;
  size_t unwatched_remote_regions_ = 0;
  sys::Nanos next_idle_check_ = sys::kNever;
  sys::Nanos next_full_scan_ = 0;  // by the worker
  sys::Nanos unpinned_for_fork_at_ = 0;
  bool leases_exceed_limit_ = false;  // as of the last look that was not put off
  pinwatch_stats counts_{};
};

}  // namespace pinwatch::cache
