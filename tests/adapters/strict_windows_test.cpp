// What only the simulated device can show of the preload's windows: bounds, limits and faults.
#include "tests/support/strict_windows.h"

#include <sys/sysinfo.h>

#include <set>

#include "tests/adapters/windows_fixture.h"
#include "tests/support/pinning_verbs.h"

namespace pinwatch::test {
namespace {

using strict_windows::counts;
using strict_windows::traits;
using StrictWindows = Windows;

TEST_F(StrictWindows, AKeyReachesExactlyItsBytes) {
  on_a_device([&] {
    warm(pages->at(), 2 * kPage);
    for (const size_t offset : {8U, 1000U}) {
      char* const start = pages->at() + offset;
      const Region region = reg(start, kPage, kRead | kWrite | kAtomic);
      ASSERT_NE(region->lkey, region->rkey);
      EXPECT_EQ(peer->write(start, region->rkey, std::string(kPage, 'x')), IBV_WC_SUCCESS);
      EXPECT_EQ(peer->write(start - 1, region->rkey, "y"), IBV_WC_REM_ACCESS_ERR);
      EXPECT_EQ(peer->write(start + kPage, region->rkey, "y"), IBV_WC_REM_ACCESS_ERR);
      EXPECT_EQ(peer->read(start + 1, region->rkey, kPage), "");
      EXPECT_EQ(peer->add_one(start - 8, region->rkey), IBV_WC_REM_ACCESS_ERR);
    }
  });
}

TEST_F(StrictWindows, ADeviceThatLacksThemOrFailsItsTrialGetsPlainRegistrations) {
  for (void (*prepare)() :
       {+[] { traits.is_iwarp = true; }, +[] { traits.port_is_down = true; },
        +[] { traits.keeps_old_keys = true; }, +[] { traits.drops_writes_to_windows = true; },
        +[] { traits.fails_next_bind = true; }}) {
    on_a_device(
        [&] {
          for (int round = 0; round < 2; ++round) EXPECT_FALSE(gets_a_window(pages->at(), kPage));
          const size_t after_the_trial = kernel_registrations();
          for (int round = 0; round < 3; ++round) {
            domain = ibv_alloc_pd(domain->context);
            for (int again = 0; again < 2; ++again) EXPECT_FALSE(gets_a_window(pages->at(), kPage));
          }
          EXPECT_EQ(kernel_registrations() - after_the_trial, 6U);
          EXPECT_EQ(counts().windows + counts().pairs, 0U);
        },
        prepare);
  }
}

TEST_F(StrictWindows, AFailedBindGivesAPlainRegistrationAndAFailedUnbindStillEndsTheKey) {
  on_a_device([&] {
    warm(pages->at(), kPage);
    traits.fails_next_bind = true;
    const Region region = reg(pages->at(), kPage, kWrite);
    EXPECT_EQ(region->lkey, region->rkey);
    EXPECT_EQ(peer->write(pages->at(), region->rkey, "x"), IBV_WC_SUCCESS);
    EXPECT_EQ(counts().windows + counts().pairs, 0U);
  });
  on_a_device([&] {
    warm(pages->at(), kPage);
    Region region = reg(pages->at(), kPage, kWrite);
    const uint32_t rkey = region->rkey;
    traits.fails_next_bind = true;
    EXPECT_EQ(ibv_dereg_mr(region.release()), 0);
    EXPECT_EQ(peer->write(pages->at(), rkey, "x"), IBV_WC_REM_ACCESS_ERR);
  });
}

TEST_F(StrictWindows, NoKeyComesAgainWhenTheWindowsAreSpentOrClosed) {
  on_a_device([&] {
    traits.max_windows = 4 * get_nprocs();  // of which a process takes two
    std::set<uint32_t> keys;
    size_t with_windows = 0;
    for (int round = 0; round < 400; ++round) {
      const Region region = reg(pages->at(), kPage, kWrite);
      EXPECT_TRUE(keys.insert(region->rkey).second);
      with_windows += region->lkey != region->rkey ? 1U : 0U;
      if (round == 20)
        in_child([] {});  // the window is closed after that, and its index comes again
    }
    EXPECT_GT(with_windows, 100U);
    EXPECT_LE(with_windows, 256U);
  });
}

TEST_F(StrictWindows, OurQueuePairGivesWayToTheProgramsAndItsKeysStay) {
  on_a_device([&] {
    warm(pages->at(), kPage);
    Region region = reg(pages->at(), kPage, kWrite);
    const uint32_t rkey = region->rkey;
    traits.max_pairs = 2;
    EXPECT_EQ(peer->write(pages->at(), rkey, "x"), IBV_WC_SUCCESS) << "which takes two";
    region.reset();
    EXPECT_EQ(peer->write(pages->at(), rkey, "x"), IBV_WC_REM_ACCESS_ERR);
    EXPECT_FALSE(gets_a_window(pages->at(), kPage));
  });
}

TEST_F(StrictWindows, TheProgramGetsNoEventOfOurQueuePair) {
  on_a_device([&] {
    warm(pages->at(), kPage);
    const loopback::Link link(domain);
    ASSERT_EQ(counts().pairs, 3U);
    strict_windows::raise_on_each_pair(domain->context, IBV_EVENT_QP_FATAL);
    std::vector<const ibv_qp*> seen;
    for (ibv_async_event event{}; ibv_get_async_event(domain->context, &event) == 0;)
      seen.push_back(event.element.qp);
    EXPECT_EQ(seen, (std::vector<const ibv_qp*>{link.near.pair.get(), link.far.pair.get()}));
  });
}

TEST_F(StrictWindows, AReregistrationEndsTheWindowAndGivesTheLibrarysKeys) {
  on_a_device([&] {
    pinning_verbs::allow_reregistration(true);
    warm(pages->at(), kPage);
    const Region region = reg(pages->at(), kPage, kWrite);
    const uint32_t rkey = region->rkey;
    ASSERT_EQ(ibv_rereg_mr(region.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, kWrite),
              0);
    EXPECT_EQ(region->lkey, region->rkey);
    EXPECT_EQ(peer->write(pages->at(), rkey, "x"), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(peer->write(pages->at(), region->rkey, "x"), IBV_WC_SUCCESS);
  });
}

TEST_F(StrictWindows, ADomainThatIsNotFromAllocPdGetsNone) {
  on_a_device([&] {
    ibv_pd parent = *domain;
    domain = &parent;
    for (int round = 0; round < 3; ++round) EXPECT_FALSE(gets_a_window(pages->at(), kPage));
    EXPECT_EQ(counts().binds, 0U);
  });
}

TEST_F(StrictWindows, AResponderThatReadsEventsExplainsAnAccessErrorAtOnce) {
  on_a_device([&] {
    const Region region = reg(pages->at(), kPage, kWrite);
    const loopback::Link link(domain);
    munmap(pages->at(), kPage);
    testing::internal::CaptureStderr();
    strict_windows::raise_on_each_pair(domain->context, IBV_EVENT_QP_ACCESS_ERR);
    ibv_async_event event{};
    EXPECT_EQ(ibv_get_async_event(domain->context, &event), 0);
    EXPECT_NE(testing::internal::GetCapturedStderr().find(in_hex(region->rkey)), std::string::npos);
  });
}

}  // namespace
}  // namespace pinwatch::test
