// The oracle for "never stale": real pinned pages, read by the kernel through a fixed buffer.
#pragma once

#include <array>
#include <fstream>

#include "examples/loopback/io_uring.h"
#include "tests/support/fake_device.h"
#include "tools/selftest/arrival.h"

namespace pinwatch::test {

using selftest::arrives;

// With a table whose buffers can be replaced, as from Linux 5.13.
inline bool has_io_uring() {
  io_uring ring{};
  if (io_uring_queue_init(1, &ring, 0) != 0) return false;
  const iovec none{};
  const int error = io_uring_register_buffers_tags(&ring, &none, nullptr, 1);
  io_uring_queue_exit(&ring);
  return error == 0;
}

#define SKIP_WITHOUT_IO_URING()                             \
  if (!pinwatch::test::has_io_uring())                      \
  GTEST_SKIP() << "the kernel refuses io_uring, or is too " \
                  "old"

// What the kernel has pinned for a ring. VmPin leaves that out for a privileged process. Older
// kernels show an empty entry at the highest address.
inline size_t pinned_bytes_of(const loopback::IoUring& ring) {
  std::ifstream info("/proc/self/fdinfo/" + std::to_string(ring.descriptor()));
  size_t bytes = 0;
  for (std::string word; info >> word;) {
    const size_t slash = word.find('/');
    if (word.starts_with("0x") && !word.starts_with("0xffffffffffffffff") &&
        slash != std::string::npos) {
      bytes += std::stoull(word.substr(slash + 1));
    }
  }
  return bytes;
}

class PinnedCache {
 public:
  explicit PinnedCache(const pinwatch_cache_options& options = default_options()) {
    errno = -pinwatch_cache_open_io_uring(ring_.descriptor(), &options, &cache_);
    must(errno == 0, "pinwatch_cache_open_io_uring");
  }
  ~PinnedCache() { EXPECT_EQ(pinwatch_cache_close(cache_), 0); }
  PinnedCache(const PinnedCache&) = delete;
  PinnedCache& operator=(const PinnedCache&) = delete;

  operator pinwatch_cache*() const { return cache_; }  // NOLINT(google-explicit-constructor)
  loopback::IoUring& ring() { return ring_; }
  [[nodiscard]] pinwatch_stats stats() const { return stats_of(cache_); }

  bool delivers(char* buffer, size_t bytes) {
    const Lease lease(cache_, buffer, bytes, PINWATCH_LOCAL_WRITE);
    return arrives(ring_, buffer, bytes, lease->lkey);
  }

 private:
  loopback::IoUring ring_;
  pinwatch_cache* cache_ = nullptr;
};

}  // namespace pinwatch::test
