// Gives regions their keys: all of a request's domains, or none.
//
// reserve() indexes a region that is watched and has no key. No hit can use it, but other requests
// find it, and the first thread to come makes the keys. So that is the same work as adding a domain
// to a cached region, and any thread can do it.
#include "cache/cache.h"
#include "trace/trace.h"

namespace pinwatch::cache {
namespace {

PINWATCH_FORK_WIPED(PerThread<bool>, adding_keys);

notifier::Paging paging_of(const pinwatch_region& region) {
  using notifier::Paging;
  if (region.kind == PINWATCH_KIND_ODP) return Paging::kOnDemand;
  return (region.access & PINWATCH_LOCAL_WRITE) != 0 ? Paging::kPinnedForWriting : Paging::kPinned;
}

}  // namespace

// A backend's callback may use the cache, and must not wait for the keys that it is making.
bool Cache::is_adding_keys() { return adding_keys.find() != nullptr; }

// Domain 0's backend gets `first` itself. `keys` goes by the domains' numbers. The module records
// the pages of `unrecorded` after the first pin, since until then it takes this thread's discards
// for page faults.
int Cache::make_keys(pinwatch_region& first, const Request& request, DomainSet set,
                     bool evicts_on_enomem, pinwatch_key* keys, Region* unrecorded) {
  const pinwatch_region wanted = first;
  const Range extent = Range::clamped(address_of(wanted.address), wanted.length);
  const size_t bytes = wanted.kind == PINWATCH_KIND_ODP ? 0 : extent.pages().size();
  // For a remote region, giving up the parked keys would only make us park them again.
  using Reserves = pin_budget::Eviction::Reserves;
  const Reserves reserves =
      (wanted.access & rights::kRemote) != 0 ? Reserves::kKeep : Reserves::kGiveUp;
  Descriptor dmabuf;  // one for all domains
  for (DomainSet left = set; left != 0; left &= left - 1) {
    const size_t domain = lowest_of(left);
    pinwatch_region other;
    pinwatch_region& shown = domain == 0 ? first : other;
    const auto attempt = [&] {
      shown = wanted;
      return request.is_cancelled() ? -ECANCELED : register_in(domain, shown, dmabuf);
    };
    auto eviction = wanted.memory == PINWATCH_MEMORY_CUDA ? pin_budget::Eviction::for_gpu(bytes)
                                                          : pin_budget::Eviction(bytes, reserves);
    const int error = evicts_on_enomem ? eviction.retry(attempt) : attempt();
    if (error != 0) {
      for_each_domain(set & ~left, [&](size_t done) {
        domains_.keys(done).discard(with_key(wanted, keys[done]));
      });
      if (request.refused != nullptr) *request.refused = only(domain);
      return error;
    }
    if (unrecorded != nullptr) {
      notifier::note_registered(*std::exchange(unrecorded, nullptr), paging_of(wanted));
    }
    pinwatch_key& key = keys[domain];
    key = {shown.lkey, 0, shown.rkey, 0, nullptr, shown.handle, shown.argument};
    const Device& device = domains_.device(domain);
    if (device.complete_key != nullptr) device.complete_key(device.backend.context, shown, key);
  }
  domains_.add_user(set);
  return 0;
}

void Cache::trace_keys(const Region& region, const Request& request, DomainSet set) {
  if (!trace::active()) return;
  for_each_domain(set, [&](size_t domain) {
    trace::count_registration();
    trace::registered(region.for_the_trace(only(domain)), !region.on_demand, request.in_background);
  });
}

// It asks the backends, so it comes before the lock. Asking about ODP can start a trial of the
// device, which a cache that has no such region must not wait for.
Cache::Joinable Cache::joinable_for(const Request& request) const {
  if (is_adding_keys() || request.bypasses_cache()) return {};
  return {.pinned = domains_.may_keep_pins(request.domains),
          .paged = has_paged_.load(std::memory_order_relaxed) &&
                   domains_.can_page(request.domains, request.access)};
}

// Takes a counted lease on a region that serves the request except for its keys.
bool Cache::join(const Request& request, Joinable joinable, pinwatch_lease& lease) {
  const size_t largest = domains_.max_region_bytes(request.domains);
  Region* const region = index_.find(request.bytes, [&](const Region& other) {
    return other.valid() && other.serves(request.bytes, request.access) &&
           other.can_count_lease_on(request.bytes) &&
           (other.on_demand ? joinable.paged : joinable.pinned) &&
           (other.address == nullptr ? domains_.have_implicit_odp(request.domains)
                                     : other.length <= largest);
  });
  if (region == nullptr || !usable_under_lock(*region, request.bytes)) return false;
  lease_counted(*region, request, lease);
  return true;
}

// It leaves the lease empty if the memory cannot be watched.
int Cache::reserve(const Request& request, pinwatch_lease& lease) {
  const Range pages = request.bytes.pages();
  Joinable joinable = joinable_for(request);
  may_lack_keys_.store(true, std::memory_order_relaxed);
  const GpuMemory gpu = find_gpu_memory(request);
  notifier::wait_for_events();
  std::unique_lock guard(lock_);
  ++counts_.misses;
  if (request.bypasses_cache() || join(request, joinable, lease) ||
      pages.size() > domains_.max_region_bytes(request.domains)) {
    return 0;
  }
  Region* const region = new_region(guard, request, gpu);
  if (region == nullptr) return -ENOMEM;
  guard.unlock();

  const Range extent = gpu ? pages.intersection(gpu.buffers) : pages;
  const notifier::Armed armed =
      gpu ? notifier::Armed{notifier::gpu::arm(*region, extent), {}}
          : notifier::arm(*region, pages, request.bytes, purpose(), notifier::Registers::kNext);
  notifier::note_registered(*region, notifier::Paging::kOnDemand);  // nothing is pinned yet
  const bool is_mapped = armed.error != -EFAULT;
  pinwatch_kind kind = PINWATCH_KIND_UNCACHED;
  if (gpu) {
    if (armed.error == 0) kind = kind_for(gpu, request);
  } else if (is_mapped && prefers_paging(armed, request.access) &&
             can_page(armed.memory, request, request.access)) {
    kind = PINWATCH_KIND_ODP;
    joinable.paged = !is_adding_keys();
  } else if (may_keep_pinned(armed, request, request.access)) {
    kind = PINWATCH_KIND_PINNED;
  }
  region->unwatched = armed.error != 0;
  region->transient = kind == PINWATCH_KIND_UNCACHED;
  region->describe_as(kind, region->transient ? request.bytes : extent, request.access, nullptr);
  region->awaits_first_pin = kind != PINWATCH_KIND_ODP;
  const bool can_be_indexed = !region->transient || (!gpu && armed.error == 0);
  // A blocking request with no region falls through to miss(), which logs the reason.
  if (region->transient && is_mapped && (can_be_indexed || request.in_background)) {
    trace::slowdown(gpu ? trace::Reason::kDeviceMemory : why_not_kept(armed, request.access));
  }

  guard.lock();
  // Another request for these bytes may have come in between.
  if (can_be_indexed && !join(request, joinable, lease) && region->publish_for_hits(request)) {
    count_in(*region);
    leases_.add_counted(*region);
    add_to_index(*region);
    lease.region = region;
    return 0;
  }
  guard.unlock();
  notifier::disarm(*region);
  guard.lock();
  pool_.give_back(region);
  return is_mapped ? 0 : -EFAULT;
}

// What fails for a wider region may work for the caller's bytes, and what cannot be pinned may be
// paged.
int Cache::complete(Request request, pinwatch_lease& lease) {
  const CallerState caller;
  const trace::Stopwatch stopwatch;
  const Domains::Use use(domains_, request.domains);
  if (!request.narrow_to(domains_.added_by(request.additions, use.got()))) {
    return release(lease), -ENODEV;
  }
  int error = 0;
  bool tries_alone = true;
  if (Region* const region = region_of(lease)) {
    const bool is_exact =
        region->has_only_pages_of(request.bytes) && region->access == request.access;
    // The rest of an invalid region may have a new owner.
    error = is_exact || region->valid() ? add_keys(*region, request) : -EAGAIN;
    tries_alone =
        error != 0 && !request.is_cancelled() &&
        (!is_exact || region->on_demand || domains_.can_page(request.domains, request.access));
    if (error != 0) release(lease);
  }
  request.is_counted = true;
  if (tries_alone) error = miss(request, lease);
  if (error == 0) prefetch(request, lease);
  return error;
}

// The caller has a counted lease. If the region is or becomes invalid, the new keys still have the
// caller's pages, and no later lease gets them.
int Cache::add_keys(Region& region, const Request& request) {
  const PerThread<bool>::Scope adding(adding_keys, true);
  std::unique_lock guard(lock_);
  keys_made_.wait(lock_, [&] {
    return (region.adding & (region.awaits_first_pin ? ~DomainSet{0} : request.domains)) == 0;
  });
  const DomainSet missing = request.domains & ~region.table.domains();
  if (missing == 0) return 0;
  if (!region.table.make_room(missing, arena_)) return -ENOMEM;
  const bool is_first_pin = region.awaits_first_pin;
  const uint64_t evictions = counts_.evictions;
  pinwatch_region wanted = with_key(region, {0, 0, 0, 0, nullptr, nullptr, request.argument});
  region.adding |= missing;
  count_pins(region);
  reclaim(guard, {.retries = 1, .scan = Scan::kIfCheap});
  if (!excess({}, nullptr).empty()) reclaimer_.wait_for_batches(guard, kCallbackTimeout);
  const bool has_evicted = counts_.evictions != evictions;
  if (region.budget == Region::Budget::kUsed) keep_to_budget(guard);
  if (guard.owns_lock()) guard.unlock();
  if (has_evicted) trace::slowdown(trace::Reason::kEvicted);

  if (is_first_pin && !notifier::prepare_to_pin(region)) {
    const std::lock_guard for_retiring(lock_);
    if (retire(region)) worker::wake();
  }
  std::array<pinwatch_key, kMostDomains> made;
  const int error =
      make_keys(wanted, request, missing, true, made.data(), is_first_pin ? &region : nullptr);

  guard.lock();
  region.adding &= ~missing;
  keys_made_.notify_all();
  if (error != 0) {
    count_pins(region);
    ++counts_.failed_registrations;
    return error;
  }
  region.awaits_first_pin = false;
  region.add_keys(missing, made);
  count_huge_pages(region, missing);
  counts_.registrations += count_of(missing);
  if (region.kind == PINWATCH_KIND_UNCACHED) counts_.uncached_registrations += count_of(missing);
  if (region.on_demand) counts_.odp_registrations += count_of(missing);
  // Its first hit makes it a candidate. Here the table's page faults would need a TLB flush, which
  // waits for every thread that is pinning.
  if (region.valid() && !region.transient && retire_covered_by(region)) {
    reclaim(guard, {.scan = Scan::kIfCheap});
  }
  guard.unlock();
  trace_keys(region, request, missing);
  return 0;
}

// Without the lock. A removal may take its domain's key meanwhile.
int Cache::drop_keys(Region& region, DomainSet& dropped) {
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

}  // namespace pinwatch::cache
