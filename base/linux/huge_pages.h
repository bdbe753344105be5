#pragma once

#include "base/linux/proc_bytes.h"
#include "base/range.h"
#include "base/remembered.h"

namespace pinwatch {

// AArch64 has pages of this size beside its base pages of 64 KiB.
inline constexpr size_t kLargestHugePage = size_t{16} << 30;

// What MAP_HUGETLB gives if no size is named: 2, 32 or 512 MiB by the page size, unless the kernel
// was booted with another. A hook may call it.
inline size_t default_huge_page_size() {
  return remembered([] {
    // Without /proc it is what one page of page table entries maps.
    const size_t bytes = proc_bytes(Descriptor::open("/proc/meminfo", O_RDONLY), "Hugepagesize:");
    return bytes != 0 ? bytes : page_size() / sizeof(uint64_t) * page_size();
  });
}

}  // namespace pinwatch
