#include "cache/domains/fresh_keys.h"

#include <bit>
#include <mutex>
#include <numeric>
#include <tuple>

#include "base/scoped.h"
#include "cache/client.h"
#include "cache/rights.h"
#include "runtime/pin_budget.h"
#include "runtime/worker.h"

namespace pinwatch::cache {
namespace {

constexpr int kAttempts = 16;
constexpr sys::Nanos kRetryDelay = 100 * sys::kMillisecond;

// No peer was ever given its address, so a parked key reaches nothing.
constinit std::array<std::byte, 2 * kLargestPageSize> room_for_own_page{};

bool is_remote(const pinwatch_region& region) { return (region.access & rights::kRemote) != 0; }

auto fields_of(const pinwatch_region& region) {
  const auto& [a, b, c, d, e, f, g, h, i, j, k, l] = region;
  return std::tie(a, b, c, d, e, f, g, h, i, j, k, l);
}

void show(const Device& device, const pinwatch_region& region, bool is_made) {
  if (key_observer != nullptr && (device.protection_domain != nullptr || device.ring >= 0)) {
    key_observer(device.protection_domain, device.ring, region, is_made);
  }
}

}  // namespace

constinit KeyObserver* key_observer = nullptr;

int FreshKeys::call_register(pinwatch_region& region) const {
  pinwatch_region allowed = region;
  const int result = device_.backend.register_range(device_.backend.context, &region);
  const auto keys_of = [](pinwatch_region& one) {
    return std::tie(one.lkey, one.rkey, one.handle);
  };
  if (result != 0) keys_of(region) = keys_of(allowed);
  keys_of(allowed) = keys_of(region);
  // The backend may fill in only those three. Other threads read the rest, so it is written only
  // to undo a change.
  if (fields_of(region) != fields_of(allowed)) region = allowed;
  if (result == 0) show(device_, region, true);
  return as_error(result);
}

int FreshKeys::call_deregister(const pinwatch_region& region) const {
  const PerThread<bool>::Scope scope(in_deregister_, true);
  show(device_, region, false);
  return as_error(device_.backend.deregister(device_.backend.context, &region));
}

int FreshKeys::register_range(pinwatch_region& region, bool is_owned) {
  if (!is_remote(region) && !device_.adds_remote_rights) return call_register(region);
  const int error = register_with_fresh_key(region, !is_owned);
  const bool trials_take_the_room =
      (error == -ENOMEM || error == -EAGAIN) && due_at() != sys::kNever;
  if (!is_owned || (error != -ENOKEY && !trials_take_the_room)) return error;
  if (trials_take_the_room) unpark_some();
  return call_register(region);
}

int FreshKeys::register_with_fresh_key(pinwatch_region& region, bool may_wait) {
  const pinwatch_region wanted = region;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const bool after_trial = sys::now() < tries_until_.load(std::memory_order_relaxed);
    const int of_trials = after_trial ? park_repeats(wanted) : 0;
    if (of_trials != 0 && of_trials != -E2BIG) return of_trials;
    if (const int error = call_register(region)) return error;
    if (region.rkey == 0 || !quarantine_.holds(region.rkey)) return 0;
    const uint32_t key = region.rkey;
    if (call_deregister(region) != 0) deregister_later(region);
    region.lkey = region.rkey = 0;
    region.handle = nullptr;
    if (of_trials == -E2BIG) {
      if (!may_wait) break;
      sys::poll_until(2 * quarantine_.duration(), [&] {
        sys::sleep_for(sys::kMillisecond);
        return !quarantine_.holds(key);
      });
    }
    if (after_trial) keys_go_by_size_.store(true, std::memory_order_relaxed);
    repeats_.fetch_add(1, std::memory_order_relaxed);
    tries_until_.store(sys::now() + quarantine_.duration(), std::memory_order_relaxed);
  }
  return -ENOKEY;
}

// The key goes into quarantine twice: before, since the driver may give the key to another thread
// at once, and after, since the quarantine begins when the key has stopped working.
int FreshKeys::deregister(const pinwatch_region& region) const {
  if (is_remote(region)) quarantine_.add(region.rkey);
  const int error = call_deregister(region);
  if (is_remote(region)) quarantine_.add(region.rkey);
  return error;
}

void FreshKeys::discard(const pinwatch_region& region) {
  if (deregister(region) != 0) deregister_later(region);
}

void FreshKeys::deregister_later(const pinwatch_region& region) {
  if (Parked* later = reserve(SIZE_MAX)) {
    later->region = region;
    later->region.dmabuf_fd = -1;
    later->is_trial = false;
    park(*later, 0);
  }
}

// Under the lock. False if the trials would go over the limit for a region that pins no host memory
// itself. Idle regions make room for them.
bool FreshKeys::pin_scratch(size_t order, const pinwatch_region& wanted) {
  const size_t bytes = Range::clamped(address_of(wanted.address), wanted.length).pages().size();
  const size_t growth = bytes - std::min(bytes, pinned_of_scratch_[order]);
  const size_t all = std::reduce(pinned_of_scratch_.begin(), pinned_of_scratch_.end()) + growth;
  if (growth != 0 && wanted.memory != PINWATCH_MEMORY_HOST && all > setup_.max_pinned_bytes) {
    return false;
  }
  pinned_of_scratch_[order] += growth;
  if (setup_.shares_budget) pin_budget::used += growth;
  if (pin_budget::is_exceeded()) worker::wake();
  return true;
}

// -E2BIG: it would pin too much. The caller has reserved a record, which keeps the memory mapped.
int FreshKeys::place_trial(const pinwatch_region& wanted, pinwatch_region& trial) {
  trial = {};
  trial.address = pointer_to(round_up(address_of(room_for_own_page.data()), page_size()));
  trial.length = page_size();
  trial.access = wanted.access;
  trial.kind = PINWATCH_KIND_UNCACHED;
  trial.dmabuf_fd = -1;
  if (!keys_go_by_size_.load(std::memory_order_relaxed) || wanted.address == nullptr) return 0;
  const size_t offset = address_of(wanted.address) % page_size();
  const auto order =
      static_cast<size_t>(std::bit_width(std::max(offset + wanted.length, page_size()) - 1));
  const std::lock_guard guard(lock_);
  if (order >= scratch_.size()) return -ENOMEM;
  if (wanted.kind != PINWATCH_KIND_ODP && !pin_scratch(order, wanted)) return -E2BIG;
  if (scratch_[order] == nullptr) scratch_[order] = map_private(size_t{1} << order);
  trial.address = pointer_to(address_of(scratch_[order]) + offset);
  trial.length = wanted.length;
  if (wanted.kind == PINWATCH_KIND_ODP) trial.kind = PINWATCH_KIND_ODP;
  return scratch_[order] != nullptr ? 0 : -ENOMEM;
}

// Parks trials until the driver's next key is not in quarantine, if the driver is predictable.
int FreshKeys::park_repeats(const pinwatch_region& wanted) {
  // Their number is limited, since each counts against RLIMIT_MEMLOCK.
  const size_t most = std::clamp<size_t>(setup_.max_pinned_bytes / 4 / page_size(), 16, 65536);
  for (uint32_t previous = 0;;) {
    Parked* trial = reserve(most);
    if (trial == nullptr) return -ENOKEY;
    trial->is_trial = true;
    const int placing = place_trial(wanted, trial->region);
    if (const int error = placing == 0 ? call_register(trial->region) : placing) {
      drop(*trial);
      return error;
    }
    const uint32_t key = trial->region.rkey;
    if (!quarantine_.holds(key)) {
      if (call_deregister(trial->region) == 0) {
        drop(*trial);
      } else {
        park(*trial, 0);
      }
      return 0;
    }
    park(*trial, quarantine_.duration());
    tries_until_.store(sys::now() + quarantine_.duration(), std::memory_order_relaxed);
    if (std::exchange(previous, key) == key) return -ENOKEY;  // it has only the one
  }
}

FreshKeys::Parked* FreshKeys::reserve(size_t most) {
  const std::lock_guard guard(lock_);
  Parked* parked = reserved_ < most ? pool_.take(arena_) : nullptr;
  if (parked != nullptr) ++reserved_;
  return parked;
}

void FreshKeys::drop(Parked& reserved) {
  const std::lock_guard guard(lock_);
  if (std::exchange(reserved.was_refused, false)) --refused_;
  pool_.give_back(&reserved);
  if (--reserved_ != 0) return;
  for (size_t order = 0; order < scratch_.size(); ++order) {
    const size_t pinned = std::exchange(pinned_of_scratch_[order], 0);
    if (pinned != 0 && setup_.shares_budget) pin_budget::used -= pinned;
    if (scratch_[order] != nullptr) {
      unmap_private(std::exchange(scratch_[order], {}), size_t{1} << order);
    }
  }
}

void FreshKeys::park(Parked& reserved, sys::Nanos duration) {
  const std::lock_guard guard(lock_);
  if (parked_.empty() || duration == 0) worker::wake();
  reserved.until = sys::now() + std::max(duration, kRetryDelay);
  if (duration == 0) {
    if (!std::exchange(reserved.was_refused, true)) ++refused_;
    parked_.prepend(reserved);
  } else {
    parked_.append(reserved);
  }
}

int FreshKeys::unpark(sys::Nanos due_by) {
  const CallerState caller;
  std::unique_lock guard(lock_);
  const bool is_for_refused = due_by == kOnlyRefused;
  const bool waits = is_for_refused || due_by == sys::kNever;
  const auto first_is_due = [&] {
    unparked_.wait(lock_,
                   [&] { return !waits || unparking_ == 0 || (is_for_refused && refused_ == 0); });
    const Parked* const first = parked_.first();
    return first != nullptr && (is_for_refused ? first->was_refused : first->until <= due_by);
  };
  while (first_is_due()) {
    Parked& first = *parked_.take_first();
    ++unparking_;
    guard.unlock();
    const int error = first.is_trial ? call_deregister(first.region) : deregister(first.region);
    if (error != 0) {
      park(first, 0);
    } else {
      drop(first);
      pin_budget::count_deregistration();
    }
    guard.lock();
    --unparking_;
    unparked_.notify_all();
    if (error != 0) return error;
  }
  return 0;
}

sys::Nanos FreshKeys::due_at() {
  const std::lock_guard guard(lock_);
  return parked_.empty() ? sys::kNever : parked_.first()->until;
}

void FreshKeys::add_to(pinwatch_stats& stats) {
  const std::lock_guard guard(lock_);
  stats.repeated_keys += repeats_.load(std::memory_order_relaxed);
  stats.parked_keys += reserved_;
}

}  // namespace pinwatch::cache
