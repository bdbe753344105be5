#include "hooks/stubs.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "base/containers/arena.h"

namespace pinwatch::hooks {
namespace {

// By this another copy of pinwatch knows a page of stubs. It stands for the layout of PageHeader
// and of SystemCall.
constexpr uint64_t kStubPageMark = 0x3162757473'7770;  // "pwstub1"

// In the place of a page's first stub.
struct PageHeader {
  uint64_t mark;
  FirstHandler* handler;
  std::array<uint64_t, 2> unused;
};

// A child inherits these, as it does the code that leads there.
constinit std::array<uintptr_t, 32> pages{};
constinit std::array<std::atomic<uintptr_t>, 256> sites{};

Range reach_of(uintptr_t site) { return {site - std::min(site, kReach), site + kReach}; }

uintptr_t map_page(uintptr_t hint, Range within) {
  const long page = sys::call(SYS_mmap, hint, page_size(), PROT_READ | PROT_EXEC,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page < 0) return 0;
  if (within.contains(Range::clamped(static_cast<uintptr_t>(page), page_size()))) {
    return static_cast<uintptr_t>(page);
  }
  sys::call(SYS_munmap, page, page_size());
  return 0;
}

// The kernel's own choice is too far away once the program has mapped much. Then the page goes
// right below the lowest mapping in reach, or right above another. The break must be able to grow.
uintptr_t map_page_within(Range reach) {
  uintptr_t page = map_page(0, reach);
  const Range at_break =
      Range::clamped(static_cast<uintptr_t>(sys::call(SYS_brk, 0)), 0).with_edges();
  MappingReader reader;
  Mapping below;
  if (page != 0 || reader.find(reach.start, below) != 0) return page;
  page = map_page(below.range.start - page_size(), reach);
  for (Mapping above;
       page == 0 && below.range.end < reach.end && reader.find(below.range.end, above) == 0;
       below = above) {
    const Range gap{below.range.end, above.range.start};
    if (!gap.empty() && !gap.overlaps(at_break.pages())) page = map_page(gap.start, reach);
  }
  return page;
}

// The same site gets the same stub again, as after another patcher has restored its bytes.
uintptr_t place_stub(const Site& site, CodeWriter& writer) {
  const Range reach = reach_of(site.address);
  for (uintptr_t& page : pages) {
    if (page == 0) {
      page = map_page_within(reach);
      const auto header = std::bit_cast<Stub>(PageHeader{kStubPageMark, &first_handler(), {}});
      if (page == 0 || !writer.write(page, header)) return 0;
    }
    if (!reach.contains(Range::clamped(page, page_size()))) continue;
    for (uintptr_t place = page + sizeof(Stub); place < page + kSmallestPageSize;
         place += sizeof(Stub)) {
      const Stub stub = make_stub(site, place);
      if (*pointer_to<Stub>(place) == stub) return place;
      if (*pointer_to<Stub>(place) == Stub{}) return writer.write(place, stub) ? place : 0;
    }
  }
  return 0;
}

FirstHandler* handler_of_stub(uintptr_t stub) {
  const auto* const header = pointer_to<PageHeader>(round_down(stub, kSmallestPageSize));
  return stub != 0 && header->mark == kStubPageMark ? header->handler : nullptr;
}

bool has_hook(const Site& site, Calls calls) {
  if (site.shape == Site::Shape::kCancellable) {
    return handler_of_stub(target_of_call(site.address)) == nullptr;
  }
  return site.shape == Site::Shape::kAnyNumber ||
         std::ranges::count(kMemoryCalls, site.number) != 0 ||
         (calls == Calls::kAll && std::ranges::count(kOtherCalls, site.number) != 0);
}

}  // namespace

bool divert(Range code, Site::Shape shape, Calls calls, CodeWriter& writer) {
  while (const std::optional<Site> site = find_site(code, shape)) {
    if (has_hook(*site, calls)) {
      const uintptr_t stub = place_stub(*site, writer);
      if (stub == 0 || !write_jump(*site, stub, writer)) return false;
      auto* const free = std::find(sites.begin(), sites.end(), uintptr_t{0});
      if (free != sites.end() && diverted_site_in(Range::clamped(site->address, 1)) == 0) {
        free->store(site->address);
      }
    }
    if (shape != Site::Shape::kFixedNumber) break;
    code.start = site->address + 4;  // no site is shorter
  }
  return true;
}

uintptr_t diverted_site_in(Range range) {
  for (const uintptr_t site : sites) {
    if (site == 0 || range.contains(Range::clamped(site, 1))) return site;
  }
  return 0;
}

FirstHandler* handler_of(Range function) {
  FirstHandler* found = nullptr;
  for (uintptr_t address = function.start; found == nullptr && address < function.end; ++address) {
    found = handler_of_stub(target_of_site(address));
  }
  return found;
}

}  // namespace pinwatch::hooks
