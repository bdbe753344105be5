// A device that pins real pages, with a cache over it and a plain registration beside that. It is
// io_uring, unless that is refused or MATRIX_ON_RDMA is set. On older kernels an RDMA device pins
// more kinds of memory.
#pragma once

#include "examples/loopback/verbs.h"
#include "tests/support/pinned_cache.h"

namespace pinwatch::test {

class Oracle {
 public:
  static bool exists() { return uses_io_uring() || loopback::Verbs::open() != nullptr; }

  static std::shared_ptr<loopback::Device> open_plain() {
    if (uses_io_uring()) return std::make_shared<loopback::IoUring>();
    return loopback::Verbs::open();
  }

  explicit Oracle(pinwatch_cache_options options) {
    options.odp = PINWATCH_ODP_OFF;
    if (uses_io_uring()) {
      auto ring = std::make_unique<loopback::IoUring>();
      errno = -pinwatch_cache_open_io_uring(ring->descriptor(), &options, &cache_);
      cached_ = std::move(ring);
      plain_ = std::make_unique<loopback::IoUring>();
    } else {
      std::shared_ptr<loopback::Verbs> verbs = loopback::Verbs::open();
      errno = -pinwatch_cache_open_verbs(verbs->domain(), &options, &cache_);
      cached_ = plain_ = verbs;
    }
    must(cache_ != nullptr, "opening the cache");
  }
  ~Oracle() { EXPECT_EQ(pinwatch_cache_close(cache_), 0); }
  Oracle(const Oracle&) = delete;
  Oracle& operator=(const Oracle&) = delete;

  [[nodiscard]] pinwatch_cache* cache() const { return cache_; }
  loopback::Device& plain() { return *plain_; }
  [[nodiscard]] pinwatch_stats stats() const { return stats_of(cache_); }

  bool cache_delivers(char* buffer, size_t bytes) {
    const Lease lease(cache_, buffer, bytes, PINWATCH_LOCAL_WRITE);
    const std::lock_guard guard(sending_);
    return arrives(*cached_, buffer, bytes, lease->lkey);
  }

 private:
  static bool uses_io_uring() { return std::getenv("MATRIX_ON_RDMA") == nullptr && has_io_uring(); }

  std::shared_ptr<loopback::Device> cached_;
  std::shared_ptr<loopback::Device> plain_;
  std::mutex sending_;
  pinwatch_cache* cache_ = nullptr;
};

}  // namespace pinwatch::test
