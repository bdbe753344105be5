#include "cache/reclaim/reclaimer.h"

#include "notifier/notifier.h"
#include "runtime/fork_pins.h"
#include "runtime/pin_budget.h"
#include "trace/trace.h"

namespace pinwatch::cache {
namespace {

using Scan = Leases::Scan;

// Scanning this many slots is a small part of a miss.
constexpr size_t kCheapScan = 256;
// A scan holds the lock, so the worker pauses this long for each slot that it has scanned.
constexpr size_t kPausePerSlot = 128;
// A barrier interrupts every running thread of the process, so the worker pauses after one.
constexpr size_t kPauseAfterBarrier = 20 * sys::kMillisecond;
// Above this, a deregistration costs a miss more than leaving it to another core does.
constexpr sys::Nanos kSlowDeregistration = 5 * sys::kMicrosecond;

// What may wait for the worker's barrier, and what for its deregistration.
constexpr Amount kMostBeforeBarrier{192, 16 << 20, 16 << 20};
constexpr Amount kMostUnleased{192, 4 << 20, 4 << 20};

Scan scan_for(Urgency urgency) { return urgency == Urgency::kExact ? Scan::kExact : Scan::kPlain; }

}  // namespace

bool Reclaimer::shares_exceeded_budget() const {
  return setup_.shares_budget && pin_budget::is_exceeded();
}

void Reclaimer::note_invalid(Region& region) {
  invalidations_.fetch_add(1, std::memory_order_relaxed);
  invalid_.push(region);
  worker::wake(task_);
}

bool Reclaimer::retire(Region& region) {
  if (!region.invalidate()) return false;
  invalid_.push(region);
  return true;
}

bool Reclaimer::evict(Region& region) {
  if (!retire(region)) return false;
  ++records_.counts_.evictions;
  return true;
}

bool Reclaimer::retire_covered_by(const Region& cover) {
  if (setup_.registers_as_asked || !cover.counts_against_limits()) return false;
  uint64_t merges = 0;
  records_.index_.for_each(cover.extent(), [&](Region& other) {
    if (&other != &cover && !other.is_owned() && cover.serves(other.extent(), other.access) &&
        other.has_only(cover.coming_domains()) && retire(other)) {
      ++merges;
    }
  });
  records_.counts_.merges += merges;
  return merges != 0;
}

void Reclaimer::unindex_invalid() {
  while (invalid_.top() != nullptr) {
    invalid_.drain([&](Region& region) {
      records_.index_.remove(region);
      sort_retired(region);
      if (region.huge_pages.bytes != 0) pass_huge_pages_on(region);
    });
  }
}

void Reclaimer::unindex_now(Region& region) {
  if (region.is_indexed() && !retire(region)) {
    notifier::EventLock events;
    const std::lock_guard wait_for_the_hook(events);
  }
  unindex_invalid();
}

void Reclaimer::sort_retired(Region& region) {
  if (region.has_counted_lease()) return ledger_.move(region, Stage::kRetiredLeased);
  const bool may_be_in_slot = region.lifetime > Lifetime::kOwned && leases_.may_be_in_slot(region);
  ledger_.move(region, may_be_in_slot ? Stage::kAwaitsBarrier : Stage::kUnleased);
}

void Reclaimer::note_release(CacheGuard& guard, Region& region) {
  const bool ends_now = !region.counts_against_limits() || region.table.domains() == 0 ||
                        (fork_pins::is_forking() && region.pins_private_pages());
  if (region.is_indexed()) {
    region.last_used.store(records_.lru_.advance_clock(), std::memory_order_relaxed);
    ledger_.move(region, Stage::kReleased);
    const bool is_too_large = region.lifetime == Lifetime::kWhileLeased &&
                              region.kind != PINWATCH_KIND_UNCACHED && region.table.domains() != 0;
    if (ends_now) is_too_large ? evict(region) : retire(region);
  } else {
    sort_retired(region);
    if (!ends_now) worker::wake(task_);
  }
  if (ends_now || ledger_.is_over_limits()) {
    reclaim(guard, ends_now ? Urgency::kNow : Urgency::kIfCheap);
  }
  if (shares_exceeded_budget()) worker::wake(task_);
}

bool Reclaimer::Price::is_due(Urgency urgency) {
  credit += kCheapScan;
  return urgency != Urgency::kIfCheap || credit >= cost;
}

bool Reclaimer::scan_all_slots(Urgency urgency, Scan scan) {
  if (!of_all_slots_.is_due(urgency)) return false;
  of_all_slots_ = {leases_.scan_all_slots(scan, [&](Region& found) {
    if (found.stage == Stage::kReleased || found.stage == Stage::kIdle) {
      ledger_.move(found, Stage::kInSlot);
    }
  })};
  pause_ += of_all_slots_.cost * kPausePerSlot;
  const auto move_unleased = [&](Stage from, Stage to) {
    ledger_.regions_in(from).for_each([&](Region& region) {
      if (!leases_.in_slot(region)) ledger_.move(region, to);
    });
  };
  move_unleased(Stage::kInSlot, Stage::kReleased);
  move_unleased(Stage::kRetiredInSlot, Stage::kUnleased);
  return true;
}

// False if it has left the barrier to a later call.
bool Reclaimer::pass_barrier(Urgency urgency) {
  if (!ledger_.has(Stage::kAwaitsBarrier) && !leases_.has_requested_wake_up()) return true;
  if (!of_new_slots_.is_due(urgency)) return false;
  const bool interrupts = leases_.has_requested_wake_up() || !Leases::barrier_is_free();
  if (interrupts) pause_ = std::max(pause_, kPauseAfterBarrier);
  of_new_slots_ = {leases_.scan_new_slots_behind_barrier(scan_for(urgency))};
  pause_ += of_new_slots_.cost * kPausePerSlot;
  ledger_.regions_in(Stage::kAwaitsBarrier).for_each([&](Region& region) {
    ledger_.move(region, leases_.in_slot(region) ? Stage::kRetiredInSlot : Stage::kUnleased);
  });
  return true;
}

// False if it has left some regions to a later scan.
bool Reclaimer::find_unleased(Urgency urgency) {
  unindex_invalid();
  return pass_barrier(urgency) &&
         (!ledger_.has(Stage::kRetiredInSlot) || scan_all_slots(urgency, scan_for(urgency)));
}

// A scan of the slots comes first. Regions are put in order only here, so a cache that never evicts
// does not pay for that.
Region* Reclaimer::oldest_idle(uint64_t now, Amount wanted) {
  while (Region* region = ledger_.regions_in(Stage::kReleased).first()) {
    ledger_.move(*region, Stage::kIdle);
  }
  const auto helps = [&](const Region& region) {
    return region.valid() &&
           (wanted.regions != 0 || (wanted.bytes != 0 && region.pins_host_memory()) ||
            (wanted.gpu_bytes != 0 && region.charge.gpu_bytes != 0));
  };
  for (;;) {
    Region* const region = records_.lru_.oldest(now, helps);
    if (region == nullptr || !leases_.in_slot(*region)) return region;
    ledger_.move(*region, Stage::kInSlot);
  }
}

bool Reclaimer::evict(Amount amount, Urgency urgency) {
  if (amount.empty()) return false;
  scan_all_slots(urgency, scan_for(urgency));
  const uint64_t now = records_.lru_.advance_clock();
  bool any = false;
  for (Region* region = nullptr; !amount.empty() && (region = oldest_idle(now, amount));) {
    any |= evict(*region);
    amount = amount.beyond(region->charge);
    unindex_invalid();
  }
  return any;
}

void Reclaimer::evict_for_budget() {
  unindex_invalid();
  while (pin_budget::is_exceeded() && evict({.bytes = 1}, Urgency::kIfCheap)) {
  }
}

// Returns false if it has left some of the work to a later scan.
bool Reclaimer::keep_to_limits(Urgency urgency, const Region* incoming) {
  // Room cannot wait for a later scan, unless the last one has shown that there is none to be had.
  const bool may_wait =
      urgency == Urgency::kIfCheap && leases_exceed_limit_ && of_all_slots_.cost > 4 * kCheapScan;
  const Urgency for_room = may_wait ? urgency : std::max(urgency, Urgency::kNow);
  bool is_done = find_unleased(urgency);
  if (!is_done && !ledger_.excess().empty()) is_done = find_unleased(for_room);
  // What the new region covers is about to go anyway.
  if (!ledger_.excess().empty() && incoming != nullptr && retire_covered_by(*incoming)) {
    is_done = find_unleased(for_room);
  }
  if (evict(ledger_.excess(), urgency)) is_done = find_unleased(for_room);
  if (may_wait) return is_done && ledger_.excess().empty();
  if (!ledger_.excess().empty()) {
    // Leases keep the cache over a limit, so each release must wake the worker.
    scan_all_slots(Urgency::kNow, Scan::kWakeOnAny);
    if (evict(ledger_.excess(), Urgency::kIfCheap)) is_done = find_unleased(for_room);
  }
  leases_exceed_limit_ = !ledger_.excess().empty();
  return is_done;
}

int Reclaimer::reclaim(CacheGuard& guard, Urgency urgency, size_t retries, const Region* incoming) {
  unindex_invalid();
  if (urgency == Urgency::kIfCheap && !ledger_.is_over_limits()) {
    if (ledger_.has(Stage::kAwaitsBarrier)) {
      if (exceeds(Stage::kAwaitsBarrier, kMostBeforeBarrier) || Leases::barrier_is_free()) {
        pass_barrier(Urgency::kNow);
      }
      worker::wake(task_);
    }
    if (slow_batches_ < 2 || domains_.progress.is_manual() || ledger_.has(Stage::kRefused) ||
        exceeds(Stage::kUnleased, kMostUnleased)) {
      return deregister(guard, retries);
    }
    if (ledger_.has(Stage::kUnleased)) worker::wake(task_, worker::When::kNow);
    return 0;
  }
  // A lease may end just before its wake-up is requested, so that needs a barrier and another pass.
  bool is_done = keep_to_limits(urgency, incoming);
  for (int pass = 1; is_done && leases_.has_requested_wake_up() && pass < 3; ++pass) {
    is_done = keep_to_limits(urgency, incoming);
  }
  if (!is_done || leases_.has_requested_wake_up()) worker::wake(task_);
  return deregister(guard, retries);
}

bool Reclaimer::make_room(CacheGuard& guard, const Region& incoming) {
  const uint64_t evictions = records_.counts_.evictions;
  reclaim(guard, Urgency::kIfCheap, 1, &incoming);
  if (ledger_.is_over_limits()) wait_for_batches(guard);
  if (setup_.shares_budget && incoming.counts_against_limits() && incoming.pins_host_memory() &&
      pin_budget::is_exceeded()) {
    keep_to_budget(guard);
  }
  return records_.counts_.evictions != evictions;
}

// The worker deregisters other caches' regions, since our caller may hold their backends' locks. A
// miss waits for that only if much is still pinned, and never for a slow backend: while one holds
// up the worker, this cache gives up regions of its own.
void Reclaimer::keep_to_budget(CacheGuard& guard) {
  if (worker::is_held_up()) {
    evict_for_budget();
    reclaim(guard);
  }
  guard.unlock();
  if (pin_budget::enforce() && pin_budget::retired.load() > pin_budget::limit.load() / 8) {
    worker::wait_for_a_round(kCallbackTimeout);
  }
  if (pin_budget::is_exceeded()) worker::wake();
  guard.lock();
  if (domains_.progress.is_manual()) reclaim(guard);
}

// While leases keep the budget exceeded, each release must wake the worker. One that has ended
// before the scan leaves idle bytes.
void Reclaimer::enforce_pin_budget(CacheGuard& guard) {
  scan_all_slots();
  guard.unlock();
  pin_budget::enforce();
  guard.lock();
  if (pin_budget::is_exceeded()) scan_all_slots(Urgency::kNow, Scan::kWakeOnAny);
  if (pin_budget::is_exceeded() && (leases_.has_requested_wake_up() || ledger_.idle_bytes() != 0)) {
    worker::wake(task_);
  }
}

sys::Nanos Reclaimer::run(CacheGuard& guard, sys::Nanos now) {
  unindex_invalid();
  const size_t retries = now >= next_retry_ ? kAll : 0;
  const bool scans = now >= next_scan_ || worker::round_is_awaited() ||
                     exceeds(Stage::kAwaitsBarrier, kMostBeforeBarrier);
  if (scans) {
    pause_ = 0;
    if (shares_exceeded_budget()) enforce_pin_budget(guard);
    reclaim(guard, Urgency::kNow, retries);
    next_scan_ = now + static_cast<sys::Nanos>(pause_);
  } else {
    deregister(guard, retries);
  }
  if (worker::round_is_awaited()) wait_for_batches(guard);

  // The delay between retries doubles from 0.1 s to 10 s.
  if (!ledger_.has(Stage::kRefused)) {
    retry_delay_ = 0;
    next_retry_ = sys::kNever;
  } else if (now >= next_retry_ || next_retry_ == sys::kNever) {
    retry_delay_ = std::clamp(2 * retry_delay_, 100 * sys::kMillisecond, 10 * sys::kSecond);
    next_retry_ = now + retry_delay_;
  }
  // Without membarrier a release can miss a request to wake the worker.
  const bool polls = !has_membarrier() && (ledger_.has(Stage::kRetiredInSlot) ||
                                           !ledger_.excess().empty() || shares_exceeded_budget());
  return std::min({next_retry_, scans ? sys::kNever : next_scan_,
                   polls ? now + 100 * sys::kMillisecond : sys::kNever});
}

// Without the lock. A removal may take its domain's key meanwhile.
int Reclaimer::drop_keys(Region& region, DomainSet& dropped) {
  int error = 0;
  for_each_domain(region.table.domains(), [&](size_t domain) {
    if (!region.table.take(domain)) return;
    const pinwatch_region other = with_key(region, region.table.keys()[domain]);
    const pinwatch_region& first = region;
    if (const int result = domains_.keys(domain).deregister(domain == 0 ? first : other)) {
      region.table.add(only(domain));
      error = result;
      return;
    }
    dropped |= only(domain);
    domains_.remove_user(only(domain));
  });
  return error;
}

bool Reclaimer::leaves_it_to_the_owner(size_t retries) {
  if (!domains_.progress.is_manual() || !worker::is_this_thread()) return false;
  if (ledger_.has(Stage::kUnleased) || (retries != 0 && ledger_.has(Stage::kRefused))) {
    domains_.progress.request();
  }
  return true;
}

int Reclaimer::deregister(CacheGuard& guard, size_t retries) {
  if (leaves_it_to_the_owner(retries)) return 0;
  Batch batch;
  const auto take = [&](Stage stage, size_t most) {
    for (; most != 0 && ledger_.has(stage); --most) {
      Region& region = *ledger_.regions_in(stage).first();
      ledger_.move(region, Stage::kDeregistering);
      batch.regions.append(region);
    }
  };
  take(Stage::kRefused, retries);
  take(Stage::kUnleased, kAll);
  if (batch.regions.empty()) return 0;
  const CallerState caller;
  batch.number = batches_begun_++;
  batches_.append(batch);
  // Reading the clock would be a large part of a quick deregistration.
  bool is_timed = slow_batches_ != 0 || batch.number % 16 == 0;
  int error = 0;
  while (Region* region = batch.regions.take_first()) {
    guard.unlock();
    DomainSet dropped = 0;
    const sys::Nanos began = is_timed ? sys::now() : 0;
    const int result = drop_keys(*region, dropped);
    const bool was_slow = is_timed && sys::now() - began > kSlowDeregistration;
    notifier::disarm(*region);  // before the trace, so that the invalidation is shown first
    for_each_domain(trace::active() ? dropped : 0, [&](size_t domain) {
      trace::deregistered(region->for_the_trace(only(domain)), !region->is_paged());
    });
    guard.lock();
    if (std::exchange(is_timed, false)) slow_batches_ = was_slow ? slow_batches_ + 1 : 0;
    records_.counts_.deregistrations += count_of(dropped);
    ledger_.move(*region, result != 0 ? Stage::kRefused : Stage::kUnused);
    if (result != 0) {
      error = last_error_ = result;
      ++records_.counts_.failed_deregistrations;
      continue;
    }
    if (dropped != 0) pin_budget::count_deregistration();
    records_.pool_.give_back(region);
  }
  batches_.remove(batch);
  batch_done_.notify_all();
  if (error != 0 && next_retry_ == sys::kNever) worker::wake(task_);
  return error;
}

// A backend's deregister would wait for its own batch, or for one whose callback waits for it.
void Reclaimer::wait_for_batches(CacheGuard& guard, sys::Nanos timeout) {
  if (batches_.empty() || domains_.is_in_deregister()) return;
  const uint64_t begun = batches_begun_;
  const auto done = [&] { return batches_.empty() || batches_.first()->number >= begun; };
  batch_done_.wait(*guard.mutex(), done, timeout == sys::kNever ? timeout : sys::now() + timeout);
}

void Reclaimer::wait_for_progress(CacheGuard& guard) {
  const auto done = [&] { return !ledger_.has(Stage::kUnleased) && batches_.empty(); };
  batch_done_.wait(*guard.mutex(), done, sys::now() + kCallbackTimeout);
}

}  // namespace pinwatch::cache
