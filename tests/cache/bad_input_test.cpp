#include "tests/support/fake_device.h"

namespace pinwatch::test {
namespace {

class BadInput : public testing::Test {
 protected:
  // A cached region and a used slot put the fast path in play.
  void SetUp() override { ASSERT_EQ(cache.key(pages.at()), cache.key(pages.at())); }
  void TearDown() override { EXPECT_EQ(cache.registrations, 1U); }

  int acquire(const void* address, size_t length, uint32_t access = 0,
              const pinwatch_acquire_options* options = nullptr) {
    pinwatch_lease lease;
    std::memset(&lease, 0xff, sizeof(lease));
    const int result = options != nullptr
                           ? pinwatch_acquire_ex(cache, address, length, access, options, &lease)
                           : pinwatch_acquire(cache, address, length, access, &lease);
    EXPECT_TRUE(lease.region == nullptr && lease.opaque[0] == 0 && lease.opaque[1] == 0);
    return result;
  }

  static int open(const pinwatch_backend* backend, const void* options) {
    auto* opened = pointer_to<pinwatch_cache>(1);
    const int result =
        pinwatch_cache_open(backend, static_cast<const pinwatch_cache_options*>(options), &opened);
    if (result == 0) return pinwatch_cache_close(opened);
    EXPECT_EQ(opened, nullptr);
    return result;
  }

  Pages pages{3};
  FakeCache cache;
  pinwatch_backend backend = cache.backend();
};

TEST_F(BadInput, Ranges) {
  EXPECT_EQ(acquire(pages.at(), 0), -EINVAL);
  EXPECT_EQ(acquire(pages.at() + 1, SIZE_MAX), -EINVAL);
  EXPECT_EQ(acquire(pointer_to(UINTPTR_MAX - 1), 1), -EINVAL);
  EXPECT_EQ(acquire(nullptr, 1), -EFAULT);
  EXPECT_EQ(acquire(pages.at(), size_t{1} << 62), -EFAULT);
  EXPECT_EQ(acquire(pointer_to(uintptr_t{1} << 60), 1), -EFAULT);
  munmap(pages.at(1), kPage);
  EXPECT_EQ(acquire(pages.at(1), 1), -EFAULT);
  EXPECT_EQ(acquire(pages.at(), pages.bytes()), -EFAULT);
  EXPECT_EQ(pinwatch_invalidate(cache, pages.at(), 0), -EINVAL);
  EXPECT_EQ(pinwatch_invalidate(cache, pages.at(), SIZE_MAX), -EINVAL);
}

TEST_F(BadInput, AnUnmappedRangeTooLargeToCache) {
  auto options = default_options();
  options.max_region_bytes = kPage;
  const FakeCache bounded(options);
  munmap(pages.at(2), kPage);
  pinwatch_lease lease;
  EXPECT_EQ(pinwatch_acquire(bounded, pages.at(), pages.bytes(), 0, &lease), -EFAULT);
}

TEST_F(BadInput, UnknownRights) {
  for (unsigned bit = 5; bit < 32; ++bit) {
    if (bit != 20) {
      EXPECT_EQ(acquire(pages.at(), 1, 1U << bit), -EINVAL) << bit;
    }
  }
}

TEST_F(BadInput, AcquireOptions) {
  std::array bad{with_flags(0), with_flags(PINWATCH_NO_WAIT), with_flags(PINWATCH_DMABUF << 1),
                 with_flags(PINWATCH_LOOKUP_ONLY | PINWATCH_BYPASS_CACHE)};
  bad[0].size = 8;
  for (const pinwatch_acquire_options& options : bad) {
    EXPECT_EQ(acquire(pages.at(), 1, 0, &options), -EINVAL);
  }
}

TEST_F(BadInput, NullPointers) {
  pinwatch_lease lease;
  pinwatch_cache* opened = nullptr;
  EXPECT_EQ(pinwatch_acquire(nullptr, pages.at(), 1, 0, &lease), -EINVAL);
  EXPECT_EQ(pinwatch_acquire(cache, pages.at(), 1, 0, nullptr), -EINVAL);
  EXPECT_EQ(pinwatch_acquire_ex(cache, pages.at(), 1, 0, nullptr, nullptr), -EINVAL);
  EXPECT_EQ(pinwatch_cache_open(&backend, nullptr, nullptr), -EINVAL);
  EXPECT_EQ(open(nullptr, nullptr), -EINVAL);
  EXPECT_EQ(pinwatch_cache_open_verbs(nullptr, nullptr, &opened), -EINVAL);
  EXPECT_EQ(pinwatch_cache_open_io_uring(-1, nullptr, &opened), -EBADF);
  EXPECT_EQ(pinwatch_cache_close(nullptr), -EINVAL);
  EXPECT_EQ(pinwatch_fence(nullptr), -EINVAL);
  EXPECT_EQ(pinwatch_flush(nullptr), -EINVAL);
  EXPECT_EQ(pinwatch_invalidate(nullptr, pages.at(), 1), -EINVAL);
  EXPECT_EQ(pinwatch_cache_stats(cache, nullptr), -EINVAL);
  pinwatch_release(nullptr);
  backend.deregister = nullptr;
  EXPECT_EQ(open(&backend, nullptr), -EINVAL);
}

TEST_F(BadInput, OptionValues) {
  auto options = default_options();
  options.odp = 4;
  EXPECT_EQ(open(&backend, &options), -EINVAL);
  options = default_options();
  options.alignment = 3 * kPage;
  EXPECT_EQ(open(&backend, &options), -EINVAL);
  options = default_options();
  options.odp_transports = 16;
  EXPECT_EQ(open(&backend, &options), -EINVAL);
}

TEST_F(BadInput, StructSizes) {
  struct {
    pinwatch_cache_options known = default_options();
    uint64_t newer = 0;
  } options;
  options.known.size = sizeof(options);
  EXPECT_EQ(open(&backend, &options), 0);
  options.newer = 1;
  EXPECT_EQ(open(&backend, &options), -E2BIG);
  for (const size_t size : {size_t{0}, size_t{31}}) {
    options.known.size = size;
    EXPECT_EQ(open(&backend, &options), -EINVAL);
  }
  // The shortest that any header had. What lies beyond it is not read.
  options.known.size = backend.size = 32;
  options.known.alignment = 3;
  EXPECT_EQ(open(&backend, &options), 0);
  backend.size = 24;
  EXPECT_EQ(open(&backend, nullptr), -EINVAL);
  pinwatch_stats stats{};
  EXPECT_EQ(pinwatch_cache_stats(cache, &stats), -EINVAL);
}

}  // namespace
}  // namespace pinwatch::test
