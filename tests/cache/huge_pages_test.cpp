// io_uring counts a whole huge page against RLIMIT_MEMLOCK, however little of it is registered.
#include "base/linux/huge_pages.h"

#include <random>

#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class HugePageLimits : public testing::Test {
 protected:
  static constexpr size_t kHuge = 2 * kMiB;

  void SetUp() override {
    SKIP_WITHOUT_IO_URING();
    SKIP_WITHOUT_ROOT();
    if (default_huge_page_size() != kHuge || !sys::kernel_is_at_least(6, 4)) {
      GTEST_SKIP() << "needs huge pages of 2 MiB, and a kernel that unpins at once";
    }
    const Pages trial(2 * kHuge / kPage);
    if (fill(trial) == nullptr) GTEST_SKIP() << "needs transparent huge pages";
  }

  // Returns the first huge page, or null if the kernel has not given all.
  static char* fill(const Pages& pages) {
    const size_t before = status_bytes("AnonHugePages:", "/proc/self/smaps_rollup");
    char* const first = pointer_to<char>(round_up(pages.range().start, kHuge));
    madvise(pages.at(), pages.bytes(), MADV_HUGEPAGE);
    std::memset(first, 1, pages.bytes() - kHuge);
    const size_t after = status_bytes("AnonHugePages:", "/proc/self/smaps_rollup");
    return after - before == pages.bytes() - kHuge ? first : nullptr;
  }

  template <class Body>
  static void with_a_limit_of(size_t bytes, Body body) {
    in_child([&] {
      ASSERT_TRUE(set_memlock(8 * kMiB));
      become_a_new_user();
      const Pages pages(9 * kHuge / kPage);
      char* const heap = fill(pages);
      ASSERT_NE(heap, nullptr);
      pinwatch_cache_options options = default_options();
      options.max_pinned_bytes = bytes;
      PinnedCache cache(options);
      body(cache, heap);
    });
  }

  static bool kernel_counts_at_most(size_t bytes) {
    return eventually([&] { return status_bytes("VmPin:") <= bytes; });
  }
};

TEST_F(HugePageLimits, APageOfOneThatIsOverTheLimitIsNotKept) {
  with_a_limit_of(kMiB, [](PinnedCache& cache, char* heap) {
    for (size_t page = 0; page < 3; ++page) EXPECT_TRUE(cache.delivers(heap + page * kHuge, kPage));
    EXPECT_EQ(status_bytes("VmPin:"), 0U);
  });
}

TEST_F(HugePageLimits, BuffersInOneCountItOnceAndAreHits) {
  with_a_limit_of(3 * kMiB, [](PinnedCache& cache, char* heap) {
    for (size_t use = 0; use < 60; ++use) {
      EXPECT_TRUE(cache.delivers(heap + use % 20 * 4 * kPage, kPage));
    }
    EXPECT_EQ(cache.stats().registrations, 20U);
    EXPECT_GE(cache.stats().pinned_bytes, status_bytes("VmPin:"));
  });
}

TEST_F(HugePageLimits, ALeasedPoolOutlivesTheNeighbourThatCountedItsHugePage) {
  with_a_limit_of(5 * kMiB, [](PinnedCache& cache, char* heap) {
    EXPECT_TRUE(cache.delivers(heap, kPage));
    const Lease pool(cache, heap + kMiB, kMiB, PINWATCH_LOCAL_WRITE);
    for (size_t page = 1; page < 8; ++page) EXPECT_TRUE(cache.delivers(heap + page * kHuge, kPage));
    EXPECT_EQ(Lease(cache, heap + kMiB, 1, PINWATCH_LOCAL_WRITE)->lkey, pool->lkey);
    EXPECT_TRUE(kernel_counts_at_most(5 * kMiB));
  });
}

TEST_F(HugePageLimits, TheKernelsCountStaysWithinTheLimitOrTheBudget) {
  for (const size_t limit : {size_t{0}, 5 * kMiB}) {
    with_a_limit_of(limit, [](PinnedCache& cache, char* heap) {
      std::mt19937 random(1);
      for (int use = 0; use < 300; ++use) {
        ASSERT_TRUE(cache.delivers(heap + (1 + random() % 14) * (kHuge / 2) - random() % 8 * kPage,
                                   3 * kPage));
        ASSERT_TRUE(kernel_counts_at_most(cache.stats().max_pinned_bytes)) << "use " << use;
      }
    });
  }
}

}  // namespace
}  // namespace pinwatch::test
