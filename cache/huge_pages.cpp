// io_uring counts a whole huge page against RLIMIT_MEMLOCK for the first buffer in it, and nothing
// for the later ones. The limits do the same: one region, the payer, counts the rest of its huge
// pages as huge_page_bytes. The regions that share them are retired with it, since the kernel goes
// on counting a huge page while any of them pins it.
#include "base/huge_pages.h"

#include "cache/cache.h"

namespace pinwatch::cache {
namespace {

Range huge_pages_of(const Region& region) {
  return region.extent().aligned(default_huge_page_size());
}

}  // namespace

// One that the region covers is about to be retired.
bool Cache::has_payer_beside(const Region& region) const {
  return nullptr != index_.find(huge_pages_of(region), [&](const Region& other) {
    return other.huge_page_bytes != 0 && other.valid() && !region.extent().contains(other.extent());
  });
}

// After the region has got its keys for these domains.
void Cache::count_huge_pages(Region& region, DomainSet set) {
  for_each_domain(region.pins_host_memory() ? set : 0, [&](size_t domain) {
    const Device& device = domains_.device(domain);
    if (device.counted_bytes == nullptr) return;
    size_t bytes = device.counted_bytes(device.backend.context, region.table.keys()[domain]);
    if (bytes < region.page_bytes()) {
      region.shares_a_huge_page = has_payer_beside(region);
      if (!region.shares_a_huge_page) bytes = huge_pages_of(region).size();
    }
    if (bytes > region.page_bytes() + region.huge_page_bytes) {
      count_pins(region, bytes - region.page_bytes());
    }
  });
}

void Cache::retire_sharers_of_huge_pages(const Region& payer) {
  if (has_payer_beside(payer)) return;
  index_.for_each(huge_pages_of(payer), [&](Region& other) {
    if (other.shares_a_huge_page && retire(other)) ++counts_.evictions;
  });
}

}  // namespace pinwatch::cache
