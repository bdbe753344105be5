// A request is planned in the same way whichever call makes it, and a backend sees no region
// change.
#include "tests/engines/rig.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

enum class Call { kAcquire, kMulti, kBackground };

class OnePath : public testing::TestWithParam<Call> {
 protected:
  void SetUp() override {
    if ((pinwatch_features() & kBothSources) == 0) GTEST_SKIP() << "needs an event source";
  }

  // A copy of the region that the request gets.
  static pinwatch_region region_for(pinwatch_cache* cache, char* address, size_t bytes,
                                    uint32_t access = 0) {
    if (GetParam() == Call::kAcquire) return *Lease(cache, address, bytes, access).operator->();
    if (GetParam() == Call::kBackground) {
      must(pinwatch_start_acquire(cache, address, bytes, access, kAll, nullptr, 1) == 0,
           "starting");
    }
    const Held held =
        GetParam() == Call::kMulti ? Held(cache, address, bytes, kAll, 0, access) : Held(cache);
    must(held.status == 0, "the request");
    return *held.lease.first.region;
  }

  const Chunks memory{4};
};

TEST_P(OnePath, GivesTheAlignment) {
  auto options = with_limit(SIZE_MAX);
  options.alignment = kChunk;
  const FakeCache cache(options);
  EXPECT_EQ(extent_of(region_for(cache, memory.at(1) + kPage, 1)),
            Range::clamped(address_of(memory.at(1)), kChunk));
}

TEST_P(OnePath, LeavesTheAlignmentOutWhereANeighbourIsReadOnly) {
  auto options = with_limit(SIZE_MAX);
  options.alignment = kChunk;
  const FakeCache cache(options);
  ASSERT_EQ(mprotect(memory.at(1), kPage, PROT_READ), 0);
  const pinwatch_region region = region_for(cache, memory.at(1) + kPage, 1, PINWATCH_LOCAL_WRITE);
  EXPECT_EQ(region.length, kPage);
  EXPECT_EQ(region.kind, PINWATCH_KIND_PINNED);
}

TEST_P(OnePath, MergesWithARegionThatItOverlaps) {
  const FakeCache cache(with_limit(SIZE_MAX));
  cache.key(memory.at(), 3 * kPage);
  EXPECT_EQ(region_for(cache, memory.at() + 2 * kPage, 3 * kPage).length, 5 * kPage);
}

TEST_P(OnePath, GivesACoveringRegion) {
  auto options = default_options();
  options.odp = PINWATCH_ODP_COVER;
  FakeCache cache(options);
  cache.has_odp = true;
  const pinwatch_region region = region_for(cache, memory.at(), 1);
  EXPECT_EQ(region.kind, PINWATCH_KIND_ODP);
  EXPECT_GE(region.length, 16 * kMiB);
}

TEST_P(OnePath, TakesTheCallersPagesWhereTheBackendRefusesMore) {
  auto options = with_limit(SIZE_MAX);
  options.alignment = kChunk;
  FakeCache cache(options);
  cache.before_register = [](const pinwatch_region& region) {
    return region.length > kPage ? -EINVAL : 0;
  };
  EXPECT_EQ(region_for(cache, memory.at(), kPage).length, kPage);
}

TEST_P(OnePath, PagesWhatCannotBePinned) {
  FakeCache cache;
  cache.has_odp = true;
  cache.before_register = [](const pinwatch_region& region) {
    return region.kind == PINWATCH_KIND_ODP ? 0 : -EFAULT;
  };
  EXPECT_EQ(region_for(cache, memory.at(), 1).kind, PINWATCH_KIND_ODP);
}

// The neighbour's invalidation ends the aligned region, and cancels no background request.
TEST_P(OnePath, DeregistersWhatItHasRegisteredThoughThatWasInvalidatedMeanwhile) {
  for (const pinwatch_odp odp : {PINWATCH_ODP_OFF, PINWATCH_ODP_PREFER}) {
    auto options = with_limit(SIZE_MAX);
    options.alignment = kChunk;
    options.odp = odp;
    FakeCache cache(options);
    cache.has_odp = true;
    std::vector<std::tuple<Range, uint32_t, uint32_t>> shown;
    cache.before_deregister = [&](const pinwatch_region& region) {
      shown.emplace_back(extent_of(region), region.kind, region.access);
      return 0;
    };
    cache.before_register = [&](const pinwatch_region& region) {
      cache.before_deregister(region);
      return pinwatch_invalidate(cache, memory.at() + 2 * kPage, 1);
    };
    region_for(cache, memory.at(), 1);
    ASSERT_EQ(pinwatch_fence(cache), 0);
    ASSERT_EQ(shown.size(), 2U);
    EXPECT_TRUE(shown[0] == shown[1]);
  }
}

constexpr std::array kNames{"Acquire", "Multi", "Background"};
INSTANTIATE_TEST_SUITE_P(, OnePath,
                         testing::Values(Call::kAcquire, Call::kMulti, Call::kBackground),
                         [](const auto& test) { return kNames.at(test.index); });

}  // namespace
}  // namespace pinwatch::test
