#include "base/linux/huge_pages.h"

#include "base/linux/proc_bytes.h"
#include "base/range.h"

namespace pinwatch {
namespace {

// Without /proc it is what one page of page table entries maps.
[[gnu::noinline]] size_t read_default_size() {
  const size_t bytes = proc_bytes(Descriptor::open("/proc/meminfo", O_RDONLY), "Hugepagesize:");
  return bytes != 0 ? bytes : page_size() / sizeof(uint64_t) * page_size();
}

}  // namespace

size_t default_huge_page_size() {
  static constinit std::atomic<size_t> known{0};  // relaxed
  if (known.load(std::memory_order_relaxed) == 0) {
    known.store(read_default_size(), std::memory_order_relaxed);
  }
  return known.load(std::memory_order_relaxed);
}

}  // namespace pinwatch
