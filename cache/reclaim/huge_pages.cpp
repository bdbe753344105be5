// io_uring counts a whole huge page against RLIMIT_MEMLOCK for as long as any buffer is in it. The
// limits do the same. Of the regions that have a part of a huge page, one pays for the rest of it.
// When that one is retired, a leased one pays in its place. If there is none, the others are
// retired too, since only that frees anything.
#include "base/linux/huge_pages.h"

#include "cache/reclaim/reclaimer.h"

namespace pinwatch::cache {
namespace {

// The huge pages of a region's two ends. The second is empty if it is the first.
std::array<Range, 2> huge_pages_of(const Region& region) {
  const Range all = region.extent().aligned(default_huge_page_size());
  const Range first = Range::clamped(all.start, default_huge_page_size());
  return {first, first == all ? Range{} : Range{all.end - default_huge_page_size(), all.end}};
}

// Where the region's flag for one of those is.
bool& pays_for(Region& region, Range huge_page) {
  return region.huge_pages.pays_for_end[huge_page == huge_pages_of(region)[0] ? 0 : 1];
}

bool has_a_part_of(const Region& region, Range huge_page) {
  return region.huge_pages.is_in_some && !region.extent().pages().contains(huge_page);
}

}  // namespace

void Reclaimer::pay_for_huge_page(Region& region, Range huge_page) {
  pays_for(region, huge_page) = true;
  const size_t rest = huge_page.size() - huge_page.intersection(region.extent().pages()).size();
  region.huge_pages.bytes += rest;
  ledger_.recharge(region);
  if (!region.has_counted_lease() && !region.counts_against_limits()) evict(region);
}

void Reclaimer::count_huge_pages(Region& region, DomainSet set) {
  if (!region.pins_host_memory() || region.huge_pages.is_in_some) return;
  size_t counted = 0;
  for_each_domain(set, [&](size_t domain) {
    const Device& device = domains_.device(domain);
    if (device.counted_bytes == nullptr) return;
    const size_t bytes = device.counted_bytes(device.backend.context, region.table.keys()[domain]);
    region.huge_pages.is_in_some |= bytes != region.page_bytes();
    counted = std::max(counted, bytes);
  });
  if (!region.huge_pages.is_in_some) return;
  for (const Range huge_page : huge_pages_of(region)) {
    if (huge_page.empty() || !has_a_part_of(region, huge_page)) continue;
    const Region* const payer = records_.index_.find(huge_page, [&](Region& other) {
      return has_a_part_of(other, huge_page) && pays_for(other, huge_page);
    });
    if (payer == nullptr) pay_for_huge_page(region, huge_page);
  }
  // A page of hugetlbfs can be larger than the default.
  if (counted > region.page_bytes() + region.huge_pages.bytes) {
    region.huge_pages.bytes = counted - region.page_bytes();
    ledger_.recharge(region);
  }
}

// For a region that has just left the index.
void Reclaimer::pass_huge_pages_on(Region& payer) {
  for (const Range huge_page : huge_pages_of(payer)) {
    if (huge_page.empty() || !pays_for(payer, huge_page)) continue;
    Region* const leased = records_.index_.find(huge_page, [&](const Region& other) {
      return other.valid() && has_a_part_of(other, huge_page) && leases_.is_leased(other);
    });
    if (leased != nullptr) {
      pay_for_huge_page(*leased, huge_page);
      continue;
    }
    records_.index_.for_each(huge_page, [&](Region& other) {
      if (has_a_part_of(other, huge_page)) evict(other);
    });
  }
}

}  // namespace pinwatch::cache
