// Many leases at once, and misses beside them and beside other caches.
#include <deque>
#include <latch>
#include <random>
#include <span>

#include "tests/support/fake_device.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class InFlight : public testing::Test {
 protected:
  pinwatch_lease acquire(size_t page) {
    pinwatch_lease lease{};
    EXPECT_EQ(pinwatch_acquire(cache, pages.at(2 * page), 1, 0, &lease), 0);
    return lease;
  }

  static constexpr size_t kBuffers = 64;
  Pages pages{2 * kBuffers};
  FakeCache cache;
};

// Only a lease in a slot has an inline release.
TEST_F(InFlight, EveryHitGetsASlotInWhateverOrderTheLeasesEnd) {
  for (size_t page = 0; page < kBuffers; ++page) cache.key(pages.at(2 * page));
  std::mt19937 random(1);
  for (const size_t depth : {3U, 100U, 20000U, 2U, 700U}) {
    for (const bool at_random : {false, true}) {
      std::vector<pinwatch_lease> leases(depth);
      for (size_t step = 0; step < 10 * depth + 2000; ++step) {
        pinwatch_lease& lease = leases[(at_random ? random() : step) % depth];
        pinwatch_release(&lease);
        lease = acquire(step % kBuffers);
        ASSERT_NE(lease.opaque[0], 0U);
      }
      std::vector<uintptr_t> slots;
      for (pinwatch_lease& lease : leases) {
        if (lease.region != nullptr) slots.push_back(lease.opaque[0]);
        pinwatch_release(&lease);
      }
      std::ranges::sort(slots);
      EXPECT_EQ(std::ranges::adjacent_find(slots), slots.end());
    }
  }
  EXPECT_EQ(cache.registrations, kBuffers);
  EXPECT_EQ(cache.stats().idle_pinned_bytes, kBuffers * kPage);
}

TEST_F(InFlight, ALeaseThatIsLeftOfABurstKeepsItsRegionWhileTheRingShrinks) {
  for (const size_t page : {0U, 1U}) cache.key(pages.at(2 * page));
  std::vector<pinwatch_lease> burst(50000);
  for (pinwatch_lease& lease : burst) lease = acquire(0);
  pinwatch_lease last = acquire(1);
  for (pinwatch_lease& lease : burst) pinwatch_release(&lease);
  for (int round = 0; round < 3; ++round) {
    EXPECT_EQ(pinwatch_flush(cache), 0);
    EXPECT_TRUE(cache.is_live(last.region->lkey));
    EXPECT_EQ(cache.key(pages.at()), cache.key(pages.at()));
  }
  pinwatch_release(&last);
  EXPECT_TRUE(eventually([&] { return cache.live() == 1; }));
}

// With so many slots, most misses decide without looking at them.
TEST_F(InFlight, EvictionAndUnmapsSpareEveryLeasedRegionAndKeepTheLimit) {
  auto options = default_options();
  options.max_regions = 16;
  FakeCache small(options);
  cache.key(pages.at());
  std::vector<pinwatch_lease> ballast(20000);
  for (pinwatch_lease& lease : ballast) lease = acquire(0);
  std::mt19937 random(1);
  std::deque<Lease> held;
  for (int step = 0; step < 3000; ++step) {
    char* buffer = pages.at(2 * (1 + random() % 24));
    const size_t choice = random() % 8;
    small.key(buffer);
    if (choice < 2) held.emplace_back(small, buffer, 1);
    if (choice % 4 == 1) madvise(buffer, kPage, MADV_DONTNEED);
    if (held.size() > 6) held.pop_front();
    for (const Lease& lease : held) ASSERT_TRUE(small.is_live(lease->lkey)) << step;
  }
  EXPECT_LE(small.most_live(), options.max_regions);
  for (pinwatch_lease& lease : ballast) pinwatch_release(&lease);
}

TEST_F(InFlight, ACacheThatManyLeasesKeepOverItsLimitIsWithinItOnceTheyEnd) {
  auto options = default_options();
  options.max_regions = 8;
  FakeCache small(options);
  std::deque<Lease> window;
  for (size_t step = 0; step < 30000; ++step) {
    window.emplace_back(small, pages.at(2 * (step % 32)), 1);
    if (step % 20 == 0) small.key(pages.at(2 * (32 + step / 20 % 32)));
    if (window.size() < 4096) continue;
    ASSERT_TRUE(small.is_live(window.front()->lkey));
    window.pop_front();
  }
  window.clear();
  EXPECT_TRUE(eventually([&] { return small.live() <= 8; })) << small.live();
}

TEST_F(InFlight, AHitAfterAScanForAnotherRegionIsStillFound) {
  for (const size_t page : {0U, 1U, 0U, 1U}) cache.key(pages.at(2 * page));
  munmap(pages.at(2), kPage);
  EXPECT_EQ(pinwatch_fence(cache), 0);
  const Lease lease(cache, pages.at(), 1);
  munmap(pages.at(), kPage);
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_TRUE(cache.is_live(lease->lkey));
}

TEST_F(InFlight, AnotherThreadMayReleaseThemAfterTheirThreadHasEnded) {
  cache.key(pages.at());
  std::vector<pinwatch_lease> leases(5000);
  std::thread([&] {
    for (pinwatch_lease& lease : leases) lease = acquire(0);
  }).join();
  munmap(pages.at(), kPage);
  for (pinwatch_lease& lease : std::span(leases).first(leases.size() - 1)) pinwatch_release(&lease);
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_EQ(cache.live(), 1U);
  pinwatch_release(&leases.back());
  EXPECT_TRUE(eventually([&] { return cache.live() == 0; }));
}

TEST_F(InFlight, WithNoMemoryForMoreSlotsLeasesAreCounted) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer needs mmap";
  in_child([&] {
    cache.key(pages.at());
    std::vector<pinwatch_lease> leases(1000, pinwatch_lease{});
    cache.key(pages.at());
    refuse(SYS_mmap, ENOMEM);
    for (pinwatch_lease& lease : leases) lease = acquire(0);
    EXPECT_EQ(leases.back().opaque[0], 0U);
    EXPECT_EQ(cache.stats().hits, 1001U);
    for (pinwatch_lease& lease : leases) pinwatch_release(&lease);
    EXPECT_EQ(cache.stats().idle_pinned_bytes, kPage);
  });
}

// The other cache's backend does not return until the misses have.
TEST(SlowBackend, StallsNoMissOfAnotherCache) {
  in_child([] {
    ASSERT_TRUE(set_memlock(64 * kPage));
    const Pages pages(48 + 400);
    std::latch misses_are_done(1);
    FakeCache slow;
    FakeCache quick;
    slow.before_deregister = [&](const pinwatch_region&) { return misses_are_done.wait(), 0; };
    for (size_t page = 0; page < 48; ++page) slow.key(pages.at(page));
    // A wait for the worker would last 200 ms each time, and in all longer than this.
    alarm(40);
    for (size_t page = 48; page < 448; ++page) quick.key(pages.at(page));
    EXPECT_LE(slow.live() + quick.live(), 64U);

    const size_t room = quick.live() - 1;
    quick.before_register = [&](const pinwatch_region&) {
      return quick.live() > room ? -ENOMEM : 0;
    };
    const pinwatch_acquire_options bypass = with_flags(PINWATCH_BYPASS_CACHE);
    pinwatch_lease lease;
    EXPECT_EQ(pinwatch_acquire_ex(quick, pages.at(), 1, 0, &bypass, &lease), 0);
    pinwatch_release(&lease);
    misses_are_done.count_down();
  });
}

TEST(SlowBackend, StillGivesUpItsPinsWhenOtherDeregistrationsDoNotHelp) {
  const Pages pages(4);
  FakeCache slow;
  FakeCache busy;
  FakeCache needy;
  slow.before_deregister = [](const pinwatch_region&) {
    return sys::sleep_for(10 * sys::kMillisecond), 0;
  };
  slow.key(pages.at(0));
  slow.key(pages.at(1));
  munmap(pages.at(0), kPage);
  ASSERT_TRUE(eventually([&] { return slow.live() == 1; }));
  needy.before_register = [&](const pinwatch_region&) {
    busy.key(pages.at(2));
    return slow.live() != 0 ? -ENOMEM : 0;
  };
  EXPECT_NO_THROW(needy.key(pages.at(3)));
}

}  // namespace
}  // namespace pinwatch::test
