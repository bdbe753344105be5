// PINWATCH_ODP_COVER: a few regions that are paged on demand, span holes and are never watched.
#include <bit>
#include <mutex>

#include "cache/miss/planner.h"

namespace pinwatch::cache {
namespace {

constexpr size_t kSmallestCover = size_t{16} << 20;
// A driver may keep a word for each page of a region.
constexpr size_t kLargestCover = size_t{64} << 30;
constexpr size_t kGrowth = 4;

// Below the end of the address space that the kernel uses without a hint. That has 47 bits on
// x86-64 and mostly 48 on AArch64, and the first thread's stack lies at its top.
uintptr_t top() { return std::bit_ceil(getauxval(AT_RANDOM)) - (uintptr_t{1} << 16); }

bool is_in_heap(Range pages) {
  const uintptr_t end = round_up(static_cast<uintptr_t>(sys::call(SYS_brk, 0)), page_size());
  return pages.end <= end && end - pages.start <= kLargestCover;
}

// The first thread's stack lies far above all other mappings, and would drag their cover there.
bool is_on_main_stack(const notifier::MappingInfo& memory) {
  return memory.mappings.overlaps(Range::clamped(getauxval(AT_RANDOM), 1));
}

// `needed`, with room to go on in the direction in which it has grown.
Range with_room(Range needed, bool upwards, size_t largest) {
  const size_t size = std::min(std::max(kGrowth * needed.size(), kSmallestCover), largest);
  const size_t room = round_down(size - needed.size(), page_size());
  if (upwards) return {needed.start, std::max(needed.end, std::min(needed.end + room, top()))};
  return {needed.start - std::min(room, needed.start - page_size()), needed.end};
}

}  // namespace

// Empty if the pages are in no allocator's memory, or too far from the rest of it.
Range Planner::widen_cover(const notifier::MappingInfo& memory, const Request& request) {
  if (memory.has_inode || memory.in_image || is_on_main_stack(memory)) return {};
  const Range pages = request.bytes.pages();
  const bool heap = is_in_heap(pages);
  const size_t largest = std::min(kLargestCover, domains_.max_region_bytes(request.domains));
  const std::lock_guard guard(covers_lock_);
  Range& cover = heap ? heap_cover_ : mappings_cover_;
  const Range needed = cover.hull(pages);
  if (needed.size() > largest) return {};
  if (needed != cover) {
    // The heap grows upwards, and new mappings come below the old.
    cover = with_room(needed, cover.empty() ? heap : pages.end > cover.end, largest);
  }
  return cover;
}

int Planner::choose_cover(Region& region, const Request& request, Plan& plan) {
  const bool is_implicit = plan.shape == Shape::kAddressSpace;
  if (is_implicit && !domains_.have_implicit_odp(request.domains)) return -EAGAIN;
  const notifier::MappingInfo memory =
      notifier::MappingInfo::of(plan.extent, notifier::MappingInfo::Images::kAsk);
  if (!memory.all_mapped || !can_page(memory, request, request.access)) return -EAGAIN;
  plan.extent = is_implicit ? Range::everything() : widen_cover(memory, request);
  if (plan.extent.empty()) return -EAGAIN;
  plan.kind = PINWATCH_KIND_ODP;
  plan.lifetime = Lifetime::kBeyondItsMemory;
  region.leave_unarmed();
  return 0;
}

}  // namespace pinwatch::cache
