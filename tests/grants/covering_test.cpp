// PINWATCH_ODP_COVER. Writes are at the start of a page, since Soft-RoCE's ODP misplaces others.
#include <malloc.h>

#include "tests/grants/rig.h"

namespace pinwatch::test {
namespace {

constexpr size_t kGiB = kKiB * kMiB;

class Covering : public Everywhere {
 protected:
  void SetUp() override {
    Everywhere::SetUp();
    if (IsSkipped()) return;
    if (!fabric->has_odp()) GTEST_SKIP() << "this device has no on-demand paging";
    cache_options.odp = PINWATCH_ODP_COVER;
    cache_options.idle_ms = UINT32_MAX;
    open_cache();
  }

  // `grow` adds a MiB to a heap, until it has a GiB.
  template <class Grow>
  void grow_to_a_gib(Grow grow) {
    std::vector<char*> blocks;
    blocks.reserve(kGiB / kMiB);
    while (blocks.size() < kGiB / kMiB) {
      char* block = blocks.emplace_back(grow());
      const Lease lease(cache, block, kMiB, PINWATCH_REMOTE_WRITE);
      ASSERT_EQ(lease->kind, PINWATCH_KIND_ODP);
      ASSERT_TRUE(blocks.size() % 64 != 1 || works(block, lease->rkey));
    }
    const uint64_t made = stats_of(cache).registrations;
    std::printf("%lu registrations\n", made);
    EXPECT_LE(made, 12U);
    EXPECT_EQ(pinwatch_fence(cache), 0);
    EXPECT_EQ(stats_of(cache).regions, 1U);
    EXPECT_EQ(stats_of(cache).pinned_bytes, 0U);

    char* hole = blocks[512];
    const uint32_t rkey = Lease(cache, hole, 8, PINWATCH_REMOTE_WRITE)->rkey;
    ASSERT_TRUE(works(hole, rkey));
    munmap(hole, kMiB);
    EXPECT_EQ(pinwatch_fence(cache), 0);
    EXPECT_TRUE(works(blocks.front(), rkey));
    EXPECT_TRUE(works(blocks.back(), rkey));
    EXPECT_EQ(fabric->peer_writes(hole, rkey, "x"), IBV_WC_REM_ACCESS_ERR);
    map_again(hole, kMiB);
  }
};

TEST_P(Covering, AHeapThatGrowsBySbrk) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer leaves the break no room";
  grow_to_a_gib([] {
    char* block = static_cast<char*>(sbrk(static_cast<intptr_t>(kMiB + kPage)));
    must(block != MAP_FAILED, "sbrk");
    return pointer_to<char>(round_up(address_of(block), kPage));
  });
}

TEST_P(Covering, AHeapThatGrowsByMappedBlocks) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer scatters the mappings";
  grow_to_a_gib([] { return map(nullptr, kMiB, kAnonymous | MAP_NORESERVE); });
}

TEST_P(Covering, TheSmallerRegionGoesAtItsLastLease) {
  const Pages area(64 * kMiB / kPage, kAnonymous | MAP_NORESERVE);
  Lease small(cache, area.at(), 8, PINWATCH_REMOTE_WRITE);
  const uint32_t old_key = small->rkey;
  const Lease large(cache, area.at(), area.bytes(), PINWATCH_REMOTE_WRITE);
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_TRUE(works(area.at(), old_key));
  small.release();
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_TRUE(works(area.at(), large->rkey));
  EXPECT_TRUE(is_refused(area.at(), old_key));
}

TEST_P(Covering, OtherMemoryIsRegisteredByItself) {
  const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
  std::array<char, 8> local{};
  static std::array<char, 8> data;
  EXPECT_EQ(Lease(cache, shared.at(), 1)->length, kPage);
  EXPECT_EQ(Lease(cache, data.data(), 1)->length, kPage);
  EXPECT_TRUE(kSanitized || Lease(cache, local.data(), 1)->length == kPage);
  ASSERT_EQ(mprotect(pages.at(), kPage, PROT_READ), 0);
  EXPECT_GT(Lease(cache, pages.at(), 1)->length, kPage);
}

TEST_P(Covering, AGrantOverItIsRevokedByAnUnmap) {
  ASSERT_EQ(pinwatch_cache_close(cache), 0);
  open();
  const pinwatch_granted granted = grant(pages.at());
  EXPECT_TRUE(works(pages.at(), granted.rkey));
  EXPECT_EQ(stats_of(cache).pinned_bytes, 0U);
  munmap(pages.at(), kPage);
  map_again(pages.at(), kPage);
  ASSERT_EQ(pinwatch_fence_grant(pool, PINWATCH_ALL_GRANTS), 0);
  EXPECT_TRUE(is_refused(pages.at(), granted.rkey));
}

// Whether the provider can prefetch or not, the acquire succeeds.
TEST_P(Covering, PrefetchIsOnlyAdvice) {
  const pinwatch_acquire_options prefetch = with_flags(PINWATCH_PREFETCH);
  for (size_t page = 0; page < 2; ++page) {
    pinwatch_lease lease;
    ASSERT_EQ(
        pinwatch_acquire_ex(cache, pages.at(page), kPage, PINWATCH_REMOTE_WRITE, &prefetch, &lease),
        0);
    unsigned char resident = 0;
    const bool paged_in = sys::poll_until(GetParam().real ? sys::kSecond : 0, [&] {
      return mincore(pages.at(page), kPage, &resident) == 0 && resident != 0;
    });
    std::printf("prefetch %s the page in\n", paged_in ? "brought" : "did not bring");
    EXPECT_TRUE(works(pages.at(page), lease.region->rkey));
    pinwatch_release(&lease);
  }
  EXPECT_TRUE(GetParam().real || static_cast<StrictDevice&>(*fabric).prefetched_bytes == 2 * kPage);
}

INSTANTIATE_TEST_SUITE_P(Simulated, Covering, settings(false, {PINWATCH_METHOD_BEST}), name_of);
INSTANTIATE_TEST_SUITE_P(SoftRoceOdp, Covering, settings(true, {PINWATCH_METHOD_BEST}), name_of);

using ImplicitOdp = Rig;

TEST_F(ImplicitOdp, OneRegistrationServesAllMemory) {
  simulate({.implicit_odp = true});
  cache_options.odp = PINWATCH_ODP_COVER;
  open_cache();
  std::array<char, 8> local{};
  std::vector<char> block(8);
  const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
  for (int round = 0; round < 3; ++round) {
    for (char* buffer : {pages.at(), local.data(), block.data(), shared.at()}) {
      EXPECT_TRUE(works(buffer, Lease(cache, buffer, 8, PINWATCH_REMOTE_WRITE)->rkey));
    }
  }
  const uint32_t rkey = Lease(cache, pages.at(), 8, PINWATCH_REMOTE_WRITE)->rkey;
  munmap(pages.at(), kPage);
  EXPECT_EQ(fabric->peer_writes(pages.at(), rkey, "x"), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(fabric->registrations(), 1U);
}

using SoftRoceWithoutOdp = Rig;

TEST_F(SoftRoceWithoutOdp, CoveringPinsInstead) {
  fabric = soft_roce();
  if (fabric == nullptr || fabric->has_odp()) GTEST_SKIP() << "needs a device without ODP";
  cache_options.odp = PINWATCH_ODP_COVER;
  open_cache();
  const Lease lease(cache, pages.at(), 8, PINWATCH_REMOTE_WRITE);
  EXPECT_EQ(lease->kind, PINWATCH_KIND_PINNED);
  EXPECT_TRUE(works(pages.at(), lease->rkey));
}

}  // namespace
}  // namespace pinwatch::test
