#include "base/huge_pages.h"

#include <charconv>
#include <string_view>

#include "base/descriptor.h"
#include "base/range.h"

namespace pinwatch {
namespace {

// Without /proc it is what one page of page table entries maps.
[[gnu::noinline]] size_t read_default_size() {
  constexpr std::string_view kField = "Hugepagesize:";
  std::array<char, 3072> buffer{};
  sys::call(SYS_read, Descriptor::open("/proc/meminfo", O_RDONLY).get(), buffer.data(),
            buffer.size() - 1);
  std::string_view text = buffer.data();
  text.remove_prefix(std::min(text.find(kField), text.size()));
  text.remove_prefix(std::min(text.find_first_of("0123456789"), text.size()));
  size_t kibibytes = 0;
  std::from_chars(text.begin(), text.end(), kibibytes);
  return kibibytes != 0 ? kibibytes << 10 : page_size() / sizeof(uint64_t) * page_size();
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
