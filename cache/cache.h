#pragma once

#include <pinwatch/pinwatch.h>

#include <array>
#include <atomic>
#include <mutex>

#include "base/arena.h"
#include "base/lock.h"
#include "base/radix_table.h"
#include "cache/fresh_keys.h"
#include "cache/janitor.h"
#include "cache/lease_slots.h"
#include "cache/region.h"
#include "cache/setup.h"
#include "notifier/notifier.h"
#include "notifier/process.h"

namespace pinwatch::cache {

struct Request {
  Range bytes;
  uint32_t asked = 0;
  uint32_t access = 0;  // with the implied rights
  uint64_t flags = 0;
  void* argument = nullptr;
};

// The work is split by stage: this file has the hit, then lookup.cpp, miss.cpp, covering.cpp and
// reclaim.cpp.
//
// Rules for its lock:
// 1. No hook and no reader takes it. They hand regions over through invalidated().
// 2. It is never held around a backend's callback or an allocation.
// 3. The registry's lock may be taken under it, never the other way round.
class Cache final : public janitor::Chore {
 public:
  // In zeroed memory only.
  explicit Cache(const Setup& setup);

  // The whole of the commonest hit, in which the thread's first slot is free. If it says no, that
  // slot may be left reserved, for try_any_slot() to clear: a call here would cost a stack frame.
  [[gnu::always_inline]] bool try_first_slot(uintptr_t start, size_t length, uint32_t access,
                                             pinwatch_lease& lease) {
    const SlotDirectory::Entry& entry = slot_directory.own_entry();
    if (!hot::equals(entry.thread, this_thread())) return false;
    ThreadSlots& thread = *entry.slots;
    Slot& slot = thread.slots[0];
    if (!slot.is_free()) return false;
    auto& region = static_cast<Region&>(*table_.find_or_blank(key_of(start, access)));
    slot.reserve(&region);
    if (!hot::equals(region.gate_seen, notifier::process.gate.word()) ||
        !region.ready_for(start, length, access)) {
      return false;
    }
    finish_hit(thread, slot, region, lease);
    return true;
  }

  // Any other hit that needs no probe, no fence and no lock. If it says no, acquire() decides.
  bool try_any_slot(uintptr_t start, size_t length, uint32_t access, pinwatch_lease& lease);

  int acquire(const Request& request, pinwatch_lease& lease);
  void release_counted(Region& region);

  // The region has just become invalid. Safe under the registry's lock.
  void invalidated(Region& region);

  int fence();
  // 0 if every deregistration so far has succeeded by now.
  int retry_deregistrations();
  int flush();
  // On success nothing refers to the cache any more, and its memory can go.
  int close();
  // The same for a cache that was never used.
  void abandon();
  pinwatch_stats stats();
  [[nodiscard]] bool follows_protection() const { return setup_.follows_protection; }
  [[nodiscard]] const Quarantine& quarantine() const { return keys_.quarantine(); }

  sys::Nanos tend() override;
  void shed(size_t bytes) override;
  void shed_reserves() override { keys_.unpark_some(); }
  size_t idle_bytes_in_budget() override;
  void retire_idle_bytes(size_t bytes) override;
  void add_to(janitor::Totals& totals) override;

 private:
  struct Amount {
    size_t regions = 0;
    size_t bytes = 0;

    [[nodiscard]] bool empty() const { return regions == 0 && bytes == 0; }
    void add(const Region& region) { *this = {regions + 1, bytes + region.pinned_bytes()}; }
    void remove(const Region& region) { *this = {regions - 1, bytes - region.pinned_bytes()}; }
  };

  using Regions = List<Region, &Region::link>;

  // Regions that one thread is deregistering, with the lock let go.
  struct Batch {
    Regions regions;
    uint64_t number = 0;
    pthread_t thread = pthread_self();
    ListLink<Batch> link;
  };

  enum class Scan : uint8_t {
    kPlain,
    kExact,   // waits for hits that are only checking a retired region
    kAskAll,  // has the end of every lease wake the janitor
  };

  struct Sweep {
    const Region* incoming = nullptr;  // make room for it
    size_t shed_bytes = 0;
    size_t retries = 0;  // how many failed deregistrations to try again
    Scan scan = Scan::kPlain;
  };

  // The clock steps at each miss, and a hit stamps its region once in a step, so that threads that
  // share a region do not share writes. Near a limit, a thread that is alone stamps every time.
  static constexpr uint64_t kClockStep = 1 << 24;

  // Each set of rights sees the pages at an offset of its own, about 16 GiB or more from any
  // other's.
  static uint32_t key_of(uintptr_t address, uint32_t access) {
    return static_cast<uint32_t>(address >> kUnitShift) + access * ((1U << 23) + 4);
  }
  static Range keys_of(Range bytes, uint32_t access) {
    return Range::clamped(key_of(bytes.start, access), bytes.units().size());
  }

  [[gnu::always_inline]] void finish_hit(ThreadSlots& thread, Slot& slot, const Region& region,
                                         pinwatch_lease& lease) const {
    slot.confirm();
    lease.region = &region;
    lease.opaque[0] = address_of(&slot);
    hot::increment(thread.hits[hits_.index()]);
  }

  // lookup.cpp
  bool hit_with_checks(const Request& request, pinwatch_lease& lease);
  bool hit_with_lock(const Request& request, pinwatch_lease& lease);
  void prefetch(const pinwatch_region& region, Range bytes);
  void enter_in_table(Region& region, const Request& request);
  void index(Region& region, const Request& request);
  void unindex(Region& region);
  void file_by_age(Region& region);
  void unfile(Region& region);
  uint64_t step_clock();
  void stamp(Region& region, uint64_t gate);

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
  Plan plan(const Request& request, size_t alignment);
  int build_widened(Region& region, const Request& request, Plan plan);
  int build_exact(Region& region, const Request& request);
  int build_uncached(Region& region, const Request& request);
  [[nodiscard]] bool can_page(const notifier::Survey& memory, uint32_t access) const;
  [[nodiscard]] bool is_on_a_disk(const notifier::Survey& memory) const;
  [[nodiscard]] bool may_keep_pinned(const notifier::Armed& armed) const;
  [[nodiscard]] bool prefers_paging(const notifier::Armed& armed) const;
  int register_as(pinwatch_kind kind, Region& region, const Request& request, Plan plan,
                  bool insist);
  void publish(std::unique_lock<Lock>& guard, Region& region, const Request& request);

  // covering.cpp
  int build_cover(Region& region, const Request& request);
  Range widen_cover(const notifier::Survey& memory, Range pages);

  // reclaim.cpp. All but the first and the last need the lock held.
  void hand_over(Region& region);
  bool retire(Region& region);
  bool retire_covered_by(const Region& cover);
  void retire_idle(sys::Nanos now);
  void collect();
  size_t scan_slots(Scan scan = Scan::kPlain);
  [[nodiscard]] bool in_slot(const Region& region) const { return region.seen_in_slot == scans_; }
  [[nodiscard]] Amount excess(Amount gone, const Region* incoming) const;
  bool evict(Amount amount, Scan scan = Scan::kPlain);
  void add_to(Batch& batch, Region& region);
  void take_unleased(Batch& batch, Scan scan);
  int sweep(std::unique_lock<Lock>& guard, const Sweep& how);
  int deregister(std::unique_lock<Lock>& guard, Batch& batch);
  void wait_for_batches(sys::Nanos patience);
  static void leave_budget(Region& region);
  void forget_registration(Region& region);
  [[nodiscard]] bool expires(const Region& region) const;
  void make_room(Region& incoming);

  // What a hit reads.
  RadixTable<pinwatch_region> table_;
  alignas(64) std::atomic<uint64_t> clock_{kClockStep};
  std::atomic<bool> near_limit_{false};
  HitCounter hits_;

  // What hooks write.
  alignas(64) std::atomic<Region*> invalid_{nullptr};
  std::atomic<uint64_t> invalidations_{0};

  alignas(64) const Setup setup_;
  FreshKeys keys_{setup_};
  std::atomic<bool> cannot_prefetch_{false};
  Lock lock_;
  Range heap_cover_;
  Range mappings_cover_;
  Arena arena_;
  Pool<Region> pool_{};
  IntervalTree<Region, ByAddress> by_address_;  // every indexed region
  IntervalTree<Region, ByAge> by_age_;          // those of them with no counted lease
  Regions retired_;                             // with no counted lease, but maybe in a slot
  Regions failed_;                              // the backend would not deregister them
  List<Batch, &Batch::link> batches_;
  Condition batch_done_;
  Amount registered_;  // includes what is about to be, and what is leaving
  Amount kept_;        // the same without the transient regions
  Amount leaving_;     // those of the kept ones that are in batches
  size_t bytes_by_age_ = 0;
  size_t counted_leases_ = 0;
  size_t expiring_regions_ = 0;
  size_t unwatched_remote_regions_ = 0;
  uint64_t batches_begun_ = 0;
  uint64_t scans_ = 0;
  bool needs_barrier_ = false;
  int last_failure_ = 0;
  sys::Nanos retry_delay_ = 0;
  sys::Nanos next_retry_ = sys::kNever;
  sys::Nanos next_idle_check_ = sys::kNever;
  pinwatch_stats counts_{};
};

}  // namespace pinwatch::cache
