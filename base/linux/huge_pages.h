#pragma once

#include <cstddef>

namespace pinwatch {

// AArch64 has pages of this size beside its base pages of 64 KiB.
inline constexpr size_t kLargestHugePage = size_t{16} << 30;

// What MAP_HUGETLB gives if no size is named: 2, 32 or 512 MiB by the page size, unless the kernel
// was booted with another. A hook may call it.
size_t default_huge_page_size();

}  // namespace pinwatch
