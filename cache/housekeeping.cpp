// What a cache does apart from its acquires: for the worker thread, the pin budget, fork, and the
// calls that fence, flush and close it.
#include "cache/cache.h"
#include "runtime/fork_pins.h"
#include "runtime/pin_budget.h"

namespace pinwatch::cache {
namespace {

constexpr size_t kAll = Reclaimer::kAll;

// Whether the program would have each of its pages pinned without a cache too. A slot does not show
// which bytes were asked for.
bool is_pinned_as_asked(const Region& region) {
  return region.is_taken.load() || region.owners != 0 ||
         (!region.is_wider_than_leased && region.has_counted_lease());
}

}  // namespace

sys::Nanos Cache::run() {
  register_for_barriers();
  const sys::Nanos next_unparking = unpark_keys();
  CacheGuard guard(lock_);
  const sys::Nanos now = sys::now();
  if (ledger_.total().gpu_bytes != 0 && !planner_.may_keep_gpu_memory()) {
    reclaimer_.evict({.gpu_bytes = SIZE_MAX});
  }
  if (fork_pins::is_forking() && !has_manual_progress()) unpin_for_fork(guard);
  if (now >= next_idle_check_) retire_expired(now);
  const sys::Nanos next_reclaim = reclaimer_.run(guard, now);
  return std::min({next_idle_check_, next_reclaim, next_unparking});
}

// Returns when it is due again. After a request, make_progress() wakes the worker thread.
sys::Nanos Cache::unpark_keys() {
  sys::Nanos next = sys::kNever;
  domains_.for_each_present([&](FreshKeys& keys) {
    if (!has_manual_progress()) {
      keys.unpark_due();
    } else if (keys.due_at() <= sys::now()) {
      return domains_.progress.request();
    }
    next = std::min(next, keys.due_at());
  });
  return next;
}

int Cache::make_progress() {
  if (!domains_.progress.take_request()) return 0;
  CacheGuard guard(lock_);
  int error = reclaimer_.reclaim(guard, Urgency::kIfCheap, kAll);
  guard.unlock();
  domains_.for_each_present([&](FreshKeys& keys) {
    error = std::min(error, keys.unpark_due());
    if (keys.due_at() != sys::kNever) worker::wake(*this);
  });
  return error;
}

// Under a finite limit, another process of the same user may be waiting for the locked memory.
bool Cache::expires(const Region& region) const {
  return setup_.idle_time != sys::kNever && region.kind != PINWATCH_KIND_UNCACHED &&
         (region.is_remote() || (setup_.pins_expire && region.pins_host_memory()));
}

// A region counts as idle from the first check that finds it unused since the one before. The
// checks of all caches fall on the same moments, and scan the slots only after a use, so that many
// idle caches cost little more than one.
void Cache::retire_expired(sys::Nanos now) {
  lru_.advance_clock();
  const auto last_use = [&](const Region& region) {
    return leases_.is_leased(region) ? 0 : region.last_used.load(std::memory_order_relaxed);
  };
  bool has_scanned = false;
  bool any_stays = false;
  index_.for_each(Range::everything(), [&](Region& region) {
    if (!expires(region)) return;
    const bool may_be_in_use =
        leases_.in_slot(region) || last_use(region) != region.last_used_when_checked;
    if (may_be_in_use && !has_scanned) has_scanned = reclaimer_.scan_all_slots();
    const uint64_t used = last_use(region);
    if (std::exchange(region.last_used_when_checked, used) != used || used == 0) {
      region.idle_since = now;
    }
    any_stays |= now - region.idle_since < setup_.idle_time || !reclaimer_.evict(region);
  });
  const sys::Nanos period = setup_.idle_time / 8;
  next_idle_check_ = any_stays ? now - now % period + period : sys::kNever;
}

size_t Cache::idle_bytes_in_budget() const {
  return setup_.shares_budget ? ledger_.idle_bytes() : 0;
}

void Cache::retire_for_budget() {
  const std::lock_guard guard(lock_);
  reclaimer_.evict_for_budget();
}

// False if the cache has no such memory.
bool Cache::retire_idle(size_t bytes, bool on_gpu) {
  if (on_gpu && !setup_.caches_gpu_memory) return false;
  if (on_gpu) notifier::gpu::check(Range::everything());
  notifier::wait_for_events();
  const std::lock_guard guard(lock_);
  reclaimer_.evict(on_gpu ? Amount{.gpu_bytes = bytes} : Amount{1, bytes});
  return true;
}

void Cache::evict_idle(size_t bytes, bool on_gpu) {
  if (!retire_idle(bytes, on_gpu)) return;
  CacheGuard guard(lock_);
  reclaimer_.reclaim(guard, Urgency::kNow, kAll);
  reclaimer_.wait_for_batches(guard);
}

// A ring needs no lock of its owner's.
bool Cache::has_only_rings() {
  const Domains::Use use(domains_, PINWATCH_ALL_DOMAINS);
  return domains_.all_of(use.got(), [](const Device& device) { return device.takes_no_lock; });
}

bool Cache::accepts_this_thread() {
  return !has_manual_progress() || (domains_.progress.is_owner() && has_only_rings());
}

// The worker thread's round finds what no lease holds, and requests its deregistration.
void Cache::request_eviction(size_t bytes, bool on_gpu) {
  if (!retire_idle(bytes, on_gpu)) return;
  worker::wait_for_a_round(Reclaimer::kCallbackTimeout, worker::IfHeldUp::kWait);
  CacheGuard guard(lock_);
  if (domains_.progress.is_polled() && !domains_.progress.is_owner()) {
    reclaimer_.wait_for_progress(guard);
  }
}

void Cache::evict_reserves() {
  domains_.for_each_present([](FreshKeys& keys) { keys.unpark_some(); });
}

// runtime/fork_pins.h has the reasons. A leased region stays, so that a pool goes on serving the
// transfers inside it.
void Cache::unpin_for_fork(CacheGuard& guard) {
  reclaimer_.scan_all_slots();
  ledger_.for_each(Stage::kReleased, Stage::kIdle, [&](Region& region) {
    if (region.pins_private_pages() && !leases_.in_slot(region) && reclaimer_.evict(region)) {
      unpinned_for_fork_at_ = sys::now();
    }
  });
  reclaimer_.reclaim(guard, Urgency::kNow, kAll);
  reclaimer_.wait_for_batches(guard);
}

bool Cache::finish_unpinning_for_fork() {
  const Domains::Use use(domains_, PINWATCH_ALL_DOMAINS);
  const bool leases_are_in_use = !background_.may_hold_freed_memory();
  CacheGuard guard(lock_);
  // Fastbins are not the only lock-free lists, so unpinning is better than turning them off. A ring
  // with a single issuer may accept this thread.
  if (has_only_rings()) {
    reclaimer_.wait_for_batches(guard);  // the worker may be trying just now
    unpin_for_fork(guard);
  }
  bool is_clear = sys::now() - unpinned_for_fork_at_ > kLateUnpinning ||
                  domains_.all_of(use.got(), [](const Device& one) { return !one.unpins_late; });
  ledger_.for_each(Stage::kLeased, Stage::kRefused, [&](const Region& region) {
    is_clear &= !region.pins_private_pages() || (leases_are_in_use && is_pinned_as_asked(region));
  });
  return is_clear;
}

int Cache::fence() {
  if (setup_.caches_gpu_memory) notifier::gpu::check(Range::everything());
  notifier::wait_for_events();
  CacheGuard guard(lock_);
  // Nothing tells us whether their memory is gone, and their keys must not outlive it.
  if (std::exchange(has_unwatched_remote_keys_, false)) {
    reclaimer_.scan_all_slots();
    index_.for_each(Range::everything(), [&](Region& region) {
      if (region.lifetime != Lifetime::kUntilUnmapped || !region.is_remote()) return;
      const bool is_leased = leases_.is_leased(region);
      has_unwatched_remote_keys_ |= is_leased;
      if (!is_leased) reclaimer_.evict(region);
    });
  }
  {
    // A hook may be between marking a region and pushing it on the stack.
    notifier::EventLock events;
    const std::lock_guard wait_for_it(events);
  }
  if (domains_.is_in_deregister()) {
    worker::wake(*this);
    return -EDEADLK;
  }
  int error = deregister_all_retired(guard, Urgency::kExact);
  guard.unlock();
  domains_.for_each_present(
      [&](FreshKeys& keys) { error = std::min(error, keys.retry_refused()); });
  return error;
}

int Cache::retry_deregistrations() {
  CacheGuard guard(lock_);
  return counts_.failed_deregistrations != 0 ? deregister_all_retired(guard, Urgency::kNow) : 0;
}

int Cache::deregister_all_retired(CacheGuard& guard, Urgency urgency) {
  reclaimer_.wait_for_batches(guard, sys::kNever);
  const int error = reclaimer_.reclaim(guard, urgency, kAll);
  reclaimer_.wait_for_batches(guard, sys::kNever);
  return error != 0 ? error : reclaimer_.pending_error();
}

int Cache::flush() {
  {
    const std::lock_guard guard(lock_);
    index_.for_each(Range::everything(), [&](Region& region) {
      if (!region.is_owned()) reclaimer_.retire(region);
    });
  }
  int error = fence();
  notifier::give_up_unwatched_mappings();
  if (error != 0) return error;
  domains_.for_each_present([&](FreshKeys& keys) { error = std::min(error, keys.unpark_all()); });
  return error;
}

int Cache::close() {
  const NoCancellation no_cancellation;
  background_.cancel_all();
  {
    const std::lock_guard guard(lock_);
    reclaimer_.scan_all_slots();
    bool is_leased = false;
    ledger_.for_each(Stage::kLeased, Stage::kRefused,
                     [&](const Region& region) { is_leased |= leases_.is_leased(region); });
    if (is_leased) return -EBUSY;
  }
  if (const int error = flush()) return error;
  worker::remove(*this);
  background_.close();
  domains_.progress.close();
  leases_.close();
  // The flush has left no key that a backend could refuse.
  for_each_domain(domains_.present(), [&](size_t domain) { domains_.end_removal(domain); });
  arena_.unmap_all();
  return 0;
}

void Cache::add_to(trace::Totals& totals) {
  if (const size_t domains = count_of(open_domains()); domains > 1) totals.domains += domains;
  totals.requests += background_.unfinished();
  const std::lock_guard guard(lock_);
  totals.hits += counts_.hits + leases_.hits();
  totals.misses += counts_.misses;
  totals.regions += ledger_.total().regions;
  totals.bytes += ledger_.total().bytes + ledger_.total().gpu_bytes;
}

pinwatch_stats Cache::stats() {
  notifier::wait_for_events();
  const std::lock_guard guard(lock_);
  reclaimer_.unindex_invalid();
  reclaimer_.scan_all_slots();
  pinwatch_stats stats = counts_;
  stats.hits += leases_.hits();
  stats.invalidations = reclaimer_.invalidations();
  stats.regions = ledger_.total().regions;
  stats.pinned_bytes = ledger_.total().bytes;
  stats.idle_pinned_bytes = ledger_.idle_bytes();
  stats.gpu_bytes = ledger_.total().gpu_bytes;
  domains_.for_each_present([&](FreshKeys& keys) { keys.add_to(stats); });
  stats.max_regions = ledger_.limits().regions;
  stats.max_pinned_bytes = setup_.max_pinned_bytes;
  stats.max_gpu_bytes = setup_.max_gpu_bytes;
  return stats;
}

}  // namespace pinwatch::cache
