#pragma once

#include <mutex>

#include "base/containers/handoff_stack.h"
#include "base/lock.h"
#include "cache/domains/domains.h"
#include "cache/index.h"
#include "cache/leases/leases.h"
#include "cache/reclaim/ledger.h"
#include "runtime/worker.h"

namespace pinwatch::cache {

using CacheLock = Lock<LockRank::kCache>;
using CacheGuard = std::unique_lock<CacheLock>;

// What a cache knows of its regions, which it shares with its Reclaimer.
class Records {
 protected:
  friend class Reclaimer;

  explicit Records(const Setup& setup) : ledger_(setup, lru_) {}

  // A hit reads these three.
  RegionIndex index_;
  Leases leases_{arena_};
  EvictionOrder lru_;

  // No hook and no event source takes this lock, and it is never held around a backend's callback
  // or an allocation.
  alignas(64) CacheLock lock_;
  Arena arena_;
  Pool<Region> pool_{};
  Ledger ledger_;
  pinwatch_stats counts_{};
};

// How much a caller of Reclaimer::reclaim() lets it spend.
enum class Urgency : uint8_t {
  kIfCheap,  // a miss or a release: the worker thread does what is costly and can wait
  kNow,
  kExact,  // a fence: it also waits for hits that are only checking a retired region
};

// Takes regions out of use, decides when to scan the lease slots, and deregisters the regions that
// no lease holds. All but the first two functions need the cache's lock, and those that are given a
// guard may let go of it meanwhile.
class Reclaimer {
 public:
  // A callback on another thread may be waiting for a lock that our caller holds.
  static constexpr sys::Nanos kCallbackTimeout = 200 * sys::kMillisecond;
  static constexpr size_t kAll = SIZE_MAX;

  Reclaimer(const Setup& setup, Records& records, Domains& domains, worker::Task& task)
      : setup_(setup), records_(records), domains_(domains), task_(task) {}

  // The region's watch has just become invalid. This is safe under the registry's lock.
  void note_invalid(Region& region);
  [[nodiscard]] uint64_t invalidations() const { return invalidations_.load(); }

  // Each returns whether it has made a valid region invalid. That stays indexed until the next
  // unindex_invalid(), so they can be called during a walk of the index or of the ledger.
  bool retire(Region& region);
  bool evict(Region& region);
  bool retire_covered_by(const Region& cover);
  void unindex_invalid();
  // Also if a hook has invalidated it, and has not yet said so.
  void unindex_now(Region& region);
  // The last counted lease on a region has ended.
  void note_release(CacheGuard& guard, Region& region);

  // These retire the least recently used regions that no lease holds.
  bool evict(Amount amount, Urgency urgency = Urgency::kNow);
  void evict_for_budget();
  // Finds the regions that are in lease slots. False if it has left that to a later call.
  bool scan_all_slots(Urgency urgency = Urgency::kNow, Leases::Scan scan = Leases::Scan::kPlain);

  // Evicts what is over the limits, and deregisters the retired regions that no lease holds, and
  // `retries` of those that a backend has refused. Returns the last error of a backend.
  int reclaim(CacheGuard& guard, Urgency urgency = Urgency::kNow, size_t retries = 0,
              const Region* incoming = nullptr);
  // Before a registration that the ledger has been charged for. Returns whether it has evicted.
  bool make_room(CacheGuard& guard, const Region& incoming);
  // The worker thread's part. Returns when that is due again.
  sys::Nanos run(CacheGuard& guard, sys::Nanos now);

  // Waits for the deregistrations that other threads have already begun.
  void wait_for_batches(CacheGuard& guard, sys::Nanos timeout = kCallbackTimeout);
  // Waits briefly until the cache's owner has deregistered what no lease holds.
  void wait_for_progress(CacheGuard& guard);
  // The last error, while any region waits for another try.
  [[nodiscard]] int pending_error() const { return ledger_.has(Stage::kRefused) ? last_error_ : 0; }

  // huge_pages.cpp. Call it after the region has got its keys for these domains.
  void count_huge_pages(Region& region, DomainSet set);

 private:
  // The regions that one thread deregisters in one go.
  struct Batch {
    List<Region, &Region::link_in_batch> regions;
    uint64_t number = 0;
    ListLink<Batch> link;
  };

  // Where a scan is costly, several calls share one. Both numbers are in slots.
  struct Price {
    size_t cost = 0;
    size_t credit = 0;
    bool is_due(Urgency urgency);
  };

  [[nodiscard]] bool exceeds(Stage stage, Amount most) const {
    return !ledger_.amount_in(stage).beyond(most).empty();
  }
  [[nodiscard]] bool shares_exceeded_budget() const;
  void sort_retired(Region& region);
  void enforce_pin_budget(CacheGuard& guard);
  bool pass_barrier(Urgency urgency);
  bool find_unleased(Urgency urgency);
  Region* oldest_idle(uint64_t now, Amount wanted);
  bool keep_to_limits(Urgency urgency, const Region* incoming);
  void keep_to_budget(CacheGuard& guard);
  bool leaves_it_to_the_owner(size_t retries);
  int deregister(CacheGuard& guard, size_t retries);
  int drop_keys(Region& region, DomainSet& dropped);

  // huge_pages.cpp
  void pay_for_huge_page(Region& region, Range huge_page);
  void pass_huge_pages_on(Region& payer);

  // Hooks write these two.
  alignas(64) HandoffStack<Region> invalid_;
  std::atomic<uint64_t> invalidations_{0};

  alignas(64) const Setup& setup_;
  Records& records_;
  Ledger& ledger_ = records_.ledger_;
  Leases& leases_ = records_.leases_;
  Domains& domains_;
  worker::Task& task_;

  Price of_all_slots_;
  Price of_new_slots_;
  bool leases_exceed_limit_ = false;  // as of the last scan that was not put off
  sys::Nanos next_scan_ = 0;          // by the worker
  size_t pause_ = 0;  // in nanoseconds, for the scans since the worker began its last

  List<Batch, &Batch::link> batches_;  // in the order of their numbers
  Condition batch_done_;
  uint64_t batches_begun_ = 0;
  unsigned slow_batches_ = 0;  // the latest that were timed, if all of them were slow
  int last_error_ = 0;
  sys::Nanos retry_delay_ = 0;
  sys::Nanos next_retry_ = sys::kNever;
};

}  // namespace pinwatch::cache
