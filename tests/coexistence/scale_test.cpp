#include "tests/support/fake_device.h"
#include "tests/support/notifier.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

TEST(Scale, AMillionWatchesAreSmallAndLeaveMappingsForTheProgram) {
  constexpr size_t kWatches = 1000000;
  const Pages pages(2 * kWatches, kAnonymous | MAP_NORESERVE);
  const Notifier notifier;
  const size_t mappings = count_mappings();
  const size_t start = status_bytes("VmRSS:");
  for (size_t count = 1; count <= kWatches; ++count) {
    ASSERT_EQ(pinwatch_watch(notifier, pages.at(2 * count - 2), kPage, count), 0);
    if (count == kWatches / 2 || count == kWatches) {
      const size_t each = (status_bytes("VmRSS:") - start) / count;
      std::printf("%zu watches: %zu bytes each\n", count, each);
      EXPECT_LE(each, 256U);
    }
  }
  EXPECT_LT(count_mappings(), mappings + 10000);
  for (int count = 0; count < 1000; ++count) map(nullptr, kPage, MAP_SHARED | MAP_ANONYMOUS);
  munmap(pages.at(size_t{2} * 777776), kPage);
  EXPECT_EQ(notifier.only_event().cookie, 777777U);
}

// Each of them hits a watch whose event nobody reads, and the first thousand also hit regions.
TEST(Scale, TenMillionUnmapsWithNoCallIntoTheCacheKeepMemoryFlat) {
  constexpr size_t kRegions = 1000;
  const Pages pages(2 * kRegions);
  FakeCache cache;
  const Notifier notifier;
  ASSERT_EQ(pinwatch_watch(notifier, pages.at(), pages.bytes(), 1), 0);
  for (size_t index = 0; index < kRegions; ++index) cache.key(pages.at(2 * index));
  const auto unmap = [&](size_t count) {
    for (size_t index = 0; index < count; ++index) {
      char* page = pages.at(2 * (index % kRegions));
      munmap(page, kPage);
      if (index % 101 == 0) map_again(page, kPage);
    }
    return status_bytes("RssAnon:");
  };
  const size_t early = unmap(100000);
  const size_t late = unmap(10000000);
  std::printf("anonymous memory: %zu KiB after 100,000 unmaps, %zu KiB after 10 million more\n",
              early / kKiB, late / kKiB);
  EXPECT_LE(late, early + 64 * kKiB);
  EXPECT_TRUE(eventually([&] { return cache.live() == 0; }));
  EXPECT_EQ(notifier.read().size(), 1U);
}

}  // namespace
}  // namespace pinwatch::test
