#pragma once

#include <cstdint>

namespace pinwatch::cache {

// Whether the file system with this device number keeps its files in memory alone, as tmpfs does.
// Any other can drop a page from the page cache while it is pinned, and no source reports that.
bool keeps_files_in_memory(uint64_t device);

}  // namespace pinwatch::cache
