// Hits that need more than Cache::try_next_slot(), and the leases that are counted.

#include "base/scoped.h"
#include "cache/cache.h"

namespace pinwatch::cache {

// A region that is paged on demand follows its address, so it cannot be stale. Where nothing
// watches it, though, ODP would accept a hole, read-only memory or a GPU's, and fail only at the
// transfer.
bool Cache::usable(Region& region, Range bytes) {
  if (!region.is_paged() || region.is_on_gpu()) return notifier::may_use(region, bytes);
  if (!notifier::is_valid(region)) return false;
  if (region.lifetime != Lifetime::kUntilUnmapped) return true;
  const auto memory = notifier::MappingInfo::of(bytes.pages());
  if (memory.all_mapped && Planner::allows_access(memory, region.access)) return true;
  if (region.invalidate()) reclaimer_.note_invalid(region);
  return false;
}

// A GPU's driver must not be called here, so the caller has asked it before. An owned region needs
// no source.
bool Cache::usable_under_lock(Region& region, Range bytes) {
  return region.is_on_gpu() || region.is_owned() ? notifier::is_valid(region)
                                                 : usable(region, bytes);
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
    lru_.stamp(*region, flags, slot_directory.users.load(std::memory_order_relaxed) == 1);
  }
  leases_.finish_hit(*thread, *slot, *region, lease);
  return true;
}

bool Cache::try_any_slot(uintptr_t start, size_t length, uint32_t access, DomainSet domains,
                         pinwatch_lease& lease) {
  Region* region = index_.candidate(start, access);
  return hit_in_slot(region, lease, [&](uint64_t flags, const Slot* /*slot*/) {
    return SlowPathFlags::all_clear(flags) && region->ready_for(start, length, access, domains) &&
           (region->mark_id() == notifier::kNoMark || notifier::is_valid(*region));
  });
}

bool Cache::hit(const Request& request, pinwatch_lease& lease) {
  if (request.bypasses_cache()) return false;
  if (request.is_owned()) return hit_with_lock(request, lease);
  Region* const candidate = index_.candidate(request.bytes.start, request.asked);
  if (!hit_with_checks(candidate, request, lease) && !hit_with_lock(request, lease)) return false;
  prefetch(request, lease);
  return true;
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
    return region->is_valid_for_a_slot() && region->matches(request) &&
           region->accept_slot(slot, request.bytes) && usable(*region, request.bytes);
  });
}

// For an owned region, for a thread that is out of slots, and for a region that the table lacks
// under these rights.
bool Cache::hit_with_lock(const Request& request, pinwatch_lease& lease) {
  std::unique_lock guard(lock_);
  Region* region = index_.find(request);
  if (region != nullptr && region->is_on_gpu() && !region->is_owned()) {
    guard.unlock();
    notifier::gpu::check(request.bytes);
    guard.lock();
    region = index_.find(request);
  }
  if (region == nullptr || !usable_under_lock(*region, request.bytes)) return false;
  if (!region->is_owned() && index_.candidate(request.bytes.start, request.asked) != region) {
    index_.make_candidate(*region, request, arena_);
  }
  if (!region->is_owned() && !region->can_count_lease_on(request.bytes)) {
    guard.unlock();
    return hit_with_checks(region, request, lease);
  }
  lease_counted(*region, request, lease);
  ++counts_.hits;
  return true;
}

// Under the lock, for a region that is indexed or new.
void Cache::lease_counted(Region& region, const Request& request, pinwatch_lease& lease) {
  const bool is_first = !region.has_counted_lease();
  region.count_leases(1);
  const bool is_for_one_lease = region.lifetime == Lifetime::kOneLease;
  if (is_first) ledger_.move(region, is_for_one_lease ? Stage::kRetiredLeased : Stage::kLeased);
  region.is_wider_than_leased =
      !region.has_only_pages_of(request.bytes) || (!is_first && region.is_wider_than_leased);
  lease.region = &region;
  if (!region.is_owned()) return;
  if (region.is_kept_by(request.bytes)) {
    ++region.owners;
  } else {
    lease.opaque[1] = kPartOfOwnedRegion;
  }
}

// Once an owned region has no lease on all of it, nothing says that the rest keeps its pages.
void Cache::release_counted(Region& region, bool is_part) {
  CacheGuard guard(lock_);
  if (!region.has_counted_lease()) return;  // a second copy of the lease was released
  region.count_leases(-1);
  if (region.is_owned() && !is_part && --region.owners == 0) reclaimer_.unindex_now(region);
  if (!region.has_counted_lease()) reclaimer_.note_release(guard, region);
}

}  // namespace pinwatch::cache
