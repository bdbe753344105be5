// Hits that need more than Cache::try_next_slot(), and the counters.

#include "base/scoped.h"
#include "cache/cache.h"

namespace pinwatch::cache {

// Nothing has reported what is at the address now. ODP would accept a hole, read-only memory or a
// GPU's, and fail only at the transfer.
bool Cache::can_still_page(Region& region, Range bytes) {
  const auto memory = notifier::MappingInfo::of(bytes.pages());
  if (memory.all_mapped && allows_paging(memory, region.access)) return true;
  if (region.invalidate()) region.cache()->invalidated(region);
  return false;
}

// A region that is paged on demand follows its address, so it cannot be stale.
bool Cache::usable(Region& region, Range bytes) {
  if (!region.on_demand || region.is_on_gpu()) return notifier::may_use(region, bytes);
  return notifier::is_valid(region) && (!region.unwatched || can_still_page(region, bytes));
}

// A GPU's driver must not be called here, so hit_with_lock() has asked it before.
bool Cache::usable_under_lock(Region& region, Range bytes) {
  return region.is_on_gpu() ? notifier::is_valid(region) : usable(region, bytes);
}

// `is_usable` gets the slow-path word and the slot, which keeps the region from being reclaimed.
template <class Check>
bool Cache::hit_in_slot(Region* region, pinwatch_lease& lease, Check is_usable) {
  ThreadSlots* thread = own_slots();
  if (thread != nullptr) thread->cancel_reservation();
  // An invalid region gets no mark, which would cost a scan.
  if (region == nullptr || !region->valid()) return false;
  if (thread == nullptr) thread = claim_own_slots();
  Slot* slot = thread != nullptr ? thread->any_free() : nullptr;
  if (slot == nullptr) return false;
  slot->reserve(region);
  // Pairs with the fence in the barrier of a scan.
  if (!has_membarrier()) std::atomic_thread_fence(std::memory_order_seq_cst);
  const uint64_t flags = slow_path.word_with_events();
  leases_.mark(*region);
  if (!is_usable(flags, slot)) {
    slot->release();
    return false;
  }
  if (region->flags_seen.load(std::memory_order_relaxed) != flags) {
    lru_.stamp(*region, flags, thread->alone.load(std::memory_order_relaxed));
  }
  leases_.finish_hit(*thread, *slot, *region, lease);
  return true;
}

bool Cache::try_any_slot(uintptr_t start, size_t length, uint32_t access, DomainSet domains,
                         pinwatch_lease& lease) {
  Region* region = index_.candidate(start, access);
  return hit_in_slot(region, lease, [&](uint64_t flags, const Slot* /*slot*/) {
    return SlowPathFlags::all_clear(flags) && region->ready_for(start, length, access, domains) &&
           notifier::is_unmarked(*region);
  });
}

bool Cache::hit(const Request& request, pinwatch_lease& lease) {
  return !request.bypasses_cache() &&
         (hit_with_checks(index_.candidate(request.bytes.start, request.asked), request, lease) ||
          hit_with_lock(request, lease));
}

int Cache::acquire(Request request, pinwatch_lease& lease) {
  if (!hit(request, lease)) {
    const Domains::Use use(domains_, request.domains);
    if (!request.narrow_to(use.got())) return -ENODEV;
    if (const int error = request.error_of_a_miss()) return error;
    if (may_lack_keys_.load(std::memory_order_relaxed)) {
      const CallerState caller;
      const Joinable joinable = joinable_for(request);
      const std::lock_guard guard(lock_);
      if (join(request, joinable, lease)) ++counts_.misses;
    }
    if (lease.region != nullptr) return complete(request, lease);
    if (const int error = miss(request, lease)) return error;
  }
  prefetch(request, lease);
  return 0;
}

void Cache::prefetch(const Request& request, const pinwatch_lease& lease) {
  const Region& region = *region_of(lease);
  if ((request.flags & PINWATCH_PREFETCH) == 0 || region.kind != PINWATCH_KIND_ODP) return;
  const CallerState caller;
  const Domains::Use use(domains_, request.domains);
  for_each_domain(use.got() & region.table.domains(), [&](size_t domain) {
    const pinwatch_region other = with_key(region, region.table.keys()[domain]);
    domains_.prefetch(domain, domain == 0 ? *lease.region : other, request.bytes);
  });
}

bool Cache::hit_with_checks(Region* region, const Request& request, pinwatch_lease& lease) {
  return hit_in_slot(region, lease, [&](uint64_t /*flags*/, const Slot* slot) {
    return region->matches(request) && region->accept_slot(slot, request.bytes) &&
           usable(*region, request.bytes);
  });
}

// For a thread that is out of slots, and for a region that the table lacks under these rights.
bool Cache::hit_with_lock(const Request& request, pinwatch_lease& lease) {
  if (setup_.caches_gpu_memory) notifier::gpu::check(request.bytes);
  std::unique_lock guard(lock_);
  Region* region = index_.find(request);
  if (region == nullptr || !usable_under_lock(*region, request.bytes)) return false;
  if (index_.candidate(request.bytes.start, request.asked) != region) {
    index_.make_candidate(*region, request, arena_);
  }
  if (!region->can_count_lease_on(request.bytes)) {
    guard.unlock();
    return hit_with_checks(region, request, lease);
  }
  lease_counted(*region, request, lease);
  ++counts_.hits;
  return true;
}

// For an indexed region, under the lock.
void Cache::lease_counted(Region& region, const Request& request, pinwatch_lease& lease) {
  const bool is_first = leases_.add_counted(region);
  if (is_first) lru_.remove(region);
  region.is_wider_than_leased =
      !region.has_only_pages_of(request.bytes) || (!is_first && region.is_wider_than_leased);
  lease.region = &region;
}

void Cache::add_to(worker::Totals& totals) {
  if (const size_t domains = count_of(open_domains()); domains > 1) totals.domains += domains;
  totals.requests += background_.unfinished();
  const std::lock_guard guard(lock_);
  totals.hits += counts_.hits + leases_.hits();
  totals.misses += counts_.misses;
  totals.regions += registered_.regions;
  totals.bytes += registered_.bytes + registered_.gpu_bytes;
}

pinwatch_stats Cache::stats() {
  notifier::wait_for_events();
  const std::lock_guard guard(lock_);
  unindex_invalid();
  pinwatch_stats stats = counts_;
  stats.hits += leases_.hits();
  stats.invalidations = invalidations_.load(std::memory_order_relaxed);
  stats.regions = registered_.regions;
  stats.pinned_bytes = registered_.bytes;
  look_at_leases();
  stats.idle_pinned_bytes = lru_.bytes() - leases_.bytes_in_slots();
  domains_.for_each_present([&](FreshKeys& keys) { keys.add_to(stats); });
  stats.max_regions = max_regions_;
  stats.max_pinned_bytes = setup_.max_pinned_bytes;
  stats.gpu_bytes = registered_.gpu_bytes;
  stats.max_gpu_bytes = setup_.max_gpu_bytes;
  return stats;
}

}  // namespace pinwatch::cache
