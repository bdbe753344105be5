// Takes regions out of use, and deregisters them once no lease holds them.
#include <cerrno>

#include "cache/cache.h"
#include "runtime/fork_pins.h"
#include "trace/trace.h"

namespace pinwatch::cache {
namespace {

using Stage = Region::Stage;

constexpr sys::Nanos kPausePerSlot = 128;

size_t beyond(size_t value, size_t limit) { return value - std::min(value, limit); }

}  // namespace

void Cache::invalidated(Region& region) {
  invalidations_.fetch_add(1, std::memory_order_relaxed);
  const bool is_on_gpu = region.is_on_gpu();
  invalid_.push(region);
  if (is_on_gpu) lost_gpu_memory_.store(true);
  worker::wake();
}

bool Cache::retire(Region& region) {
  if (!region.invalidate()) return false;
  invalid_.push(region);
  return true;
}

bool Cache::retire_covered_by(const Region& cover) {
  if (setup_.registers_as_asked) return false;
  const uint64_t before = counts_.merges;
  index_.for_each(cover.extent(), [&](Region& other) {
    if (&other != &cover && cover.serves(other.extent(), other.access) &&
        other.has_only(cover.coming_domains()) && retire(other)) {
      ++counts_.merges;
    }
  });
  return counts_.merges != before;
}

void Cache::unindex_invalid() {
  const auto unindex = [&](Region& region) {
    index_.remove(region);
    if (region.huge_page_bytes != 0) pass_huge_pages_on(region);
    region.leave_budget();
    if (region.is_remote() && region.unwatched) --unwatched_remote_regions_;
    if (expires(region)) --expiring_regions_;
    leases_.note_retired(region);
    if (region.has_counted_lease()) return;
    lru_.remove(region);
    reclaimer_.add_retired(region);
  };
  while (invalid_.top() != nullptr) invalid_.drain(unindex);
}

// Returns false if it has left some regions to a later scan.
bool Cache::take_unleased(Batch& batch, Scan scan) {
  const auto take = [&](bool (Leases::*is_leased)(const Region&) const) {
    reclaimer_.take_retired(batch,
                            [&](const Region& region) { return (leases_.*is_leased)(region); });
    return !reclaimer_.has_retired();
  };
  unindex_invalid();
  if (take(&Leases::may_be_in_slot) && !leases_.needs_barrier()) return true;
  if (!leases_.scan_new(scan)) return false;
  if (take(&Leases::in_slot)) return true;
  if (!look_at_leases(scan)) return false;
  take(&Leases::in_slot);
  return true;
}

bool Cache::look_at_leases(Scan scan) {
  if (!leases_.look(scan)) return false;
  lru_.take_back([&](const Region& region) { return !leases_.in_slot(region); });
  return true;
}

Amount Cache::excess(Amount gone, const Region* incoming) const {
  Amount staying{kept_.regions - gone.regions, kept_.bytes - gone.bytes,
                 kept_.gpu_bytes - gone.gpu_bytes};
  if (incoming != nullptr) staying.add(*incoming);
  return {beyond(staying.regions, max_regions_), beyond(staying.bytes, setup_.max_pinned_bytes),
          beyond(staying.gpu_bytes, setup_.max_gpu_bytes)};
}

// It needs a look at the leases first.
Region* Cache::oldest_idle(uint64_t now, Amount wanted) {
  const auto helps = [&](const Region& region) {
    return region.valid() &&
           (wanted.regions != 0 || (wanted.bytes != 0 && region.pins_host_memory()) ||
            (wanted.gpu_bytes != 0 && region.gpu_bytes() != 0));
  };
  Region* region = lru_.oldest(now, helps);
  for (; region != nullptr && leases_.in_slot(*region); region = lru_.oldest(now, helps)) {
    lru_.set_aside(*region);
  }
  return region;
}

// Retires the least recently used regions. Returns whether it retired any.
bool Cache::evict(Amount amount, Scan scan) {
  if (amount.empty()) return false;
  look_at_leases(scan);
  const uint64_t before = counts_.evictions;
  const uint64_t now = lru_.advance_clock();
  while (!amount.empty()) {
    Region* region = oldest_idle(now, amount);
    if (region == nullptr) break;
    if (retire(*region)) ++counts_.evictions;
    amount = {beyond(amount.regions, 1), beyond(amount.bytes, region->pinned_bytes()),
              beyond(amount.gpu_bytes, region->gpu_bytes())};
    unindex_invalid();
  }
  return counts_.evictions != before;
}

void Cache::evict_for_budget() {
  look_at_leases(Scan::kIfCheap);
  const uint64_t now = lru_.advance_clock();
  while (pin_budget::is_exceeded()) {
    Region* region = oldest_idle(now, {.bytes = 1});
    if (region == nullptr || !region->leave_budget_if_above(pin_budget::limit.load())) break;
    if (retire(*region)) ++counts_.evictions;
    unindex_invalid();
  }
}

int Cache::reclaim(CacheGuard& guard, const Reclaim& how) {
  Batch batch;
  reclaimer_.take_failed(batch, how.retries);
  evict(how.evict);
  const auto over_limit = [&] { return excess(reclaimer_.leaving(), how.incoming); };
  // Room cannot wait for a later scan, unless the last one has shown that there is none to be had.
  const bool may_wait = how.scan == Scan::kIfCheap && leases_exceed_limit_ && leases_.is_costly();
  const Scan at_once = how.scan == Scan::kIfCheap && !may_wait ? Scan::kPlain : how.scan;
  bool complete = true;
  // A lease may end just before its wake-up is requested, so that needs a barrier and another pass.
  for (int pass = 0; pass == 0 || (complete && leases_.needs_barrier() && pass < 3); ++pass) {
    complete = take_unleased(batch, how.scan);
    if (!complete && !over_limit().empty()) complete = take_unleased(batch, at_once);
    if (over_limit().empty()) continue;
    // What the new region covers is about to go anyway.
    if (how.incoming != nullptr && retire_covered_by(*how.incoming)) take_unleased(batch, at_once);
    if (evict(over_limit(), how.scan)) take_unleased(batch, at_once);
    if (may_wait && !over_limit().empty()) {
      complete = false;
      break;
    }
    // Leases keep the cache over a limit, so each release must wake the worker.
    if (evict(over_limit(), Scan::kWakeOnAny)) take_unleased(batch, at_once);
  }
  if (!may_wait) leases_exceed_limit_ = !over_limit().empty();
  if (!complete || leases_.needs_barrier()) worker::wake();
  return deregister(guard, batch);
}

int Cache::deregister(CacheGuard& guard, Batch& batch) {
  DomainSet dropped = 0;
  const auto unpin = [&](Region& region) {
    const int error = drop_keys(region, dropped);
    // An uncached region that was published is one of many on its file, as a rule.
    using notifier::Again;
    const bool recurs = region.kind == PINWATCH_KIND_UNCACHED && region.stage != Stage::kPrivate;
    // Before the trace below, so that the invalidation comes first.
    notifier::disarm(region, recurs ? Again::kSoonIfAFile : Again::kUnlikely);
    for_each_domain(trace::active() ? dropped : 0, [&](size_t domain) {
      trace::deregistered(region.for_the_trace(only(domain)), !region.on_demand);
    });
    return error;
  };
  const int error = reclaimer_.run(guard, batch, unpin, [&](Region& region, int result) {
    counts_.deregistrations += count_of(std::exchange(dropped, 0));
    if (result != 0) ++counts_.failed_deregistrations;
    if (result != 0) return;
    forget_registration(region);
    pin_budget::count_deregistration();
    pool_.give_back(&region);
  });
  if (error != 0 && reclaimer_.next_retry() == sys::kNever) worker::wake();
  return error;
}

uint8_t Cache::pins_for(DomainSet domains) const {
  return static_cast<uint8_t>(
      std::min<size_t>(count_of(domains), setup_.counts_each_domain() ? kMostDomains : 1));
}

void Cache::count_in(Region& region) {
  all_.append(region);
  registered_.add(region);
  if (region.pins_host_memory()) ++fork_pins::regions;
  if (region.transient) return;
  kept_.add(region);
  if (!setup_.shares_budget || !region.pins_host_memory()) return;
  region.budget = Region::Budget::kUsed;
  pin_budget::used += region.pinned_bytes();
}

// After its domains have changed. The region must be in no batch, and not in the LRU order.
void Cache::count_pins(Region& region, size_t huge_page_bytes) {
  const size_t before = region.pinned_bytes();
  region.huge_page_bytes = huge_page_bytes;
  region.pins = pins_for(region.coming_domains());
  const size_t growth = region.pinned_bytes() - before;  // it wraps if there are fewer
  registered_.bytes += growth;
  if (region.budget == Region::Budget::kUsed) pin_budget::used += growth;
  if (region.budget == Region::Budget::kRetired) pin_budget::retired += growth;
  if (region.transient) return;
  kept_.bytes += growth;
  if (!exceeds_a_limit(region)) return;
  kept_.remove(region);
  region.note_unpinned();
  region.transient = true;
}

void Cache::forget_registration(Region& region) {
  all_.remove(region);
  region.note_unpinned();
  registered_.remove(region);
  if (region.pins_host_memory()) --fork_pins::regions;
  if (!region.transient) kept_.remove(region);
}

void Cache::make_room(Region& incoming) {
  std::unique_lock guard(lock_);
  const Region* const staying = incoming.transient ? nullptr : &incoming;
  reclaim(guard, {.incoming = staying, .retries = 1, .scan = Scan::kIfCheap});
  if (!excess({}, staying).empty()) reclaimer_.wait_for_batches(guard, kCallbackTimeout);
  count_in(incoming);
  if (incoming.budget == Region::Budget::kUsed) keep_to_budget(guard);
}

// The worker deregisters other caches' regions, since our caller may hold their backends' locks. A
// miss waits for that only if much is still pinned, and never for a slow backend: while one holds
// up the worker, this cache gives up regions of its own.
void Cache::keep_to_budget(CacheGuard& guard) {
  if (!pin_budget::is_exceeded()) return;
  if (worker::is_held_up()) {
    evict_for_budget();
    reclaim(guard, {});
  }
  guard.unlock();
  if (pin_budget::enforce() && pin_budget::retired.load() > pin_budget::limit.load() / 8) {
    worker::wait_for_a_round(kCallbackTimeout);
  }
  if (pin_budget::is_exceeded()) worker::wake();
}

// On the worker thread. While leases keep the budget exceeded, each release must wake it. A lease
// may end just before that is requested, so another round follows the barrier. One that has ended
// before the look leaves idle bytes.
void Cache::enforce_budget(CacheGuard& guard, bool scans) {
  if (scans) look_at_leases();
  guard.unlock();
  pin_budget::enforce();
  guard.lock();
  if (!scans || !pin_budget::is_exceeded()) return;
  look_at_leases(Scan::kWakeOnAny);
  if (leases_.needs_barrier() || lru_.bytes() > leases_.bytes_in_slots()) worker::wake();
}

size_t Cache::idle_bytes_in_budget() {
  if (!setup_.shares_budget) return 0;
  const std::lock_guard guard(lock_);
  unindex_invalid();
  if (look_at_leases(Scan::kIfCheap)) return lru_.bytes() - leases_.bytes_in_slots();
  if (!worker::is_this_thread()) worker::wake();  // which looks in time
  return lru_.bytes() - lru_.bytes_aside();
}

void Cache::retire_for_budget() {
  const std::lock_guard guard(lock_);
  evict_for_budget();
}

void Cache::release_counted(Region& region) {
  std::unique_lock guard(lock_);
  if (!leases_.remove_counted(region)) return;
  if (region.stage == Stage::kPrivate) {
    Batch batch;
    reclaimer_.add_to(batch, region);
    deregister(guard, batch);
    return;
  }
  const bool ends_now = region.kind == PINWATCH_KIND_UNCACHED ||
                        (fork_pins::is_forking() && region.pins_private_pages());
  if (region.stage == Stage::kRetired) {
    reclaimer_.add_retired(region);
    if (!ends_now) return worker::wake();
  } else {
    region.last_used.store(lru_.advance_clock(), std::memory_order_relaxed);
    lru_.add(region);
    if (ends_now) retire(region);
    if (region.table.domains() == 0 && retire(region)) worker::wake();
    if (region.transient && retire(region)) ++counts_.evictions;
  }
  if (ends_now || region.transient || !excess(reclaimer_.leaving(), nullptr).empty()) {
    reclaim(guard, {.scan = ends_now ? Scan::kPlain : Scan::kIfCheap});
  }
  if (setup_.shares_budget && pin_budget::is_exceeded()) worker::wake();
}

void Cache::evict_idle(size_t bytes) {
  notifier::wait_for_events();
  std::unique_lock guard(lock_);
  reclaim(guard, {.evict = {1, bytes}, .retries = SIZE_MAX});
  reclaimer_.wait_for_batches(guard, kCallbackTimeout);
}

void Cache::evict_idle_gpu_memory(size_t bytes) {
  if (!setup_.caches_gpu_memory) return;
  notifier::gpu::check(Range::everything());
  std::unique_lock guard(lock_);
  reclaim(guard, {.evict = {.gpu_bytes = bytes}, .retries = SIZE_MAX});
  reclaimer_.wait_for_batches(guard, kCallbackTimeout);
}

void Cache::evict_reserves() {
  domains_.for_each_present([](FreshKeys& keys) { keys.unpark_some(); });
}

int Cache::fence() {
  if (setup_.caches_gpu_memory) notifier::gpu::check(Range::everything());
  notifier::wait_for_events();
  std::unique_lock guard(lock_);
  // Nothing tells us whether their memory is gone, and their keys must not outlive it.
  if (unwatched_remote_regions_ != 0) {
    look_at_leases();
    lru_.for_each([&](Region& region) {
      if (region.unwatched && region.is_remote() && !leases_.in_slot(region) && retire(region)) {
        ++counts_.evictions;
      }
    });
  }
  {
    // A hook may be between marking a region and pushing it on the stack.
    notifier::EventLock events;
    const std::lock_guard wait_for_it(events);
  }
  reclaimer_.wait_for_batches(guard, sys::kNever);
  int error = reclaim(guard, {.retries = SIZE_MAX, .scan = Scan::kExact});
  reclaimer_.wait_for_batches(guard, sys::kNever);
  if (error == 0) error = reclaimer_.pending_error();
  guard.unlock();
  domains_.for_each_present(
      [&](FreshKeys& keys) { error = std::min(error, keys.retry_refused()); });
  return error;
}

int Cache::retry_deregistrations() {
  std::unique_lock guard(lock_);
  if (counts_.failed_deregistrations == 0) return 0;
  reclaimer_.wait_for_batches(guard, sys::kNever);
  const int error = reclaim(guard, {.retries = SIZE_MAX});
  return error != 0 ? error : reclaimer_.pending_error();
}

int Cache::flush() {
  {
    const std::lock_guard guard(lock_);
    index_.for_each(Range::everything(), [&](Region& region) { retire(region); });
  }
  int error = fence();
  if (error != 0) return error;
  domains_.for_each_present([&](FreshKeys& keys) { error = std::min(error, keys.unpark_all()); });
  return error;
}

int Cache::close() {
  const NoCancellation no_cancellation;
  background_.cancel_all();
  {
    const std::lock_guard guard(lock_);
    if (leases_.any()) return -EBUSY;
  }
  int error = flush();
  for_each_domain(domains_.present() & ~open_domains(),
                  [&](size_t domain) { error = std::min(error, remove_domain(domain)); });
  if (error != 0) return error;
  worker::remove(*this);
  background_.close();
  abandon();
  return 0;
}

void Cache::abandon() {
  leases_.close();
  domains_.for_each_present([](FreshKeys& keys) { keys.abandon(); });
  arena_.unmap_all();
}

// Under a finite limit, another process of the same user may be waiting for the locked memory.
bool Cache::expires(const Region& region) const {
  return setup_.idle_time != sys::kNever && region.kind != PINWATCH_KIND_UNCACHED &&
         (region.is_remote() || (setup_.pins_expire && region.pins_host_memory()));
}

// A region counts as idle from the first check that finds it unused since the one before.
void Cache::retire_idle(sys::Nanos now) {
  lru_.advance_clock();
  look_at_leases();
  lru_.for_each([&](Region& region) {
    if (!expires(region)) return;
    const uint64_t used =
        leases_.in_slot(region) ? 0 : region.last_used.load(std::memory_order_relaxed);
    if (std::exchange(region.last_used_when_checked, used) != used || used == 0) {
      region.idle_since = now;
    } else if (now - region.idle_since >= setup_.idle_time && retire(region)) {
      ++counts_.evictions;
    }
  });
}

sys::Nanos Cache::run() {
  sys::Nanos next_unparking = sys::kNever;
  domains_.for_each_present(
      [&](FreshKeys& keys) { next_unparking = std::min(next_unparking, keys.run()); });
  std::unique_lock guard(lock_);
  const sys::Nanos now = sys::now();
  // A look at the slots holds the lock, so the worker spends only a small part of its time on them.
  // A call that has freed GPU memory waits for this round, though.
  const bool is_awaited = lost_gpu_memory_.exchange(false);
  const bool scans = now >= next_full_scan_ || is_awaited;
  const uint64_t work = leases_.work();
  const bool over_budget = setup_.shares_budget && pin_budget::is_exceeded();
  if (over_budget) enforce_budget(guard, scans);
  if (kept_.gpu_bytes != 0 && !may_keep_gpu_memory()) evict({.gpu_bytes = SIZE_MAX});
  if (fork_pins::is_forking()) unpin_for_fork(guard);
  if (now >= next_idle_check_) {
    retire_idle(now);
    next_idle_check_ = sys::kNever;
  }
  reclaim(guard, {.retries = now >= reclaimer_.next_retry() ? SIZE_MAX : 0,
                  .scan = scans ? Scan::kPlain : Scan::kIfCheap});
  if (is_awaited) reclaimer_.wait_for_batches(guard, kCallbackTimeout);
  if (scans) next_full_scan_ = now + static_cast<sys::Nanos>(leases_.work() - work) * kPausePerSlot;
  reclaimer_.schedule_retry(now);

  if (next_idle_check_ == sys::kNever && expiring_regions_ != 0) {
    next_idle_check_ = now + setup_.idle_time / 8;
  }
  // Without membarrier a release can miss a request to wake the worker.
  const bool polls = !has_membarrier() && (over_budget || reclaimer_.has_retired() ||
                                           !excess(reclaimer_.leaving(), nullptr).empty());
  return std::min({next_idle_check_, reclaimer_.next_retry(), next_unparking,
                   over_budget && !scans ? next_full_scan_ : sys::kNever,
                   polls ? now + 100 * sys::kMillisecond : sys::kNever});
}

}  // namespace pinwatch::cache
