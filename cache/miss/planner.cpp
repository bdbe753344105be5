#include "cache/miss/planner.h"

#include <bit>

#include "base/linux/mappings.h"
#include "runtime/fork_pins.h"
#include "runtime/pin_budget.h"
#include "trace/trace.h"

namespace pinwatch::cache {
namespace {

constexpr size_t kSmallRegionBytes = 512 << 10;  // its pages cost less to register than the call
constexpr size_t kLargestWholeAllocation = size_t{64} << 20;

void leave_uncached(Plan& plan, trace::Reason reason) {
  plan.why_not_cached = word_for(reason);
  trace::slowdown(reason);
}

}  // namespace

Choices Planner::choices_for(const Request& request) const {
  Choices choices{.gpu = find_gpu_memory(request)};
  if (request.is_owned()) {
    choices.widest = Shape::kPages;
    choices.may_page = false;
    choices.why_not_cached = "while_leased";
  } else if (request.bypasses_cache() ||
             request.bytes.pages().size() > domains_.max_region_bytes(request.domains)) {
    choices.widest = Shape::kUnwatched;
    choices.may_join = choices.may_page = false;
    choices.why_not_cached =
        request.bypasses_cache() ? "bypass" : word_for(trace::Reason::kTooLarge);
  } else if (setup_.odp == PINWATCH_ODP_COVER) {
    choices.widest = Shape::kAddressSpace;
  }
  return choices;
}

// This is the miss's one question to the driver about each buffer.
Planner::GpuMemory Planner::find_gpu_memory(const Request& request) const {
  if (request.is_owned() || request.describes_memory() || !setup_.caches_gpu_memory) {
    return {.kind = request.memory, .device = request.device};
  }
  GpuMemory gpu = notifier::gpu::find(request.bytes);
  if (!setup_.registers_as_asked) notifier::gpu::order_copies(gpu);
  return gpu;
}

// A region of GPU memory lies within the allocations that the request touches, and so need not be
// whole pages: two small allocations can share a page, and each is freed by itself.
Plan Planner::choose_extent(const Request& request, const Choices& choices) const {
  const GpuMemory& gpu = choices.gpu;
  const Range bounds = gpu ? gpu.buffers : Range::everything();
  const Range pages = request.bytes.pages().intersection(bounds);
  if (choices.widest != Shape::kAligned && choices.widest != Shape::kMerged) {
    return {pages, request.access, choices.widest, request.bytes.size()};
  }
  if (request.is_chunk || (!gpu && !fork_pins::heap_survives_extra_pins())) {
    return {pages, request.access};
  }
  const Range aligned =
      choices.widest == Shape::kAligned ? align(request, gpu) : request.bytes.pages();
  Plan plan = merge(request, gpu, aligned);
  plan.extent = plan.extent.intersection(bounds);
  if (plan.extent != pages || plan.access != request.access) {
    plan.shape = aligned.intersection(bounds) != pages ? Shape::kAligned : Shape::kMerged;
  }
  return plan;
}

size_t Planner::largest_region(const Request& request, const GpuMemory& gpu) const {
  const size_t times = std::max<size_t>(setup_.times_counted(request.domains), 1);
  const size_t limit = gpu ? setup_.max_gpu_bytes : setup_.max_pinned_bytes / times;
  return std::min(domains_.max_region_bytes(request.domains), limit);
}

// A framework cuts its tensors from a GPU's allocations, so the next request is likely to be for
// other bytes of the same one. Four such regions must fit the limit, or they would evict each
// other.
Range Planner::align(const Request& request, const GpuMemory& gpu) const {
  const size_t largest = largest_region(request, gpu);
  Range bytes = request.bytes.aligned(setup_.alignment);
  const size_t budget = setup_.gpu_bytes_for_widening;
  const size_t most =
      std::min({kLargestWholeAllocation, budget / 4, setup_.max_gpu_bytes / 4, largest});
  if (gpu && !request.is_exact && most > page_size()) {
    const Range whole = gpu.buffers.size() <= most
                            ? gpu.buffers
                            : request.bytes.aligned(std::bit_floor(most)).intersection(gpu.buffers);
    if (pin_budget::on_gpus.load() + whole.size() <= budget) bytes = bytes.hull(whole);
  }
  if (gpu) bytes = bytes.intersection(gpu.buffers);
  return bytes.size() <= largest ? bytes : request.bytes.pages();
}

// Widens the request's pages to the regions that they overlap and can merge with.
//
// Merging registers pages again, and a chain of requests that overlap would do so without end. So
// each miss earns a credit of the bytes that it asks for, a merge spends what it adds to the
// request, and the new region keeps the rest. Regions that cannot pay stand side by side, and so do
// those that have keys of other domains.
//
// The pieces of an array share one page at most. A larger overlap suggests a heap whose blocks come
// back with other bounds. That miss earns twice the credit, and merges with small neighbours too,
// unless that would add a right, or keep a remote key working after its buffer's unmap.
Plan Planner::merge(const Request& request, const GpuMemory& gpu, Range pages) const {
  Plan plan{pages, request.access, Shape::kPages, request.bytes.size()};
  if (!setup_.merges || !index_.overlaps(pages)) return plan;
  const size_t largest = largest_region(request, gpu);
  const Region* const reused = index_.find(pages, [&](const Region& other) {
    return other.valid() && other.extent().intersection(pages).size() > page_size();
  });
  if (reused) plan.merge_credit *= 2;
  index_.for_each(reused ? pages.with_edges() : pages, [&](const Region& other) {
    const bool is_alike = other.access == request.access && !other.is_remote();
    if (!other.extent().overlaps(pages) && (other.length > kSmallRegionBytes || !is_alike)) return;
    const Range both = plan.extent.hull(other.extent());
    const size_t cost = both.size() - plan.extent.size();
    const size_t credit = plan.merge_credit + other.merge_credit;
    if (other.valid() && other.lifetime == Lifetime::kUntilPagesChange && !other.is_chunk &&
        other.memory == gpu.kind && (!gpu || other.extent().overlaps(gpu.buffers)) &&
        other.has_only(request.domains) && both.size() <= largest && cost <= credit &&
        rights::can_merge(other.access, plan.access)) {
      plan = {both, plan.access | other.access, Shape::kPages, credit - cost};
    }
  });
  return plan;
}

int Planner::watch_and_choose_kind(Region& region, const Request& request, const Choices& choices,
                                   Plan& plan) {
  if (plan.shape <= Shape::kCover) return choose_cover(region, request, plan);
  plan.why_not_cached = choices.why_not_cached;
  if (request.is_owned()) {
    // The caller's promise is enough. A change of host memory that is reported anyway still ends
    // the sharing, as a fork must on a kernel that copies pinned pages.
    request.describes_memory() ? region.leave_unarmed()
                               : notifier::arm_without_source(region, request.bytes);
    plan.extent = request.bytes;
    plan.shape = Shape::kPages;
    plan.lifetime = Lifetime::kOwned;
    return 0;
  }
  const GpuMemory& gpu = choices.gpu;
  region.being_planned_for = &request;
  int error = gpu ? choose_on_gpu(region, request, choices, plan)
                  : choose_on_host(region, request, choices, plan);
  if (error == 0 && is_for_the_preloads_window(plan) &&
      (gpu || plan.kind != PINWATCH_KIND_PINNED)) {
    error = -EOPNOTSUPP;
  }
  // Only a region that is watched and stays may have more than the request's pages.
  if (is_widened(plan.shape) && plan.lifetime != Lifetime::kUntilPagesChange) error = -EAGAIN;
  if (plan.kind == PINWATCH_KIND_UNCACHED) plan.extent = request.bytes;
  if (error != 0 || plan.lifetime == Lifetime::kOneLease) {
    notifier::disarm(region);
  }
  return error;
}

// A backend would refuse rights that the request itself does not need, maybe on another thread.
bool Planner::asks_for_too_much(const Plan& plan, const notifier::MappingInfo& memory) const {
  return (is_widened(plan.shape) || is_for_the_preloads_window(plan)) &&
         !allows_access(memory, plan.access);
}

int Planner::choose_on_host(Region& region, const Request& request, const Choices& choices,
                            Plan& plan) const {
  using notifier::Purpose;
  const bool is_unwatched = plan.shape == Shape::kUnwatched;
  const bool wants_paging = setup_.wants_paging();
  // With the cache bypassed, the address need not mean anything to this process's page tables. Here
  // and below, a plan that is left as it came is for an uncached region with one lease.
  if (request.bypasses_cache()) return 0;
  const notifier::Armed armed =
      is_unwatched ? notifier::Armed{-EOPNOTSUPP, notifier::MappingInfo::of(plan.extent)}
                   : notifier::arm(region, plan.extent, request.bytes,
                                   wants_paging ? Purpose::kWatch : Purpose::kCache,
                                   notifier::Registers::kNext);
  if (!armed.memory.all_mapped) return -EFAULT;
  const bool is_watched = armed.error == 0;
  const bool could_go_stale =
      armed.error == -EOPNOTSUPP || may_lose_pages_unseen(armed.memory, plan.access);
  const bool prefers_paging = !is_unwatched && (wants_paging || could_go_stale);

  if ((prefers_paging || !choices.may_pin) && choices.may_page &&
      can_page(armed.memory, request, plan.access)) {
    plan.kind = PINWATCH_KIND_ODP;
    if (is_unwatched) return 0;
    plan.lifetime = is_watched ? Lifetime::kUntilPagesChange : Lifetime::kUntilUnmapped;
    return 0;
  }
  if (!choices.may_pin) return -EOPNOTSUPP;
  if (is_watched && !could_go_stale && domains_.may_keep_pins(request.domains)) {
    if (asks_for_too_much(plan, armed.memory)) return -EAGAIN;
    plan.kind = PINWATCH_KIND_PINNED;
    plan.lifetime = Lifetime::kUntilPagesChange;
  } else if (plan.shape == Shape::kPages) {
    leave_uncached(plan, why_not_cached(armed, plan.access));
    // Its lease is the caller's promise that the bytes keep their pages, so it can serve the
    // requests inside it. A program under the preload has promised nothing by its registration.
    // With manual progress, a part's release would leave private pages pinned for a fork.
    const bool may_share = could_go_stale || !domains_.progress.is_manual();
    if (is_watched && may_share && !setup_.registers_as_asked) {
      plan.lifetime = Lifetime::kWhileLeased;
    }
  }
  return 0;
}

// The backend decides on a range with a hole, since one that is rounded up to whole pages can be
// registered. The driver moves the pages of managed memory with no event, which only ODP follows.
int Planner::choose_on_gpu(Region& region, const Request& request, const Choices& choices,
                           Plan& plan) const {
  const GpuMemory& gpu = choices.gpu;
  if (!choices.may_pin) return -EOPNOTSUPP;
  if (plan.shape == Shape::kUnwatched) return 0;
  const bool is_managed = gpu.kind == PINWATCH_MEMORY_CUDA_MANAGED;
  const bool may_stay =
      gpu.all_mapped && may_keep_gpu_memory() &&
      (!is_managed || (choices.may_page && domains_.can_page(request.domains, request.access)));
  if (may_stay && notifier::gpu::arm(region, plan.extent, gpu) == 0) {
    plan.kind = is_managed ? PINWATCH_KIND_ODP : PINWATCH_KIND_PINNED;
    plan.lifetime = Lifetime::kUntilPagesChange;
  } else if (plan.shape == Shape::kPages) {
    leave_uncached(plan, may_stay ? trace::Reason::kChanging : trace::Reason::kDeviceMemory);
  }
  return 0;
}

// What fails for a wider region may work for the caller's pages. What cannot be pinned may be
// paged, and the other way round.
bool Planner::rule_out(const Region& region, const Request& request, Choices& choices) const {
  choices.may_join = false;
  if (region.has_only_pages_of(request.bytes) && region.access == request.access) {
    (region.is_paged() ? choices.may_page : choices.may_pin) = false;
    choices.widest = std::max(choices.widest, Shape::kPages);
  } else {
    choices.widest = std::max(choices.widest, std::min(next_after(region.shape), Shape::kPages));
  }
  // In the background the bytes may have a new owner by now, so no watch may be armed on them.
  if (request.in_background) choices.widest = Shape::kUnwatched;
  return !request.is_cancelled() &&
         (choices.may_pin || (choices.may_page && !region.is_on_gpu() &&
                              domains_.can_page(request.domains, request.access)));
}

// Such a region must stay, or it saves nothing. It is pinned for writing, which the program may not
// have asked for.
bool Planner::is_for_the_preloads_window(const Plan& plan) const {
  return setup_.registers_as_asked && (plan.access & PINWATCH_WINDOW_BIND) != 0;
}

// An unmodified program's allocation must not fail for memory that it has freed unseen.
bool Planner::may_keep_gpu_memory() const {
  return !setup_.registers_as_asked || !notifier::gpu::is_bypassed();
}

bool Planner::allows_access(const notifier::MappingInfo& memory, uint32_t access) {
  return !memory.device_memory && !memory.unknown &&
         !(memory.read_only && (access & PINWATCH_LOCAL_WRITE) != 0);
}

// A raw mprotect may have outdated what is remembered. The device is asked first, since a fresh
// look at the memory is wasted if it has no ODP.
bool Planner::can_page(const notifier::MappingInfo& memory, const Request& request,
                       uint32_t access) const {
  return (memory.remembered || allows_access(memory, access)) &&
         domains_.can_page(request.domains, access) &&
         (!memory.remembered || allows_access(notifier::MappingInfo::of(memory.mappings), access));
}

// Only the module sees O_TRUNC, another process's truncation or hole, and a write with O_DIRECT.
// Even then, what a device writes to a shared mapping is sure to reach the disk only once the pages
// are unpinned.
bool Planner::may_lose_pages_unseen(const notifier::MappingInfo& memory, uint32_t access) const {
  if (!memory.others_can_discard) return false;
  if (notifier::mode().module) {
    const bool writes_back = memory.shared && (access & PINWATCH_LOCAL_WRITE) != 0;
    return writes_back && !setup_.caches_disk_files && memory.is_on_a_disk();
  }
  if (!setup_.caches_disk_files && !setup_.caches_shared_memory) return true;
  if (memory.file_backed && !notifier::mode().watches_files) return true;
  return memory.is_on_a_disk() ? !setup_.caches_disk_files : !setup_.caches_shared_memory;
}

bool Planner::stays_only_while_leased(const notifier::MappingInfo& memory,
                                      const Request& request) const {
  return may_lose_pages_unseen(memory, request.access) &&
         !can_page(memory, request, request.access);
}

trace::Reason Planner::why_not_cached(const notifier::Armed& armed, uint32_t access) const {
  if (armed.error != 0) return armed.reason();
  if (!may_lose_pages_unseen(armed.memory, access)) return trace::Reason::kForkProtection;
  return armed.memory.is_on_a_disk() ? trace::Reason::kDiskFile : trace::Reason::kSharedMemory;
}

}  // namespace pinwatch::cache
