// Hits, rights, merging and the extended acquire.
#include "tests/support/fake_device.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class Lookup : public testing::Test {
 protected:
  [[nodiscard]] Range span(size_t first, size_t end) const {
    return {address_of(pages.at(first)), address_of(pages.at(end))};
  }

  int acquire_with(uint64_t flags, pinwatch_lease& lease, void* argument = nullptr) {
    const pinwatch_acquire_options options = with_flags(flags, argument);
    return pinwatch_acquire_ex(cache, pages.at() + 1, 10, 0, &options, &lease);
  }

  Pages pages{16};
  FakeCache cache;
};

TEST_F(Lookup, AnyPartOfACachedRegionIsAHit) {
  const uint32_t key = cache.key(pages.at() + 100, 3 * kPage);
  EXPECT_EQ(cache.key(pages.at(), 4 * kPage), key);
  EXPECT_EQ(cache.key(pages.at(4) - 1, 1), key);
  EXPECT_NE(cache.key(pages.at(4), 1), key);
  const pinwatch_stats stats = cache.stats();
  EXPECT_EQ(stats.hits, 2U);
  EXPECT_EQ(stats.misses, 2U);
  EXPECT_EQ(stats.regions, 2U);
  EXPECT_EQ(stats.pinned_bytes, 5 * kPage);
}

TEST_F(Lookup, AHugeRegionIsHitAnywhere) {
  auto options = default_options();
  options.max_pinned_bytes = SIZE_MAX;
  FakeCache roomy(options);
  const Pages huge((size_t{3} << 30) / kPage, kAnonymous | MAP_NORESERVE);
  const uint32_t key = roomy.key(huge.at(), huge.bytes());
  for (size_t offset = 0; offset < huge.bytes(); offset += 77 * kMiB + 5) {
    EXPECT_EQ(roomy.key(huge.at() + offset), key);
  }
}

TEST_F(Lookup, ARegionHasTheRightsAskedForAndNoOtherRemoteOne) {
  for (int round = 0; round < 2; ++round) {
    for (uint32_t bits = 0; bits < 32; ++bits) {
      const uint32_t asked = (bits & 15) | ((bits & 16) != 0 ? PINWATCH_RELAXED_ORDERING : 0);
      const uint32_t held = Lease(cache, pages.at(), 1, asked)->access;
      EXPECT_EQ(held | PINWATCH_LOCAL_WRITE, asked | PINWATCH_LOCAL_WRITE);
      if ((asked & (PINWATCH_LOCAL_WRITE | PINWATCH_REMOTE_WRITE | PINWATCH_REMOTE_ATOMIC)) != 0) {
        EXPECT_NE(held & PINWATCH_LOCAL_WRITE, 0U) << asked;
      }
    }
  }
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_EQ(cache.stats().regions, 16U);
}

TEST_F(Lookup, ARegionForReadingIsReplacedByOneForWriting) {
  const uint32_t reading = cache.key(pages.at());
  const uint32_t writing = cache.key(pages.at(), 1, PINWATCH_LOCAL_WRITE);
  EXPECT_NE(writing, reading);
  EXPECT_EQ(cache.key(pages.at()), writing);
  EXPECT_TRUE(eventually([&] { return !cache.is_live(reading); }));
}

TEST_F(Lookup, OverlappingRegionsMergeAndTheSmallerOutlivesItsLease) {
  FakeCache merging(with_limit(SIZE_MAX));
  Lease small(merging, pages.at(0), 2 * kPage);
  const uint32_t small_key = small->lkey;
  const uint32_t other_key = merging.key(pages.at(4), 2 * kPage);
  const Lease merged(merging, pages.at(1), 4 * kPage);
  EXPECT_EQ(merged.extent(), span(0, 6));
  EXPECT_EQ(merging.key(pages.at(0)), merged->lkey);
  EXPECT_FALSE(merging.is_live(other_key));
  EXPECT_TRUE(merging.is_live(small_key));
  small.release();
  EXPECT_TRUE(eventually([&] { return !merging.is_live(small_key); }));
  EXPECT_EQ(merging.stats().merges, 2U);
}

TEST_F(Lookup, RegionsWithOtherRemoteRightsDoNotMerge) {
  FakeCache merging(with_limit(SIZE_MAX));
  merging.key(pages.at(0), 2 * kPage, PINWATCH_REMOTE_READ);
  EXPECT_EQ(Lease(merging, pages.at(1), 2 * kPage, PINWATCH_REMOTE_WRITE).extent(), span(1, 3));
}

TEST_F(Lookup, AMergeThatTheBackendRefusesFallsBackToTheRequest) {
  FakeCache merging(with_limit(SIZE_MAX));
  merging.before_register = [](const pinwatch_region& region) {
    return region.length > 2 * kPage ? -EINVAL : 0;
  };
  const uint32_t first = merging.key(pages.at(0), 2 * kPage);
  EXPECT_EQ(Lease(merging, pages.at(1), 2 * kPage).extent(), span(1, 3));
  EXPECT_EQ(merging.key(pages.at(0), 2 * kPage), first);
  EXPECT_EQ(merging.registrations, 2U);
}

TEST_F(Lookup, AMergeLeavesOutInaccessibleAndUnmappedPages) {
  FakeCache merging(with_limit(SIZE_MAX));
  merging.key(pages.at(0), 2 * kPage);
  ASSERT_EQ(mprotect(pages.at(0), kPage, PROT_NONE), 0);
  EXPECT_EQ(Lease(merging, pages.at(1), 2 * kPage).extent(), span(1, 3));
  merging.key(pages.at(8), 2 * kPage);
  munmap(pages.at(8), kPage);
  EXPECT_EQ(Lease(merging, pages.at(9), 2 * kPage).extent(), span(9, 11));
}

TEST_F(Lookup, AlignmentWidensWhereItCan) {
  SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
  auto options = default_options();
  options.alignment = 4 * kPage;
  FakeCache aligned(options);
  char* block = pointer_to<char>(round_up(pages.range().start, options.alignment));
  const uint32_t key = aligned.key(block + kPage);
  EXPECT_EQ(aligned.key(block, 4 * kPage), key);
  munmap(block + 4 * kPage, kPage);
  EXPECT_EQ(Lease(aligned, block + 5 * kPage, 1)->length, kPage);
}

TEST_F(Lookup, AlignmentLeavesOutPagesWhoseDiscardMayBeUnderWay) {
  SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
  auto options = default_options();
  options.alignment = 4 * kPage;
  FakeCache aligned(options);
  char* block = pointer_to<char>(round_up(pages.range().start, options.alignment));
  aligned.key(block);
  ASSERT_EQ(sys::call(SYS_madvise, block + kPage, kPage, MADV_DONTNEED), 0);
  EXPECT_EQ(Lease(aligned, block, 1)->length, kPage);
}

TEST_F(Lookup, TheLargestRegionBoundsMergesAndCaching) {
  auto options = with_limit(SIZE_MAX);
  options.max_region_bytes = 3 * kPage;
  FakeCache bounded(options);
  bounded.key(pages.at(0), 3 * kPage);
  EXPECT_EQ(Lease(bounded, pages.at(2), 2 * kPage).extent(), span(2, 4));
  EXPECT_EQ(Lease(bounded, pages.at(8), 4 * kPage)->kind, PINWATCH_KIND_UNCACHED);
}

TEST_F(Lookup, LookupOnlyNeverRegisters) {
  pinwatch_lease lease;
  EXPECT_EQ(acquire_with(PINWATCH_LOOKUP_ONLY, lease), -ENOENT);
  EXPECT_EQ(cache.registrations, 0U);
  const uint32_t key = cache.key(pages.at());
  ASSERT_EQ(acquire_with(PINWATCH_LOOKUP_ONLY, lease), 0);
  EXPECT_EQ(lease.region->lkey, key);
  pinwatch_release(&lease);
}

TEST_F(Lookup, BypassRegistersTheExactBytesUntilTheRelease) {
  cache.key(pages.at());
  cache.key(pages.at());
  pinwatch_lease lease;
  ASSERT_EQ(acquire_with(PINWATCH_BYPASS_CACHE, lease), 0);
  EXPECT_EQ(extent_of(*lease.region), Range::clamped(pages.range().start + 1, 10));
  EXPECT_EQ(lease.region->kind, PINWATCH_KIND_UNCACHED);
  EXPECT_EQ(cache.live(), 2U);
  pinwatch_release(&lease);
  EXPECT_EQ(cache.live(), 1U);
}

TEST_F(Lookup, TheArgumentReachesTheBackend) {
  void* seen = nullptr;
  cache.before_register = [&](const pinwatch_region& region) {
    seen = region.argument;
    return 0;
  };
  pinwatch_lease lease;
  ASSERT_EQ(acquire_with(0, lease, this), 0);
  EXPECT_EQ(seen, this);
  pinwatch_release(&lease);
}

TEST_F(Lookup, PagesThatChangeDuringRegistrationAreUsedOnce) {
  cache.before_register = [&](const pinwatch_region&) {
    return madvise(pages.at(), kPage, MADV_DONTNEED);
  };
  const uint32_t first = cache.key(pages.at());
  EXPECT_NE(cache.key(pages.at()), first);
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_EQ(cache.live(), 0U);
}

// A cache that prefers ODP asks its backend about that after it has armed the watch.
TEST_F(Lookup, PagesThatChangeBeforeTheirRegionIsIndexedAreUsedOnce) {
  const pinwatch_backend backend{
      .size = sizeof(backend),
      .context = pages.at(),
      .register_range = [](void*, pinwatch_region*) { return 0; },
      .deregister = [](void*, const pinwatch_region*) { return 0; },
      .supports_odp = [](void* page, uint32_t) { return madvise(page, kPage, MADV_DONTNEED); },
      .prefetch = nullptr,
      .has_implicit_odp = 0};
  pinwatch_cache_options options{};
  options.size = sizeof(options);
  options.odp = PINWATCH_ODP_PREFER;
  pinwatch_cache* own = nullptr;
  ASSERT_EQ(pinwatch_cache_open(&backend, &options, &own), 0);
  EXPECT_EQ(Lease(own, pages.at(), 1)->kind, PINWATCH_KIND_UNCACHED);
  EXPECT_EQ(pinwatch_cache_close(own), 0);
}

}  // namespace
}  // namespace pinwatch::test
