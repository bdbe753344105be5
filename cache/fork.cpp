// What a cache does before a fork. runtime/fork_pins.h has the reasons.
#include "cache/cache.h"

namespace pinwatch::cache {
namespace {

// Whether the program would have each of its pages pinned without a cache too. A slot does not show
// which bytes were asked for.
bool is_pinned_as_asked(const Region& region) {
  return region.is_taken.load() ||
         (!region.is_wider_than_leased && (region.has_counted_lease() || region.adding != 0));
}

}  // namespace

// A leased region stays, so that a pool goes on serving the transfers inside it.
void Cache::unpin_for_fork(CacheGuard& guard) {
  look_at_leases();
  lru_.for_each([&](Region& region) {
    if (!region.pins_private_pages() || leases_.in_slot(region) || !retire(region)) return;
    ++counts_.evictions;
    unpinned_for_fork_at_ = sys::now();
  });
  reclaim(guard, {.retries = SIZE_MAX});
  reclaimer_.wait_for_batches(guard, kCallbackTimeout);
}

bool Cache::finish_unpinning_for_fork() {
  const Domains::Use use(domains_, PINWATCH_ALL_DOMAINS);
  const bool leases_are_in_use = !background_.may_hold_freed_memory();
  std::unique_lock guard(lock_);
  // A ring with IORING_SETUP_SINGLE_ISSUER refuses the worker thread, and may accept this one.
  if (domains_.all_of(use.got(), [](const Device& device) { return device.takes_no_lock; })) {
    reclaimer_.wait_for_batches(guard, kCallbackTimeout);  // the worker may be trying just now
    unpin_for_fork(guard);
  }
  bool is_clear = sys::now() - unpinned_for_fork_at_ > kLateUnpinning ||
                  domains_.all_of(use.got(), [](const Device& one) { return !one.unpins_late; });
  all_.for_each([&](const Region& region) {
    is_clear &= !region.pins_private_pages() || (leases_are_in_use && is_pinned_as_asked(region));
  });
  return is_clear;
}

}  // namespace pinwatch::cache
