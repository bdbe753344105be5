// Adds domains to a cache, and removes them.
#include "cache/cache.h"
#include "runtime/pin_budget.h"
#include "trace/trace.h"

namespace pinwatch::cache {

int Cache::add_domain(const Device& device) {
  const std::lock_guard guard(changing_domains_);
  if (device.serves_one_thread && pools.load() != 0) return -EBUSY;
  const int domain = domains_.add(device);
  if (domain > 0) may_lack_keys_.store(true, std::memory_order_relaxed);
  update_max_regions();
  return domain;
}

void Cache::update_max_regions() {
  const std::lock_guard guard(lock_);
  ledger_.set_max_regions(
      domains_.least(setup_.max_regions, domains_.present(), &Device::max_regions));
}

// Registrations and deregistrations that have begun may still leave a key behind, so it looks again
// until the domain has no user.
int Cache::remove_domain(size_t domain) {
  const CallerState caller;
  const std::lock_guard guard(changing_domains_);
  if ((domains_.present() & only(domain)) == 0) return -ENODEV;
  if (domain == 0 && pools.load() != 0) return -EBUSY;
  domains_.begin_removal(domain);
  do {
    drop_keys_of(domain);
  } while (!sys::poll_until(20 * sys::kMillisecond, [&] { return !domains_.has_users(domain); }));
  pinwatch_stats of_domain{};
  domains_.keys(domain).add_to(of_domain);
  if (const int error = domains_.end_removal(domain)) return error;
  update_max_regions();
  const std::lock_guard for_counts(lock_);
  counts_.repeated_keys += of_domain.repeated_keys;
  return 0;
}

// Regions change their stage while the backend is called, so the caller repeats this. A region that
// is passed over goes to the end of its stage's list, behind all that are still to come.
void Cache::drop_keys_of(size_t domain) {
  CacheGuard guard(lock_);
  for (Stage stage = Stage::kLeased; stage <= Stage::kRefused; stage = next_after(stage)) {
    for (size_t left = ledger_.total().regions; left != 0 && ledger_.has(stage); --left) {
      Region& region = *ledger_.regions_in(stage).first();
      ledger_.move(region, stage);
      if (!region.take_key(domain)) continue;
      const pinwatch_region shown = with_key(region, region.table.keys()[domain]);
      const trace::Registration traced = region.for_the_trace(only(domain));
      ledger_.recharge(region);
      // The module takes pages that are no longer pinned for lost.
      if (region.table.domains() == 0) reclaimer_.retire(region);
      ++counts_.deregistrations;
      guard.unlock();
      domains_.keys(domain).discard(shown);
      trace::deregistered(traced, shown.kind != PINWATCH_KIND_ODP);
      pin_budget::count_deregistration();
      domains_.remove_user(only(domain));
      guard.lock();
    }
  }
  reclaimer_.reclaim(guard);
}

}  // namespace pinwatch::cache
