// A device that pins real pages, with a cache over it and a plain registration beside that. It is
// io_uring, unless that is refused or MATRIX_ON_RDMA is set. On older kernels an RDMA device pins
// more kinds of memory.
#pragma once

#include "tests/support/pinned_cache.h"
#include "tools/selftest/subject.h"

namespace pinwatch::test {

class Oracle {
 public:
  static bool exists() { return uses_io_uring() || loopback::Verbs::open() != nullptr; }

  static selftest::Subject open_subject() {
    return uses_io_uring() ? selftest::open_io_uring()
                           : selftest::subject_of(loopback::Verbs::open());
  }
  static std::shared_ptr<loopback::Device> open_plain() { return open_subject().plain; }

  explicit Oracle(pinwatch_cache_options options)
      : cache_(subject_.open_cache(without_odp(options))) {}
  ~Oracle() { EXPECT_NO_THROW(cache_.close()); }
  Oracle(const Oracle&) = delete;
  Oracle& operator=(const Oracle&) = delete;

  [[nodiscard]] pinwatch_cache* cache() const { return cache_.get(); }
  [[nodiscard]] loopback::Device& plain() const { return *subject_.plain; }
  [[nodiscard]] pinwatch_stats stats() const { return cache_.stats(); }

  bool cache_delivers(char* buffer, size_t bytes) {
    const Lease lease(cache(), buffer, bytes, PINWATCH_LOCAL_WRITE);
    const std::lock_guard guard(sending_);
    return arrives(*subject_.cached, buffer, bytes, lease->lkey);
  }

 private:
  static pinwatch_cache_options without_odp(pinwatch_cache_options options) {
    options.odp = PINWATCH_ODP_OFF;
    return options;
  }
  static bool uses_io_uring() { return std::getenv("MATRIX_ON_RDMA") == nullptr && has_io_uring(); }

  selftest::Subject subject_ = open_subject();
  std::mutex sending_;
  Cache cache_;
};

}  // namespace pinwatch::test
