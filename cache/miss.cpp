// Builds a region: watch first, pin second, publish last.

#include "base/linux/mappings.h"
#include "base/scoped.h"
#include "cache/cache.h"
#include "runtime/fork_pins.h"
#include "trace/trace.h"

namespace pinwatch::cache {
namespace {

constexpr size_t kSmallRegionBytes = 512 << 10;  // its pages cost less to register than the call

bool is_on_a_disk(const notifier::MappingInfo& memory) {
  return memory.device != 0 && !keeps_files_in_memory(memory.device);
}

}  // namespace

int Cache::miss(const Request& request, pinwatch_lease& lease) {
  const CallerState caller;
  const trace::Stopwatch stopwatch;
  const Plan exact{request.bytes.pages(), request.access};
  // In the background the bytes may have a new owner by now, so no watch may be armed on them.
  const bool may_cache = !request.bypasses_cache() && !request.in_background;
  const bool cacheable =
      may_cache && exact.pages.size() <= domains_.max_region_bytes(request.domains);

  const GpuMemory gpu = find_gpu_memory(request);
  notifier::wait_for_events();  // so that the plan has no region whose pages are gone
  std::unique_lock guard(lock_);
  if (!request.is_counted) ++counts_.misses;
  const uint64_t evictions = counts_.evictions;
  Region* region = new_region(guard, request, gpu);
  if (region == nullptr) return -ENOMEM;
  const Plan aligned = cacheable ? plan(request, setup_.alignment, gpu) : exact;
  const Plan merged =
      cacheable && setup_.alignment > page_size() ? plan(request, page_size(), gpu) : aligned;
  guard.unlock();

  int error = 0;
  if (gpu) {
    error = build_on_gpu(*region, request, gpu, aligned, cacheable);
  } else {
    error = cacheable ? build_on_host(*region, request, aligned, merged)
                      : build_uncached(*region, request, exact);
  }
  if (error == 0) trace_keys(*region, request, request.domains);
  const bool is_too_large = region->kind == PINWATCH_KIND_UNCACHED ? !cacheable : region->transient;
  if (error == 0 && is_too_large && may_cache) {
    trace::slowdown(trace::Reason::kTooLarge);
  }

  guard.lock();
  if (error != 0) {
    pool_.give_back(region);
    return error;
  }
  publish(guard, *region, request);
  lease.region = region;
  const bool has_evicted = counts_.evictions != evictions;
  guard.unlock();
  if (has_evicted) trace::slowdown(trace::Reason::kEvicted);
  return 0;
}

int Cache::build_on_host(Region& region, const Request& request, Plan aligned, Plan merged) {
  const Plan exact{request.bytes.pages(), request.access, request.bytes.size()};
  int error = setup_.odp == PINWATCH_ODP_COVER ? build_cover(region, request) : -EAGAIN;
  if (error != 0 && aligned != exact) error = build_widened(region, request, aligned);
  if (error != 0 && merged != aligned && merged != exact) {
    error = build_widened(region, request, merged);
  }
  return error != 0 ? build_exact(region, request, merged == exact ? merged : exact) : 0;
}

// Where there is no memory for another, an idle region is evicted. Another thread's miss may take
// its place first.
Region* Cache::new_region(CacheGuard& guard, const Request& request, const GpuMemory& gpu) {
  Region* region = pool_.take(arena_);
  for (int attempt = 0; region == nullptr && attempt < 8; ++attempt) {
    reclaim(guard, {.evict = {1, 1}});
    region = pool_.take(arena_);
  }
  if (region == nullptr) return nullptr;
  if (!region->table.make_room(request.domains, arena_)) {
    pool_.give_back(region);
    return nullptr;
  }
  region->set_cache(*this);
  region->invalidate();  // so that it can be published only after it was armed
  region->stage = Region::Stage::kPrivate;
  region->unwatched = region->covers = region->awaits_first_pin = region->transient = false;
  region->is_chunk = request.is_chunk;
  region->being_built_for = &request;
  region->memory = gpu.kind;
  region->device = gpu.device;
  region->is_wider_than_leased = region->is_in_huge_pages = false;
  region->pays_for_huge_page = {};
  region->huge_page_bytes = 0;
  region->pins = 0;
  region->merge_credit = 0;
  return region;
}

// The request, widened to the alignment and to the regions that it overlaps and can merge with.
//
// Merging registers pages again, and a chain of requests that overlap would do so without end. So
// each miss earns a credit of the bytes that it asks for, a merge spends what it adds to the
// request, and the new region keeps the rest. Regions that cannot pay stand side by side, and so do
// those that have keys of other domains.
//
// The pieces of an array share one page at most. A larger overlap suggests a heap whose blocks come
// back with other bounds. That miss earns twice the credit, and merges with small neighbours too,
// unless that would add a right, or keep a remote key working after its buffer's unmap.
Cache::Plan Cache::plan(const Request& request, size_t alignment, const GpuMemory& gpu) {
  if (request.is_chunk || (!gpu && !fork_pins::heap_survives_extra_pins())) {
    return {request.bytes.pages(), request.access};
  }
  const size_t largest =
      std::min(domains_.max_region_bytes(request.domains),
               gpu ? setup_.max_gpu_bytes : setup_.max_pinned_bytes / pins_for(request.domains));
  Plan plan{request.bytes.aligned(alignment), request.access, request.bytes.size()};
  if (plan.pages.size() > largest) plan.pages = request.bytes.pages();
  if (!setup_.merges) return plan;
  const Range pages = plan.pages;
  const Region* const reused = index_.find(pages, [&](const Region& other) {
    return other.valid() && other.extent().intersection(pages).size() > page_size();
  });
  if (reused) plan.merge_credit *= 2;
  index_.for_each(reused ? pages.with_edges() : pages, [&](const Region& other) {
    const bool is_alike = other.access == request.access && !other.is_remote();
    if (!other.extent().overlaps(pages) && (other.length > kSmallRegionBytes || !is_alike)) return;
    const Range both = plan.pages.hull(other.extent());
    const size_t cost = both.size() - plan.pages.size();
    const size_t credit = plan.merge_credit + other.merge_credit;
    if (other.valid() && other.kind != PINWATCH_KIND_UNCACHED && !other.unwatched &&
        !other.covers && !other.is_chunk && other.memory == gpu.kind &&
        (!gpu || other.extent().overlaps(gpu.buffers)) && other.has_only(request.domains) &&
        both.size() <= largest && cost <= credit && rights::can_merge(other.access, plan.access)) {
      plan = {both, plan.access | other.access, credit - cost};
    }
  });
  return plan;
}

// It gives up at the first error, since the exact request may still succeed.
int Cache::build_widened(Region& region, const Request& request, Plan plan) {
  const notifier::Armed armed =
      notifier::arm(region, plan.pages, request.bytes, purpose(), notifier::Registers::kNext);
  int error = armed.error;
  if (error == 0 && prefers_paging(armed, plan.access) &&
      can_page(armed.memory, request, plan.access)) {
    error = register_as(PINWATCH_KIND_ODP, region, request, plan, false);
  } else if (error == 0) {
    error = may_keep_pinned(armed, request, plan.access)
                ? register_as(PINWATCH_KIND_PINNED, region, request, plan, false)
                : -EOPNOTSUPP;
  }
  if (error != 0) notifier::disarm(region);
  return error;
}

int Cache::build_exact(Region& region, const Request& request, Plan plan) {
  const notifier::Armed armed =
      notifier::arm(region, plan.pages, request.bytes, purpose(), notifier::Registers::kNext);
  region.unwatched = armed.error != 0;
  const auto page = [&] {
    return can_page(armed.memory, request, plan.access) &&
           register_as(PINWATCH_KIND_ODP, region, request, plan, true) == 0;
  };
  int error = -EFAULT;
  if (armed.error != -EFAULT) {
    const bool pages_first = prefers_paging(armed, plan.access);
    if (pages_first && page()) return 0;
    error = register_as(may_keep_pinned(armed, request, plan.access) ? PINWATCH_KIND_PINNED
                                                                     : PINWATCH_KIND_UNCACHED,
                        region, request, plan, true);
    if (error != 0 && !pages_first && page()) return 0;
  }
  // An uncached region that is watched serves the requests inside it until its release. A program
  // under the preload has promised nothing by its registration, so there it serves none.
  const bool stays_private = region.unwatched || setup_.registers_as_asked;
  if (error != 0 || (region.kind == PINWATCH_KIND_UNCACHED && stays_private)) {
    notifier::disarm(region, notifier::Again::kSoonIfAFile);
  }
  if (error == 0 && region.kind == PINWATCH_KIND_UNCACHED) {
    trace::slowdown(why_not_kept(armed, plan.access));
  }
  return error;
}

// With the cache bypassed, the address need not mean anything to this process's page tables.
int Cache::build_uncached(Region& region, const Request& request, Plan plan) {
  if (request.bypasses_cache()) {
    return register_as(PINWATCH_KIND_UNCACHED, region, request, plan, true);
  }
  const notifier::MappingInfo memory = notifier::MappingInfo::of(plan.pages);
  if (!memory.all_mapped) return -EFAULT;
  const int error = register_as(PINWATCH_KIND_UNCACHED, region, request, plan, true);
  if (error == 0 || !request.in_background || !can_page(memory, request, plan.access) ||
      register_as(PINWATCH_KIND_ODP, region, request, plan, true) != 0) {
    return error;
  }
  return 0;
}

// With ODP, registering read-only memory for writing would succeed, and the transfer would fail.
bool Cache::allows_paging(const notifier::MappingInfo& memory, uint32_t access) {
  return !memory.device_memory && !memory.unknown &&
         !(memory.read_only && (access & PINWATCH_LOCAL_WRITE) != 0);
}

bool Cache::can_page(const notifier::MappingInfo& memory, const Request& request,
                     uint32_t access) const {
  return (memory.remembered || allows_paging(memory, access)) &&
         domains_.can_page(request.domains, access) &&
         (!memory.remembered || allows_paging(notifier::MappingInfo::of(memory.mappings), access));
}

notifier::Purpose Cache::purpose() const {
  const bool pages = setup_.odp == PINWATCH_ODP_PREFER || setup_.odp == PINWATCH_ODP_COVER;
  return pages ? notifier::Purpose::kWatch : notifier::Purpose::kCache;
}

// Only the module sees O_TRUNC, another process's truncation or hole, and a write with O_DIRECT.
// Even then, what a device writes to a shared mapping is sure to reach the disk only once the pages
// are unpinned.
bool Cache::may_lose_pages_unseen(const notifier::MappingInfo& memory, uint32_t access) const {
  if (!memory.others_can_discard) return false;
  if (notifier::has_module()) {
    const bool writes_back = memory.shared && (access & PINWATCH_LOCAL_WRITE) != 0;
    return writes_back && !setup_.caches_disk_files && is_on_a_disk(memory);
  }
  if (!setup_.caches_disk_files && !setup_.caches_shared_memory) return true;
  if (memory.file_backed && !notifier::sees_own_truncations()) return true;
  return is_on_a_disk(memory) ? !setup_.caches_disk_files : !setup_.caches_shared_memory;
}

bool Cache::stays_only_while_leased(const notifier::MappingInfo& memory,
                                    const Request& request) const {
  return may_lose_pages_unseen(memory, request.access) &&
         !can_page(memory, request, request.access);
}

bool Cache::may_keep_pinned(const notifier::Armed& armed, const Request& request,
                            uint32_t access) const {
  return armed.error == 0 && !may_lose_pages_unseen(armed.memory, access) &&
         domains_.may_keep_pins(request.domains);
}

trace::Reason Cache::why_not_kept(const notifier::Armed& armed, uint32_t access) const {
  if (armed.error != 0) return armed.reason();
  if (!may_lose_pages_unseen(armed.memory, access)) return trace::Reason::kForkProtection;
  return is_on_a_disk(armed.memory) ? trace::Reason::kDiskFile : trace::Reason::kSharedMemory;
}

bool Cache::prefers_paging(const notifier::Armed& armed, uint32_t access) const {
  return purpose() == notifier::Purpose::kWatch || armed.error == -EOPNOTSUPP ||
         may_lose_pages_unseen(armed.memory, access);
}

int Cache::register_as(pinwatch_kind kind, Region& region, const Request& request, Plan plan,
                       bool evicts_on_enomem) {
  region.describe_as(kind, kind == PINWATCH_KIND_UNCACHED ? request.bytes : plan.pages, plan.access,
                     request.argument);
  region.adding = request.domains;
  region.pins = pins_for(request.domains);
  region.transient = kind == PINWATCH_KIND_UNCACHED || exceeds_a_limit(region);
  region.merge_credit = plan.merge_credit;
  region.is_wider_than_leased = !region.has_only_pages_of(request.bytes);
  make_room(region);

  const bool must_be_exact =
      region.is_wider_than_leased && region.pins_private_pages() && fork_pins::is_forking();
  const int error = must_be_exact ? -EAGAIN
                                  : make_keys(region, request, request.domains, evicts_on_enomem,
                                              region.table.to_fill(), nullptr);
  if (error != 0) {
    const std::lock_guard guard(lock_);
    region.adding = 0;
    forget_registration(region);
    if (!must_be_exact) ++counts_.failed_registrations;
  } else if (kind != PINWATCH_KIND_UNCACHED || !region.unwatched) {
    using notifier::Paging;
    notifier::note_registered(region, region.on_demand ? Paging::kOnDemand : Paging::kPinned);
  }
  return error;
}

// A region whose pages changed while it was built still pins the caller's, and is used just once.
void Cache::publish(CacheGuard& guard, Region& region, const Request& request) {
  PINWATCH_ASSERT(!region.has_counted_lease());
  leases_.add_counted(region);
  region.table.add(std::exchange(region.adding, 0));
  const size_t keys = count_of(request.domains);
  counts_.registrations += keys;
  count_huge_pages(region, request.domains);
  const bool is_published = region.publish_for_hits(request);
  if (!is_published) {
    region.kind = PINWATCH_KIND_UNCACHED;
    region.leave_budget();
  }
  if (region.kind == PINWATCH_KIND_UNCACHED) {
    counts_.uncached_registrations += keys;
    // Most have no other user, so the first request inside it makes it a candidate.
    if (is_published) add_to_index(region);
    return;
  }
  if (region.on_demand) counts_.odp_registrations += keys;
  const bool merged = !region.transient && retire_covered_by(region);
  add_to_index(region);
  index_.make_candidate(region, request, arena_);
  if (merged) reclaim(guard, {.scan = Scan::kIfCheap});
}

void Cache::add_to_index(Region& region) {
  index_.insert(region);
  if (region.on_demand) has_paged_.store(true, std::memory_order_relaxed);
  lru_.set_near_limit(kept_.regions >= max_regions_ / 2 ||
                      kept_.bytes >= setup_.max_pinned_bytes / 2 ||
                      kept_.gpu_bytes >= setup_.max_gpu_bytes / 2);
  if (region.is_remote() && region.unwatched) ++unwatched_remote_regions_;
  if (expires(region) && expiring_regions_++ == 0 && next_idle_check_ == sys::kNever) {
    worker::wake();
  }
}

}  // namespace pinwatch::cache
