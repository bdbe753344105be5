// Adds domains to a cache, and removes them.
#include "cache/cache.h"
#include "trace/trace.h"

namespace pinwatch::cache {

int Cache::add_domain(const Device& device) {
  const std::lock_guard guard(changing_domains_);
  const int domain = domains_.add(device);
  if (domain > 0) may_lack_keys_.store(true, std::memory_order_relaxed);
  update_max_regions();
  return domain;
}

void Cache::update_max_regions() {
  const std::lock_guard guard(lock_);
  max_regions_ = domains_.max_regions();
}

// Registrations and deregistrations that have begun may still leave a key behind, so it looks again
// until the domain has no user.
int Cache::remove_domain(size_t domain) {
  const CallerState caller;
  const std::lock_guard guard(changing_domains_);
  if ((domains_.present() & only(domain)) == 0) return -ENODEV;
  if (domain == 0 && clients.load() != 0) return -EBUSY;
  domains_.begin_removal(domain);
  do {
    drop_keys_of(domain);
  } while (!sys::poll_until(20 * sys::kMillisecond, [&] { return !domains_.has_users(domain); }));
  const Device device = domains_.device(domain);
  if (const int error = domains_.end_removal(domain)) return error;
  update_max_regions();
  device.close();
  return 0;
}

// The list changes while the backend is called. So each region that is looked at goes to its end,
// behind all that are not.
void Cache::drop_keys_of(size_t domain) {
  std::unique_lock guard(lock_);
  for (size_t left = registered_.regions; left != 0 && !all_.empty(); --left) {
    Region& region = *all_.take_first();
    all_.append(region);
    if (!region.take_key(domain)) continue;
    const pinwatch_region shown = with_key(region, region.table.keys()[domain]);
    const trace::Registration traced = region.for_the_trace(only(domain));
    const bool pins = !region.on_demand;
    if (region.stage == Region::Stage::kIndexed) {
      if (!region.has_counted_lease()) lru_.remove(region);
      count_pins(region);
      if (!region.has_counted_lease()) lru_.add(region);
      // The module takes pages that are no longer pinned for lost.
      if (region.table.domains() == 0) retire(region);
    }
    ++counts_.deregistrations;
    guard.unlock();
    domains_.keys(domain).discard(shown);
    trace::deregistered(traced, pins);
    pin_budget::count_deregistration();
    domains_.remove_user(only(domain));
    guard.lock();
  }
  reclaim(guard, {});
}

}  // namespace pinwatch::cache
