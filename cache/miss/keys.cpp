// The last step of a miss. It gives a region the keys of all of a request's domains, or of none.
#include "cache/cache.h"
#include "runtime/fork_pins.h"
#include "runtime/pin_budget.h"
#include "trace/trace.h"

namespace pinwatch::cache {
namespace {

PINWATCH_FORK_WIPED(PerThread<bool>, adding_keys);

notifier::Paging pinning_of(const pinwatch_region& region) {
  using notifier::Paging;
  return (region.access & PINWATCH_LOCAL_WRITE) != 0 ? Paging::kPinnedForWriting : Paging::kPinned;
}

pin_budget::Eviction eviction_for(const Region& region) {
  using pin_budget::Eviction;
  const size_t bytes = region.is_paged() ? 0 : region.extent().pages().size();
  // For a remote region, giving up the parked keys would only make us park them again.
  return Eviction(bytes, is_in_a_device(region),
                  region.is_remote() ? Eviction::ParkedKeys::kKeep : Eviction::ParkedKeys::kGiveUp,
                  region.cache());
}

void trace_keys(const Region& region, const Request& request, DomainSet set) {
  for_each_domain(trace::active() ? set : 0, [&](size_t domain) {
    trace::count_registration();
    trace::registered(region.for_the_trace(only(domain)), !region.is_paged(),
                      request.in_background);
  });
}

}  // namespace

// A backend's callback may use the cache, and must not wait for the keys that it is making.
bool Cache::is_adding_keys() { return adding_keys.find() != nullptr; }

// The caller has a counted lease. If the region becomes invalid meanwhile, the new keys still have
// the caller's pages, and no later lease gets them.
int Cache::add_keys(CacheGuard& guard, Region& region, Request& request, const GpuMemory& gpu) {
  const bool is_wider = !region.has_only_pages_of(request.bytes);
  keys_made_.wait(lock_, [&] {
    return (region.adding & (region.table.domains() == 0 ? ~DomainSet{0} : request.domains)) == 0;
  });
  const DomainSet missing = request.domains & ~region.table.domains();
  if (missing == 0) return 0;
  if (!region.table.make_room(missing, arena_)) return -ENOMEM;
  const bool is_first = region.table.domains() == 0;
  // The rest of an invalid region may have a new owner. A fork allows no new pin of free blocks.
  if (is_wider &&
      (!region.valid() || (is_first && region.pins_private_pages() && fork_pins::is_forking()))) {
    return -EAGAIN;
  }
  region.adding |= missing;
  ledger_.recharge(region);
  const bool has_evicted = reclaimer_.make_room(guard, region);
  guard.unlock();
  if (has_evicted) trace::slowdown(trace::Reason::kEvicted);

  std::array<pinwatch_key, kMostDomains> made;
  const int error = make_keys(region, request, gpu, missing, is_first, made.data());

  guard.lock();
  region.adding &= ~missing;
  keys_made_.notify_all();
  if (error != 0) {
    ledger_.recharge(region);
    ++counts_.failed_registrations;
    return error;
  }
  region.add_keys(missing, made);
  reclaimer_.count_huge_pages(region, missing);
  counts_.registrations += count_of(missing);
  if (region.kind == PINWATCH_KIND_UNCACHED) counts_.uncached_registrations += count_of(missing);
  if (region.is_paged()) counts_.odp_registrations += count_of(missing);
  if (region.valid() && region.kind != PINWATCH_KIND_UNCACHED) {
    // A job leaves that to the first hit. The table's page faults would need a TLB flush, which
    // waits for every thread that is pinning.
    if (!request.is_of_a_job()) index_.make_candidate(region, request, arena_);
    if (reclaimer_.retire_covered_by(region)) reclaimer_.reclaim(guard, Urgency::kIfCheap);
  }
  guard.unlock();
  trace_keys(region, request, missing);
  const bool is_too_large =
      region.kind == PINWATCH_KIND_UNCACHED
          ? region.extent().pages().size() > domains_.max_region_bytes(request.domains)
          : region.lifetime == Lifetime::kWhileLeased;
  if (is_too_large && !request.bypasses_cache() && !request.is_owned()) {
    trace::slowdown(trace::Reason::kTooLarge);
  }
  return 0;
}

// Calls the backends, without the lock. `keys` goes by the domains' numbers.
int Cache::make_keys(Region& region, Request& request, const GpuMemory& gpu, DomainSet set,
                     bool is_first, pinwatch_key* keys) {
  const bool others_may_wait = !is_first || region.is_of_a_job;
  std::optional<PerThread<bool>::Scope> adding;
  if (others_may_wait) adding.emplace(adding_keys, true);
  if (has_manual_progress()) domains_.progress.note_owner();
  const bool is_first_pin = is_first && !region.is_paged();
  if (is_first_pin && region.is_of_a_job && !notifier::prepare_to_pin(region) &&
      region.invalidate()) {
    reclaimer_.note_invalid(region);
  }
  // A narrower region is tried before anything is evicted for pages that nobody has asked for.
  const bool may_evict = !is_first || !is_widened(region.shape);
  const pinwatch_key no_key{0, 0, 0, 0, nullptr, nullptr, request.argument};
  Descriptor exported;  // one for all domains
  for (DomainSet left = set; left != 0; left &= left - 1) {
    const size_t domain = lowest_of(left);
    // Domain 0's backend gets the same struct as the lease and its deregister, where that is safe.
    pinwatch_region copy = with_key(region, no_key);
    pinwatch_region& shown = domain == 0 && !others_may_wait ? region : copy;
    const auto attempt = [&] {
      return request.is_cancelled() ? -ECANCELED
                                    : register_in(domain, shown, request, gpu, exported);
    };
    if (const int error = may_evict ? eviction_for(region).retry(attempt) : attempt()) {
      for_each_domain(set & ~left, [&](size_t done) {
        domains_.keys(done).discard(with_key(region, keys[done]));
      });
      request.refused = only(domain);
      return error;
    }
    // Until it has recorded the pages, the module mistakes this thread's discards for page faults.
    if (is_first_pin && left == set) notifier::note_registered(region, pinning_of(region));
    keys[domain] = {shown.lkey, 0, shown.rkey, 0, nullptr, shown.handle, shown.argument};
    const Device& device = domains_.device(domain);
    if (device.complete_key != nullptr) {
      device.complete_key(device.backend.context, shown, keys[domain]);
    }
  }
  domains_.add_user(set);
  return 0;
}

// The first domain that wants a dma-buf of ours exports it. No window can be bound to such a
// region. The caller's dma-buf is never replaced by the address, where other memory may lie.
int Cache::register_in(size_t domain, pinwatch_region& region, const Request& request,
                       const GpuMemory& gpu, Descriptor& exported) {
  const auto with = [&](int dmabuf, uint64_t offset) {
    region.dmabuf_fd = dmabuf;
    region.dmabuf_offset = offset;
    const int error = domains_.keys(domain).register_range(region, request.is_owned());
    region.dmabuf_fd = -1;
    return error;
  };
  if (request.dmabuf >= 0) return with(request.dmabuf, request.dmabuf_offset);
  const Device::Export wish = domains_.device(domain).dmabuf;
  if (region.memory == PINWATCH_MEMORY_CUDA && wish != Device::Export::kNotWanted &&
      !setup_.registers_as_asked && (region.access & PINWATCH_WINDOW_BIND) == 0) {
    const Range extent = Range::clamped(address_of(region.address), region.length);
    if (!exported.valid()) exported = notifier::gpu::export_dmabuf(gpu, extent);
    if (exported.valid()) {
      const int error = with(exported.get(), extent.start % page_size());
      if (error == 0 || wish == Device::Export::kWanted) return error;
    }
  }
  return domains_.keys(domain).register_range(region, request.is_owned());
}

}  // namespace pinwatch::cache
