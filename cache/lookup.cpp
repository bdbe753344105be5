// Hits that need more than Cache::try_first_slot(), and the indexes that they search.
#include <cerrno>

#include "base/saved_errno.h"
#include "base/threads.h"
#include "cache/cache.h"

namespace pinwatch::cache {
namespace {

// A region that is paged on demand follows its address, so it cannot be stale.
bool usable(Region& region, Range bytes) {
  if (!region.on_demand) return notifier::may_use(region, bytes, true);
  notifier::settle();
  return region.valid();
}

bool matches(const Region& region, const Request& request) {
  return region.valid() && region.serves(request.bytes, request.access);
}

// A hit reads the zeroes around a blank entry as if they were a region.
static_assert(sizeof(notifier::Watch) + sizeof(HitFields) <= RadixTable<pinwatch_region>::kMargin);

}  // namespace

Cache::Cache(const Setup& setup) : setup_(setup) { hits_.open(); }

bool Cache::try_any_slot(uintptr_t start, size_t length, uint32_t access, pinwatch_lease& lease) {
  Slot& first = own_slots().slots[0];
  if (const Slot::Contents left = first.look(); left.region != nullptr && left.reserved) {
    first.release();
  }
  auto* region = static_cast<Region*>(table_.find(key_of(start, access)));
  Slot* slot = region != nullptr ? find_free_slot() : nullptr;
  if (slot == nullptr) return false;
  slot->reserve(region);
  const uint64_t gate = notifier::process.gate.word();
  if (!notifier::Gate::is_open(gate) || !region->ready_for(start, length, access)) {
    slot->release();
    return false;
  }
  if (region->gate_seen.load(std::memory_order_relaxed) != gate) stamp(*region, gate);
  finish_hit(own_slots(), *slot, *region, lease);
  return true;
}

// `gate` is the gate's word from before the clock is read.
void Cache::stamp(Region& region, uint64_t gate) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  const uint64_t clock = clock_.load(kRelaxed);
  const ThreadSlots& thread = own_slots();
  const bool every_time = near_limit_.load(kRelaxed) && thread.alone.load(kRelaxed);
  if (every_time || region.last_used.load(kRelaxed) < clock) {
    region.last_used.store(clock + thread.hits[hits_.index()].load(kRelaxed) % kClockStep,
                           kRelaxed);
  }
  if (!every_time && notifier::Gate::is_open(gate)) region.gate_seen.store(gate, kRelaxed);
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
  auto* region = static_cast<Region*>(table_.find(key_of(request.bytes.start, request.asked)));
  Slot* slot = region != nullptr ? find_free_slot() : nullptr;
  if (slot == nullptr) return false;
  slot->reserve(region);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // pairs with the one in barrier()
  if (!matches(*region, request) || !usable(*region, request.bytes)) {
    slot->release();
    return false;
  }
  stamp(*region, notifier::Gate::kNeverSeen);
  finish_hit(own_slots(), *slot, *region, lease);
  return true;
}

// For a thread that is out of slots, and for a region that the table lacks under these rights.
bool Cache::hit_with_lock(const Request& request, pinwatch_lease& lease) {
  const std::lock_guard guard(lock_);
  Region* region =
      by_address_.find(request.bytes, [&](const Region& other) { return matches(other, request); });
  if (region == nullptr || !usable(*region, request.bytes)) return false;
  if (table_.find(key_of(request.bytes.start, request.asked)) != region) {
    enter_in_table(*region, request);
  }
  if (region->counted_leases.fetch_add(1, std::memory_order_relaxed) == 0) unfile(*region);
  ++counted_leases_;
  ++counts_.hits;
  lease.region = region;
  return true;
}

// A cover can be the whole address space, so it is entered piece by piece, as it is used.
void Cache::enter_in_table(Region& region, const Request& request) {
  constexpr size_t kPiece = size_t{1} << 30;
  const Range piece = Range::clamped(request.bytes.start, 1).aligned(kPiece);
  const Range bytes = region.covers ? region.extent().intersection(piece) : region.extent();
  table_.insert(keys_of(bytes, request.asked), &region, arena_);
}

// It comes with the counted lease of the thread that built it.
void Cache::index(Region& region, const Request& request) {
  region.stage = Region::Stage::kIndexed;
  region.IntervalNode<ByAddress>::key = region.extent();
  by_address_.insert(region);
  enter_in_table(region, request);
  near_limit_.store(
      kept_.regions >= setup_.max_regions / 2 || kept_.bytes >= setup_.max_pinned_bytes / 2,
      std::memory_order_relaxed);
  if (region.is_remote() && region.unwatched) ++unwatched_remote_regions_;
  if (expires(region) && expiring_regions_++ == 0 && next_idle_check_ == sys::kNever) {
    janitor::wake();
  }
}

void Cache::unindex(Region& region) {
  region.stage = Region::Stage::kRetired;
  by_address_.remove(region);
  table_.remove(keys_of(region.extent(), region.access), &region);
  if ((region.access & PINWATCH_LOCAL_WRITE) != 0) {
    table_.remove(keys_of(region.extent(), region.access & ~uint32_t{PINWATCH_LOCAL_WRITE}),
                  &region);
  }
  if (region.counted_leases.load(std::memory_order_relaxed) == 0) unfile(region);
  leave_budget(region);
  if (region.is_remote() && region.unwatched) --unwatched_remote_regions_;
  if (expires(region)) --expiring_regions_;
}

// Hits change a region's stamp but not its place here. evict() puts that right when it matters.
void Cache::file_by_age(Region& region) {
  region.IntervalNode<ByAge>::key =
      Range::clamped(region.last_used.load(std::memory_order_relaxed), 1);
  by_age_.insert(region);
  bytes_by_age_ += region.pinned_bytes();
}

void Cache::unfile(Region& region) {
  by_age_.remove(region);
  bytes_by_age_ -= region.pinned_bytes();
}

// Returns a stamp that is later than every earlier hit's, and earlier than every later one's.
uint64_t Cache::step_clock() {
  const uint64_t clock = clock_.load(std::memory_order_relaxed) + kClockStep;
  clock_.store(clock, std::memory_order_relaxed);
  notifier::process.gate.next_epoch();
  return clock - 1;
}

void Cache::add_to(janitor::Totals& totals) {
  const std::lock_guard guard(lock_);
  totals.hits += counts_.hits + hits_.total();
  totals.misses += counts_.misses;
  totals.regions += registered_.regions;
  totals.bytes += registered_.bytes;
}

pinwatch_stats Cache::stats() {
  notifier::settle();
  const std::lock_guard guard(lock_);
  collect();
  pinwatch_stats stats = counts_;
  stats.hits += hits_.total();
  stats.invalidations = invalidations_.load(std::memory_order_relaxed);
  stats.regions = registered_.regions;
  stats.pinned_bytes = registered_.bytes;
  stats.idle_pinned_bytes = bytes_by_age_ - scan_slots();
  keys_.add_to(stats);
  stats.max_regions = setup_.max_regions;
  stats.max_pinned_bytes = setup_.max_pinned_bytes;
  return stats;
}

}  // namespace pinwatch::cache
