// When the cache chooses on-demand paging, on a simulated device. tests/guest has the real one.
#include "base/linux/descriptor.h"
#include "tests/support/fake_device.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

struct PagingCache : FakeCache {
  explicit PagingCache(pinwatch_odp policy) : FakeCache(with(policy)) { has_odp = true; }

  static pinwatch_cache_options with(pinwatch_odp policy) {
    auto options = default_options();
    options.odp = policy;
    return options;
  }

  uint32_t kind(const void* address, uint32_t access = 0) {
    return Lease(*this, address, 1, access)->kind;
  }
};

TEST(OdpPolicy, DecidesForWatchedMemory) {
  const Pages pages(1);
  EXPECT_EQ(PagingCache(PINWATCH_ODP_OFF).kind(pages.at()), PINWATCH_KIND_PINNED);
  EXPECT_EQ(PagingCache(PINWATCH_ODP_FALLBACK).kind(pages.at()), PINWATCH_KIND_PINNED);
  PagingCache preferring(PINWATCH_ODP_PREFER);
  EXPECT_EQ(preferring.kind(pages.at()), PINWATCH_KIND_ODP);
  EXPECT_EQ(preferring.stats().pinned_bytes, 0U);
}

TEST(OdpPolicy, DecidesForMemoryThatNoSourceWatches) {
  with_sources("none", [] {
    const Pages pages(1);
    EXPECT_EQ(PagingCache(PINWATCH_ODP_OFF).kind(pages.at()), PINWATCH_KIND_UNCACHED);
    EXPECT_EQ(Lease(FakeCache(), pages.at(), 1)->kind, PINWATCH_KIND_UNCACHED);
    PagingCache cache(PINWATCH_ODP_FALLBACK);
    EXPECT_EQ(cache.kind(pages.at()), PINWATCH_KIND_ODP);
    EXPECT_EQ(cache.key(pages.at()), 1U);
  });
}

TEST(OdpPolicy, ARegionThatNoSourceWatchesServesOnlyMemoryThatCanBePaged) {
  with_sources("none", [] {
    PagingCache cache(PINWATCH_ODP_FALLBACK);
    const Pages pages(6);
    for (const size_t page : {0U, 2U, 4U}) {
      EXPECT_EQ(cache.key(pages.at(page), 1, PINWATCH_LOCAL_WRITE),
                cache.key(pages.at(page), 1, PINWATCH_LOCAL_WRITE));
    }
    map(pages.at(0), kPage, kAnonymous | MAP_FIXED, -1, PROT_NONE);  // as a GPU's driver does
    EXPECT_EQ(cache.kind(pages.at(0), PINWATCH_LOCAL_WRITE), PINWATCH_KIND_UNCACHED);
    map(pages.at(2), kPage, kAnonymous | MAP_FIXED, -1, PROT_READ);
    EXPECT_EQ(cache.kind(pages.at(2), PINWATCH_LOCAL_WRITE), PINWATCH_KIND_UNCACHED);
    munmap(pages.at(4), kPage);
    pinwatch_lease lease;
    EXPECT_EQ(pinwatch_acquire(cache, pages.at(4), 1, PINWATCH_LOCAL_WRITE, &lease), -EFAULT);
    EXPECT_TRUE(eventually([&] { return cache.live() == 0; }));
  });
}

TEST(OdpPolicy, ASharedFileGetsIt) {
  const Descriptor file(memfd_create("test", 0));
  ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(kPage)), 0);
  EXPECT_EQ(PagingCache(PINWATCH_ODP_FALLBACK).kind(Pages(1, MAP_SHARED, file.get()).at()),
            PINWATCH_KIND_ODP);
}

TEST(OdpPolicy, WhatLooksLikeADevicePointerNeverGetsIt) {
  const Pages pages(1);
  ASSERT_EQ(mprotect(pages.at(), kPage, PROT_NONE), 0);
  EXPECT_EQ(PagingCache(PINWATCH_ODP_PREFER).kind(pages.at()), PINWATCH_KIND_UNCACHED);
}

TEST(OdpPolicy, EachKindStandsInWhenTheOtherFails) {
  const Pages pages(1);
  for (const auto& [policy, refused, expected] :
       {std::tuple(PINWATCH_ODP_FALLBACK, PINWATCH_KIND_PINNED, PINWATCH_KIND_ODP),
        std::tuple(PINWATCH_ODP_PREFER, PINWATCH_KIND_ODP, PINWATCH_KIND_PINNED)}) {
    PagingCache cache(policy);
    cache.before_register = [kind = refused](const pinwatch_region& region) {
      return region.kind == kind ? -ENOMEM : 0;
    };
    EXPECT_EQ(cache.kind(pages.at()), expected);
  }
}

TEST(OdpPolicy, ARemoteKeyDoesNotSurviveUnmapAndFence) {
  for (const char* sources : {"both", "none"}) {
    with_sources(sources, [] {
      const Pages pages(1);
      PagingCache cache(PINWATCH_ODP_PREFER);
      EXPECT_EQ(cache.kind(pages.at(), PINWATCH_REMOTE_WRITE), PINWATCH_KIND_ODP);
      munmap(pages.at(), kPage);
      EXPECT_EQ(pinwatch_fence(cache), 0);
      EXPECT_EQ(cache.live(), 0U);
    });
  }
}

}  // namespace
}  // namespace pinwatch::test
