#pragma once

#include <mutex>

#include "base/function_ref.h"
#include "base/lock.h"
#include "cache/region.h"

namespace pinwatch::cache {

using CacheLock = Lock<LockRank::kCache>;
using CacheGuard = std::unique_lock<CacheLock>;

// Holds retired regions until their leases have ended, deregisters them in batches, and keeps those
// whose deregistration failed for another try. Every function needs the cache's lock.
class Reclaimer {
 public:
  using Regions = List<Region, &Region::link>;

  // The regions that one thread deregisters in one go.
  struct Batch {
    Regions regions;
    uint64_t number = 0;
    pthread_t thread = pthread_self();
    ListLink<Batch> link;
  };

  void add_retired(Region& region) {
    PINWATCH_ASSERT(region.stage == Region::Stage::kRetired && !region.has_counted_lease());
    retired_.append(region);
  }
  [[nodiscard]] bool has_retired() const { return !retired_.empty(); }
  // The regions in batches that still count against the cache's limits.
  [[nodiscard]] Amount leaving() const { return leaving_; }
  // The last error, while any region waits for another try.
  [[nodiscard]] int pending_error() const { return failed_.empty() ? 0 : last_error_; }

  void add_to(Batch& batch, Region& region);
  void take_retired(Batch& batch, FunctionRef<bool(const Region&)> is_leased);
  void take_failed(Batch& batch, size_t most);

  // For each region of the batch, calls `deregister` without the lock, and then `done` with the
  // lock and the result. Returns the last error.
  int run(CacheGuard& guard, Batch& batch, FunctionRef<int(Region&)> deregister,
          FunctionRef<void(Region&, int)> done);

  // Waits for the deregistration batches that other threads have already started.
  void wait_for_batches(CacheGuard& guard, sys::Nanos timeout);

  // The delay between retries doubles from 0.1 s to 10 s. Call schedule_retry() after each attempt.
  [[nodiscard]] sys::Nanos next_retry() const { return next_retry_; }
  void schedule_retry(sys::Nanos now);

 private:
  Regions retired_;  // these have no counted lease, but may be in a slot
  Regions failed_;
  List<Batch, &Batch::link> batches_;
  Condition batch_done_;
  Amount leaving_;
  uint64_t batches_begun_ = 0;
  int last_error_ = 0;
  sys::Nanos retry_delay_ = 0;
  sys::Nanos next_retry_ = sys::kNever;
};

}  // namespace pinwatch::cache
