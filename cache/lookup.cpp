// Hits that need more than Cache::try_first_slot(), and the counters.

#include "base/scoped.h"
#include "cache/cache.h"

namespace pinwatch::cache {
namespace {

// A region that is paged on demand follows its address, so it cannot be stale.
bool usable(Region& region, Range bytes) {
  if (!region.on_demand) return notifier::may_use(region, bytes, true);
  notifier::wait_for_events();
  return region.valid();
}

}  // namespace

bool Cache::try_any_slot(uintptr_t start, size_t length, uint32_t access, pinwatch_lease& lease) {
  Slot& first = own_slots().slots[0];
  if (const Slot::Contents left = first.look(); left.region != nullptr && left.reserved) {
    first.release();
  }
  Region* region = index_.candidate(start, access);
  Slot* slot = region != nullptr ? find_free_slot() : nullptr;
  if (slot == nullptr) return false;
  slot->reserve(region);
  const uint64_t flags = slow_path.word();
  if (!SlowPathFlags::all_clear(flags) || !region->ready_for(start, length, access)) {
    slot->release();
    return false;
  }
  if (region->flags_seen.load(std::memory_order_relaxed) != flags) stamp(*region, flags);
  leases_.finish_hit(own_slots(), *slot, *region, lease);
  return true;
}

void Cache::stamp(Region& region, uint64_t flags) {
  const ThreadSlots& thread = own_slots();
  lru_.stamp(region, flags, leases_.hits_of(thread), thread.alone.load(std::memory_order_relaxed));
}

int Cache::acquire(const Request& request, pinwatch_lease& lease) {
  if ((request.flags & PINWATCH_BYPASS_CACHE) != 0 ||
      !(hit_with_checks(request, lease) || hit_with_lock(request, lease))) {
    if ((request.flags & PINWATCH_LOOKUP_ONLY) != 0) return -ENOENT;
    if (const int error = miss(request, lease)) return error;
  }
  if ((request.flags & PINWATCH_PREFETCH) != 0) prefetch(*lease.region, request.bytes);
  return 0;
}

// It is only advice: the transfer faults the pages in anyway.
void Cache::prefetch(const pinwatch_region& region, Range bytes) {
  const pinwatch_backend& backend = setup_.backend;
  if (region.kind != PINWATCH_KIND_ODP || backend.prefetch == nullptr ||
      cannot_prefetch_.load(std::memory_order_relaxed)) {
    return;
  }
  const NoCancellation no_cancellation;
  const SavedErrno saved;
  if (backend.prefetch(backend.context, &region, bytes.pointer(), bytes.size()) == -EOPNOTSUPP) {
    cannot_prefetch_.store(true, std::memory_order_relaxed);
  }
}

bool Cache::hit_with_checks(const Request& request, pinwatch_lease& lease) {
  Region* region = index_.candidate(request.bytes.start, request.asked);
  Slot* slot = region != nullptr ? find_free_slot() : nullptr;
  if (slot == nullptr) return false;
  slot->reserve(region);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // pairs with barrier_if_needed()
  if (!region->matches(request) || !usable(*region, request.bytes)) {
    slot->release();
    return false;
  }
  stamp(*region, SlowPathFlags::kNeverSeen);
  leases_.finish_hit(own_slots(), *slot, *region, lease);
  return true;
}

// For a thread that is out of slots, and for a region that the table lacks under these rights.
bool Cache::hit_with_lock(const Request& request, pinwatch_lease& lease) {
  const std::lock_guard guard(lock_);
  Region* region = index_.find(request);
  if (region == nullptr || !usable(*region, request.bytes)) return false;
  if (index_.candidate(request.bytes.start, request.asked) != region) {
    index_.make_candidate(*region, request, arena_);
  }
  if (leases_.add_counted(*region)) lru_.remove(*region);
  ++counts_.hits;
  lease.region = region;
  return true;
}

void Cache::add_to(worker::Totals& totals) {
  const std::lock_guard guard(lock_);
  totals.hits += counts_.hits + leases_.hits();
  totals.misses += counts_.misses;
  totals.regions += registered_.regions;
  totals.bytes += registered_.bytes;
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
  stats.idle_pinned_bytes = lru_.bytes() - leases_.scan();
  keys_.add_to(stats);
  stats.max_regions = setup_.max_regions;
  stats.max_pinned_bytes = setup_.max_pinned_bytes;
  return stats;
}

}  // namespace pinwatch::cache
