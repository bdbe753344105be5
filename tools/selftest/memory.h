// Memory for the selftest and the tests, and ways to lose it that no hook sees.
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <system_error>
#include <thread>

#include "base/linux/sys.h"
#include "base/range.h"

namespace pinwatch::selftest {

inline const size_t kPage = page_size();
inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = kKiB * kKiB;
inline constexpr int kReadWrite = PROT_READ | PROT_WRITE;
inline constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;

// For set-up that is not what a check is about.
inline void must(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

inline char* map(void* address, size_t bytes, int flags = kAnonymous, int file = -1,
                 int protection = kReadWrite) {
  void* pages = mmap(address, bytes, protection, flags, file, 0);
  must(pages != MAP_FAILED, "mmap");
  return static_cast<char*>(pages);
}

// Fills a hole. It replaces nothing, so it causes no event of its own.
inline char* map_again(void* address, size_t bytes) {
  return map(address, bytes, kAnonymous | MAP_FIXED_NOREPLACE);
}

inline void raw_munmap(void* address, size_t bytes) {
  must(sys::call(SYS_munmap, address, bytes) == 0, "raw munmap");
}

inline bool is_mapped(void* address, size_t bytes = 1) {
  const Range pages = Range::clamped(address_of(address), bytes).pages();
  return sys::call(SYS_msync, pages.start, pages.size(), MS_ASYNC) == 0;
}

// A mapping between two inaccessible pages, so that it merges with no other. It lies apart from
// where the kernel puts new mappings, so that a hole in it stays one.
class Pages {
 public:
  explicit Pages(size_t count, int flags = kAnonymous, int file = -1)
      : bytes_(count * kPage),
        start_(map(
            map(next_address(bytes_ + 2 * kPage), bytes_ + 2 * kPage, kAnonymous, -1, PROT_NONE) +
                kPage,
            bytes_, flags | MAP_FIXED, file)) {}
  ~Pages() { munmap(start_ - kPage, bytes_ + 2 * kPage); }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  [[nodiscard]] char* at(size_t page = 0) const { return start_ + page * kPage; }
  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] Range range() const { return Range::clamped(address_of(start_), bytes_); }

 private:
  static void* next_address(size_t bytes) {
    constexpr size_t kStep = 2 * kMiB;
    static std::atomic<size_t> used{0};
    const uintptr_t base = round_down(address_of(&errno), kStep) - (size_t{40} << 30);
    return pointer_to(base + used.fetch_add(round_up(bytes, kStep)) % (size_t{8} << 30));
  }

  size_t bytes_;
  char* start_;
};

}  // namespace pinwatch::selftest
