// Leases, the worker, fences, limits and a backend that fails.
#include <sys/resource.h>

#include <deque>

#include "tests/support/fake_device.h"
#include "tests/support/notifier.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

pinwatch_cache_options limits(size_t regions, size_t pages = 0, uint32_t idle_ms = 0) {
  auto options = default_options();
  options.max_regions = regions;
  options.max_pinned_bytes = pages * kPage;
  options.idle_ms = idle_ms;
  return options;
}

class Reclaim : public testing::Test {
 protected:
  Pages pages{16};
  FakeCache cache;
};

TEST_F(Reclaim, TheWorkerDeregistersWithNoFurtherCall) {
  cache.key(pages.at());
  munmap(pages.at(), kPage);
  EXPECT_TRUE(eventually([&] { return cache.live() == 0; }));
}

// The lease of a miss is counted, and that of a hit is in a slot.
TEST_F(Reclaim, ALeaseKeepsAnInvalidRegionUntilItEnds) {
  for (const bool hit : {false, true}) {
    char* buffer = pages.at(hit ? 0 : 4);
    if (hit) cache.key(buffer, 2 * kPage);
    Lease lease(cache, buffer, 2 * kPage);
    munmap(buffer + kPage, kPage);
    EXPECT_EQ(pinwatch_fence(cache), 0);
    EXPECT_EQ(cache.live(), 1U);
    EXPECT_EQ(cache.close(), -EBUSY);
    lease.release();
    EXPECT_TRUE(eventually([&] { return cache.live() == 0; }));
  }
}

TEST_F(Reclaim, AFenceWaitsForTheWorkersCallback) {
  std::atomic<bool> entered{false};
  cache.before_deregister = [&](const pinwatch_region&) {
    entered = true;
    sys::sleep_for(100 * sys::kMillisecond);
    return 0;
  };
  cache.key(pages.at());
  munmap(pages.at(), kPage);
  ASSERT_TRUE(eventually([&] { return entered.load(); }));
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_EQ(cache.live(), 0U);
}

TEST_F(Reclaim, InvalidateReachesEveryCacheAndWatch) {
  FakeCache other;
  const Notifier notifier;
  ASSERT_EQ(pinwatch_watch(notifier, pages.at(), kPage, 1), 0);
  const uint32_t key = cache.key(pages.at());
  const uint32_t others_key = other.key(pages.at());
  const uint32_t neighbour = cache.key(pages.at(1));
  ASSERT_EQ(pinwatch_invalidate(cache, pages.at() + 5, 1), 0);
  EXPECT_NE(cache.key(pages.at()), key);
  EXPECT_NE(other.key(pages.at()), others_key);
  EXPECT_EQ(cache.key(pages.at(1)), neighbour);
  EXPECT_EQ(notifier.only_event().causes, PINWATCH_REQUESTED);
}

TEST_F(Reclaim, FlushLeavesOnlyWhatIsLeased) {
  cache.key(pages.at(0));
  const Lease lease(cache, pages.at(1), 1);
  EXPECT_EQ(pinwatch_flush(cache), 0);
  EXPECT_EQ(cache.live(), 1U);
  EXPECT_NE(cache.key(pages.at(1)), lease->lkey);
}

TEST_F(Reclaim, AThreadMayHoldFarMoreLeasesThanItHasSlots) {
  std::deque<Lease> leases;
  for (int count = 0; count < 1000; ++count) leases.emplace_back(cache, pages.at(), 1);
  EXPECT_EQ(cache.registrations, 1U);
  EXPECT_EQ(cache.stats().hits, 999U);
  munmap(pages.at(), kPage);
  while (leases.size() > 1) leases.pop_front();
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_EQ(cache.live(), 1U);
  leases.clear();
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_EQ(cache.live(), 0U);
}

TEST_F(Reclaim, ALeaseOutlivesItsThread) {
  cache.key(pages.at(0));
  cache.key(pages.at(1));
  pinwatch_lease lease{};
  std::thread([&] { ASSERT_EQ(pinwatch_acquire(cache, pages.at(), 1, 0, &lease), 0); }).join();
  std::thread([&] { cache.key(pages.at(1)); }).join();  // takes over the first one's slots
  munmap(pages.at(), kPage);
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_TRUE(cache.is_live(lease.region->lkey));
  pinwatch_release(&lease);
  EXPECT_EQ(lease.region, nullptr);
  pinwatch_release(&lease);
  EXPECT_TRUE(eventually([&] { return cache.live() == 1; }));
}

TEST_F(Reclaim, AChildStartsEmptyWithTheCallersOwnBackend) {
  const uint32_t key = cache.key(pages.at());
  Lease inherited(cache, pages.at(), 1);
  in_child([&] {
    inherited.release();
    const uint32_t own = cache.key(pages.at());
    EXPECT_NE(own, key);
    EXPECT_EQ(cache.key(pages.at()), own);
    EXPECT_EQ(cache.close(), 0);
    EXPECT_TRUE(cache.is_live(key));
  });
}

TEST_F(Reclaim, TheLeastRecentlyUsedGoesFirst) {
  FakeCache small(limits(3));
  std::array<uint32_t, 3> keys{};
  for (const size_t page : {0U, 1U, 2U, 0U, 1U, 2U, 0U}) keys.at(page) = small.key(pages.at(page));
  small.key(pages.at(3));
  EXPECT_FALSE(small.is_live(keys[1]));
  small.key(pages.at(4));
  EXPECT_FALSE(small.is_live(keys[2]));
  EXPECT_TRUE(small.is_live(keys[0]));
  EXPECT_EQ(small.most_live(), 3U);
  EXPECT_EQ(small.stats().evictions, 2U);
}

TEST_F(Reclaim, PinnedBytesAreLimitedAndIdleOnesCountedApart) {
  FakeCache small(limits(0, 5));
  for (size_t page = 0; page < 16; page += 2) small.key(pages.at(page), 2 * kPage);
  const Lease lease(small, pages.at(14), 1);
  EXPECT_EQ(small.stats().pinned_bytes, 4 * kPage);
  EXPECT_EQ(small.stats().idle_pinned_bytes, 2 * kPage);
}

TEST_F(Reclaim, NoLeaseIsRefusedAndTheLimitHoldsAgainAfterwards) {
  FakeCache small(limits(2));
  for (const bool in_slots : {false, true}) {
    std::deque<Lease> leases;
    for (size_t page = 0; page < 8; ++page) {
      const Lease first(small, pages.at(page), 1);
      leases.emplace_back(small, pages.at(page + (in_slots ? 0 : 8)), 1);
    }
    EXPECT_GE(small.live(), 8U);
    leases.clear();
    EXPECT_TRUE(eventually([&] { return small.live() == 2; })) << small.live();
  }
}

TEST_F(Reclaim, TheDefaultLimitFollowsMemlock) {
  in_child([] {
    const rlimit limit{kMiB, kMiB};
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    EXPECT_EQ(FakeCache().stats().max_pinned_bytes, 768 * kKiB);
  });
}

TEST_F(Reclaim, IdleRegionsWithRemoteRightsExpire) {
  FakeCache expiring(limits(0, 0, 20));
  expiring.key(pages.at(1), 1, PINWATCH_REMOTE_READ);
  const Lease held(expiring, pages.at(1), 1, PINWATCH_REMOTE_READ);
  const uint32_t idle = expiring.key(pages.at(2), 1, PINWATCH_REMOTE_READ);
  EXPECT_TRUE(eventually([&] { return !expiring.is_live(idle); }));
  EXPECT_EQ(expiring.key(pages.at(1), 1, PINWATCH_REMOTE_READ), held->lkey);
}

TEST_F(Reclaim, OutOfMemoryEvictsFromEveryCache) {
  FakeCache hog;
  for (size_t page = 0; page < 4; ++page) hog.key(pages.at(page));
  const Lease held(hog, pages.at(0), 1);
  size_t room = 2;
  cache.before_register = [&](const pinwatch_region&) { return hog.live() > room ? -ENOMEM : 0; };
  cache.key(pages.at(8));
  room = 0;
  pinwatch_lease lease;
  EXPECT_EQ(pinwatch_acquire(cache, pages.at(9), 1, 0, &lease), -ENOMEM);
  EXPECT_EQ(hog.live(), 1U);
}

TEST_F(Reclaim, ABackendsErrorIsPassedOnAndLeavesNothing) {
  cache.before_register = [](const pinwatch_region&) { return -EIO; };
  pinwatch_lease lease;
  EXPECT_EQ(pinwatch_acquire(cache, pages.at(), 1, 0, &lease), -EIO);
  EXPECT_EQ(cache.stats().regions, 0U);
  EXPECT_EQ(cache.stats().failed_registrations, 1U);
}

TEST_F(Reclaim, AFailedDeregistrationIsReportedAndTriedAgain) {
  std::atomic<int> error{-EIO};
  cache.before_deregister = [&](const pinwatch_region&) { return error.load(); };
  cache.key(pages.at());
  munmap(pages.at(), kPage);
  EXPECT_EQ(pinwatch_fence(cache), -EIO);
  EXPECT_EQ(cache.close(), -EIO);
  EXPECT_EQ(cache.stats().pinned_bytes, kPage);
  error = 0;
  EXPECT_TRUE(eventually([&] { return cache.live() == 0; }));
  EXPECT_EQ(cache.close(), 0);
}

TEST_F(Reclaim, CallbacksMayUnmapWatchedMemoryAndUseAnotherCache) {
  FakeCache inner;
  const auto churn = [&](const pinwatch_region&) {
    const Pages own(1);
    inner.key(own.at());
    return pinwatch_fence(inner);
  };
  cache.before_register = cache.before_deregister = churn;
  cache.key(pages.at());
  munmap(pages.at(), kPage);
  EXPECT_EQ(cache.close(), 0);
  EXPECT_EQ(inner.registrations, 2U);
}

TEST_F(Reclaim, TwoCallbacksThatFenceTheirOwnCacheDoNotWaitForEachOther) {
  std::atomic<int> inside = 0;
  cache.before_deregister = [&](const pinwatch_region&) {
    ++inside;
    EXPECT_TRUE(eventually([&] { return inside == 2; }));
    EXPECT_EQ(pinwatch_fence(cache), -EDEADLK);
    return 0;
  };
  const pinwatch_acquire_options bypass = with_flags(PINWATCH_BYPASS_CACHE);
  pinwatch_lease lease{};
  ASSERT_EQ(pinwatch_acquire_ex(cache, pages.at(2), kPage, 0, &bypass, &lease), 0);
  cache.key(pages.at());
  const std::jthread flushes([&] { EXPECT_EQ(pinwatch_flush(cache), 0); });
  EXPECT_TRUE(eventually([&] { return inside == 1; }));
  pinwatch_release(&lease);
}

// Each callback ends the next region.
TEST_F(Reclaim, ACallbackThatFlushesItsOwnCacheIsNotCalledInsideItself) {
  static thread_local bool is_inside = false;
  std::atomic<size_t> calls = 0;
  cache.before_deregister = [&](const pinwatch_region&) {
    EXPECT_FALSE(std::exchange(is_inside, true));
    if (++calls < 100) cache.key(pages.at());
    EXPECT_EQ(pinwatch_flush(cache), -EDEADLK);
    is_inside = false;
    return 0;
  };
  cache.key(pages.at());
  EXPECT_EQ(pinwatch_flush(cache), 0);
  EXPECT_TRUE(eventually([&] { return calls >= 100 && cache.live() == 0; }));
}

TEST_F(Reclaim, ACallbackIsStillItsCachesInsideTheCallbackOfAnother) {
  FakeCache inner;
  const pinwatch_acquire_options bypass = with_flags(PINWATCH_BYPASS_CACHE);
  std::atomic<int> result = 0;
  inner.before_deregister = [&](const pinwatch_region&) {
    result = pinwatch_fence(cache);
    return 0;
  };
  cache.before_deregister = [&](const pinwatch_region&) {
    pinwatch_lease lease{};
    EXPECT_EQ(pinwatch_acquire_ex(inner, pages.at(2), kPage, 0, &bypass, &lease), 0);
    pinwatch_release(&lease);
    return pinwatch_fence(inner);
  };
  cache.key(pages.at());
  EXPECT_EQ(cache.close(), 0);
  EXPECT_EQ(result, -EDEADLK);
}

TEST_F(Reclaim, OpeningAndClosingLeaksNothing) {
  const auto cycle = [&] {
    const Notifier notifier;
    FakeCache own;
    EXPECT_EQ(pinwatch_watch(notifier, pages.at(2), kPage, 1), 0);
    EXPECT_EQ(own.key(pages.at(5)), own.key(pages.at(5)));
  };
  const auto usage = [] {
    return std::tuple(count_entries("/proc/self/fd"), count_entries("/proc/self/task"),
                      kSanitized ? 0 : count_mappings(),  // a sanitizer keeps growing
                      kSanitized ? 0 : status_bytes("VmSize:"));
  };
  cycle();
  usage();
  const auto before = usage();
  for (int round = 0; round < 300; ++round) cycle();
  EXPECT_EQ(usage(), before);
}

}  // namespace
}  // namespace pinwatch::test
