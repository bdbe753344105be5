// Takes regions out of use, and deregisters them once no lease holds them.
#include <cerrno>

#include "base/saved_errno.h"
#include "base/threads.h"
#include "cache/cache.h"
#include "cache/pin_budget.h"
#include "notifier/trace.h"

namespace pinwatch::cache {
namespace {

using Stage = Region::Stage;

// Another thread's callback may be waiting for a lock that our caller holds.
constexpr sys::Nanos kPatienceWithCallbacks = 200 * sys::kMillisecond;

size_t beyond(size_t value, size_t limit) { return value - std::min(value, limit); }

bool has_counted_lease(const Region& region) {
  return region.counted_leases.load(std::memory_order_relaxed) != 0;
}

}  // namespace

void Cache::hand_over(Region& region) {
  region.next_invalid = invalid_.load(std::memory_order_relaxed);
  while (!invalid_.compare_exchange_weak(region.next_invalid, &region)) {  // pairs with collect()
  }
}

void Cache::invalidated(Region& region) {
  invalidations_.fetch_add(1, std::memory_order_relaxed);
  hand_over(region);
  janitor::wake();
}

bool Cache::retire(Region& region) {
  if (!region.invalidate()) return false;
  hand_over(region);
  return true;
}

bool Cache::retire_covered_by(const Region& cover) {
  const uint64_t before = counts_.merges;
  by_address_.for_each(cover.extent(), [&](Region& other) {
    if (cover.serves(other.extent(), other.access) && retire(other)) ++counts_.merges;
  });
  return counts_.merges != before;
}

void Cache::collect() {
  if (invalid_.load() == nullptr) return;
  for (Region* region = invalid_.exchange(nullptr); region != nullptr;
       region = region->next_invalid) {
    unindex(*region);
    if (!has_counted_lease(*region)) retired_.append(*region);
  }
  needs_barrier_ = true;
}

// Marks the regions that slots hold, and returns the pinned bytes of those that are filed by age.
// Where a retired region is held, the end of that lease is asked to wake the janitor.
size_t Cache::scan_slots(Scan scan) {
  ++scans_;
  size_t bytes = 0;
  for_each_slot([&](Slot& slot) {
    Slot::Contents contents{};
    Region* region = nullptr;
    sys::poll_until(scan == Scan::kExact ? sys::kNever : 0, [&] {
      contents = slot.look();
      region = arena_.contains(contents.region) ? static_cast<Region*>(contents.region) : nullptr;
      return region == nullptr || !contents.reserved || region->stage != Stage::kRetired;
    });
    if (region == nullptr) return;
    if (scan == Scan::kAskAll || region->stage == Stage::kRetired) needs_barrier_ |= slot.ask();
    if (in_slot(*region)) return;
    region->seen_in_slot = scans_;
    if (region->stage == Stage::kIndexed && !has_counted_lease(*region)) {
      bytes += region->pinned_bytes();
    }
  });
  return bytes;
}

void Cache::add_to(Batch& batch, Region& region) {
  batch.regions.append(region);
  if (!region.transient) leaving_.add(region);
}

void Cache::take_unleased(Batch& batch, Scan scan) {
  collect();
  if (std::exchange(needs_barrier_, false)) barrier();
  if (retired_.empty()) return;
  scan_slots(scan);
  retired_.for_each([&](Region& region) {
    if (in_slot(region)) return;
    retired_.remove(region);
    add_to(batch, region);
  });
}

Cache::Amount Cache::excess(Amount gone, const Region* incoming) const {
  Amount staying{kept_.regions - gone.regions, kept_.bytes - gone.bytes};
  if (incoming != nullptr) staying.add(*incoming);
  return {beyond(staying.regions, setup_.max_regions),
          beyond(staying.bytes, setup_.max_pinned_bytes)};
}

// Least recently used first. Returns whether it retired any.
bool Cache::evict(Amount amount, Scan scan) {
  if (amount.empty()) return false;
  scan_slots(scan);
  const uint64_t before = counts_.evictions;
  const auto wanted = [&](const Region& region) {
    return region.valid() && !in_slot(region) && (amount.regions != 0 || !region.on_demand);
  };
  const uint64_t now = step_clock();
  while (!amount.empty()) {
    Region* region = by_age_.find(Range::everything(), wanted);
    if (region == nullptr) break;
    // A region that is being hit could otherwise keep moving to the back for ever.
    const uint64_t filed = region->IntervalNode<ByAge>::key.start;
    if (filed <= now && filed != region->last_used.load(std::memory_order_relaxed)) {
      unfile(*region);
      file_by_age(*region);
      continue;
    }
    if (retire(*region)) ++counts_.evictions;
    amount = {beyond(amount.regions, 1), beyond(amount.bytes, region->pinned_bytes())};
    collect();
  }
  return counts_.evictions != before;
}

int Cache::sweep(std::unique_lock<Lock>& guard, const Sweep& how) {
  Batch batch;
  for (size_t count = 0; count < how.retries && !failed_.empty(); ++count) {
    Region& region = *failed_.first();
    failed_.remove(region);
    add_to(batch, region);
  }
  if (how.shed_bytes != 0) evict({1, how.shed_bytes});
  // A lease may end just before it is asked, so asking calls for a barrier and another pass.
  for (int pass = 0; pass == 0 || (needs_barrier_ && pass < 3); ++pass) {
    take_unleased(batch, how.scan);
    if (excess(leaving_, how.incoming).empty()) continue;
    // What the new region covers is about to go anyway.
    if (how.incoming != nullptr && retire_covered_by(*how.incoming)) {
      take_unleased(batch, how.scan);
    }
    if (evict(excess(leaving_, how.incoming))) take_unleased(batch, how.scan);
    // Leases keep us over a limit, so the end of any of them matters.
    if (!excess(leaving_, how.incoming).empty()) {
      evict(excess(leaving_, how.incoming), Scan::kAskAll);
    }
  }
  if (needs_barrier_) janitor::wake();
  return deregister(guard, batch);
}

int Cache::deregister(std::unique_lock<Lock>& guard, Batch& batch) {
  if (batch.regions.empty()) return 0;
  const NoCancellation no_cancellation;
  const SavedErrno saved;
  batch.number = ++batches_begun_;
  batches_.append(batch);
  int error = 0;
  while (Region* region = batch.regions.first()) {
    batch.regions.remove(*region);
    guard.unlock();
    const int result = keys_.deregister(*region);
    notifier::disarm(*region);
    if (result == 0) trace::deregistered(region->for_the_trace(), !region->on_demand);
    guard.lock();
    if (!region->transient) leaving_.remove(*region);
    if (result != 0) {
      error = last_failure_ = result;
      ++counts_.failed_deregistrations;
      failed_.append(*region);
      continue;
    }
    forget_registration(*region);
    ++counts_.deregistrations;
    janitor::deregistrations.fetch_add(1);
    pool_.give_back(region);
  }
  batches_.remove(batch);
  batch_done_.notify_all();
  if (error != 0 && next_retry_ == sys::kNever) janitor::wake();
  return error;
}

// For those that have begun by now. Not for our own: a callback may have called us.
void Cache::wait_for_batches(sys::Nanos patience) {
  if (batches_.empty()) return;
  const uint64_t last = batches_begun_;
  const auto done = [&] {
    bool waiting = false;
    batches_.for_each([&](const Batch& batch) {
      waiting |= batch.number <= last && pthread_equal(batch.thread, pthread_self()) == 0;
    });
    return !waiting;
  };
  batch_done_.wait(lock_, done, patience == sys::kNever ? patience : sys::now() + patience);
}

void Cache::leave_budget(Region& region) {
  if (std::exchange(region.in_budget, false)) pin_budget::used() -= region.pinned_bytes();
}

void Cache::forget_registration(Region& region) {
  leave_budget(region);
  registered_.remove(region);
  if (!region.transient) kept_.remove(region);
}

// Another cache's callbacks run on the janitor: our caller may hold a lock that they take.
void Cache::make_room(Region& incoming) {
  std::unique_lock guard(lock_);
  const Region* const staying = incoming.transient ? nullptr : &incoming;
  sweep(guard, {.incoming = staying, .retries = 1});
  if (!excess({}, staying).empty()) wait_for_batches(kPatienceWithCallbacks);
  registered_.add(incoming);
  if (incoming.transient) return;
  kept_.add(incoming);
  incoming.in_budget = setup_.shares_budget;
  if (!incoming.in_budget) return;
  pin_budget::used() += incoming.pinned_bytes();
  guard.unlock();
  if (janitor::enforce_pin_budget(setup_.max_pinned_bytes)) {
    janitor::wait_for_a_round(kPatienceWithCallbacks);
  }
}

size_t Cache::idle_bytes_in_budget() {
  if (!setup_.shares_budget) return 0;
  const std::lock_guard guard(lock_);
  collect();
  return bytes_by_age_ - scan_slots();
}

void Cache::retire_idle_bytes(size_t bytes) {
  const std::lock_guard guard(lock_);
  evict({0, bytes});
}

void Cache::release_counted(Region& region) {
  std::unique_lock guard(lock_);
  if (!has_counted_lease(region)) return;  // a second copy of the lease
  --counted_leases_;
  if (region.counted_leases.fetch_sub(1, std::memory_order_relaxed) != 1) return;
  if (region.stage == Stage::kPrivate) {
    Batch batch;
    add_to(batch, region);
    deregister(guard, batch);
  } else if (region.stage == Stage::kRetired) {
    retired_.append(region);
    janitor::wake();
  } else {
    region.last_used.store(step_clock(), std::memory_order_relaxed);
    file_by_age(region);
    if (region.transient && retire(region)) ++counts_.evictions;
    if (region.transient || !excess(leaving_, nullptr).empty()) sweep(guard, {});
    if (setup_.shares_budget && pin_budget::used().load() > setup_.max_pinned_bytes) {
      janitor::wake();
    }
  }
}

void Cache::shed(size_t bytes) {
  notifier::settle();
  std::unique_lock guard(lock_);
  sweep(guard, {.shed_bytes = bytes, .retries = SIZE_MAX});
  wait_for_batches(kPatienceWithCallbacks);
}

int Cache::fence() {
  notifier::settle();
  std::unique_lock guard(lock_);
  // Nothing tells us whether their memory is gone, and their keys must not outlive it.
  if (unwatched_remote_regions_ != 0) {
    scan_slots();
    by_age_.for_each(Range::everything(), [&](Region& region) {
      if (region.unwatched && region.is_remote() && !in_slot(region) && retire(region)) {
        ++counts_.evictions;
      }
    });
  }
  {
    // A hook may be between marking a region and handing it over.
    const std::lock_guard wait_for_it(notifier::process.registry);
  }
  wait_for_batches(sys::kNever);
  const int error = sweep(guard, {.retries = SIZE_MAX, .scan = Scan::kExact});
  wait_for_batches(sys::kNever);
  return error == 0 && !failed_.empty() ? last_failure_ : error;
}

int Cache::retry_deregistrations() {
  std::unique_lock guard(lock_);
  if (counts_.failed_deregistrations == 0) return 0;
  wait_for_batches(sys::kNever);
  const int error = sweep(guard, {.retries = SIZE_MAX});
  return error == 0 && !failed_.empty() ? last_failure_ : error;
}

int Cache::flush() {
  {
    const std::lock_guard guard(lock_);
    by_address_.for_each(Range::everything(), [&](Region& region) { retire(region); });
  }
  const int error = fence();
  return error != 0 ? error : keys_.unpark_all();
}

int Cache::close() {
  {
    const std::lock_guard guard(lock_);
    bool leased = counted_leases_ != 0;
    for_each_slot([&](const Slot& slot) { leased |= arena_.contains(slot.look().region); });
    if (leased) return -EBUSY;
  }
  if (const int error = flush()) return error;
  janitor::remove(*this);
  abandon();
  return 0;
}

void Cache::abandon() {
  hits_.close();
  keys_.abandon();
  arena_.release();
}

// Under a finite limit, another process of the same user may be waiting for the locked memory.
bool Cache::expires(const Region& region) const {
  return setup_.idle_time != sys::kNever &&
         (region.is_remote() || (setup_.pins_expire && !region.on_demand));
}

// A region counts as idle from the first check that finds it unused since the one before.
void Cache::retire_idle(sys::Nanos now) {
  step_clock();
  scan_slots();
  by_age_.for_each(Range::everything(), [&](Region& region) {
    if (!expires(region)) return;
    const uint64_t used = in_slot(region) ? 0 : region.last_used.load(std::memory_order_relaxed);
    if (std::exchange(region.last_used_when_checked, used) != used || used == 0) {
      region.idle_since = now;
    } else if (now - region.idle_since >= setup_.idle_time && retire(region)) {
      ++counts_.evictions;
    }
  });
}

sys::Nanos Cache::tend() {
  const sys::Nanos next_unparking = keys_.tend();
  if (setup_.shares_budget) janitor::enforce_pin_budget(setup_.max_pinned_bytes);
  std::unique_lock guard(lock_);
  const sys::Nanos now = sys::now();
  if (now >= next_idle_check_) {
    retire_idle(now);
    next_idle_check_ = sys::kNever;
  }
  const bool retry = now >= next_retry_;
  sweep(guard, {.retries = retry ? SIZE_MAX : 0});

  if (next_idle_check_ == sys::kNever && expiring_regions_ != 0) {
    next_idle_check_ = now + setup_.idle_time / 8;
  }
  if (failed_.empty()) {
    retry_delay_ = 0;
    next_retry_ = sys::kNever;
  } else if (retry || next_retry_ == sys::kNever) {
    retry_delay_ = std::clamp(2 * retry_delay_, 100 * sys::kMillisecond, 10 * sys::kSecond);
    next_retry_ = now + retry_delay_;
  }
  // Without membarrier a release can miss that it was asked for.
  const bool polls = !has_membarrier() && (!retired_.empty() || !excess(leaving_, nullptr).empty());
  return std::min({next_idle_check_, next_retry_, next_unparking,
                   polls ? now + 100 * sys::kMillisecond : sys::kNever});
}

}  // namespace pinwatch::cache
