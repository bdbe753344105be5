// What only the simulated device can show of the preload's windows: bounds, limits and faults.
#include "tests/support/strict_windows.h"

#include <sys/sysinfo.h>

#include <csignal>
#include <latch>
#include <set>
#include <thread>

#include "base/leak_checker.h"
#include "tests/adapters/windows_fixture.h"
#include "tests/support/pinning_verbs.h"

// One test exits from a signal handler, as real programs do.
// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is ThreadSanitizer's
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() {
  return "report_signal_unsafe=0";
}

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
      if (round == 20) {
        in_child([] {});  // the window is closed after that, and its index comes again
      }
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

TEST_F(StrictWindows, OnlySoManyAreBoundAtOnce) {
  on_a_device([&] {
    constexpr size_t kBuffers = 1100;
    const Pages many(kBuffers);
    std::vector<Region> live;
    for (size_t page = 0; page < kBuffers; ++page) {
      reg(many.at(page), kPage, kWrite);
      live.push_back(reg(many.at(page), kPage, kWrite));
    }
    EXPECT_EQ(counts().windows, 1024U);
    EXPECT_EQ(peer->write(many.at(kBuffers - 1), live.back()->rkey, "x"), IBV_WC_SUCCESS);
  });
}

TEST_F(StrictWindows, KeysEndWithTheirMemoryWhileAnotherThreadIsHeldUpInABind) {
  on_a_device([&] {
    static std::latch is_held_up(1);
    static std::latch may_go_on(1);
    for (const size_t page : {0U, 1U, 4U}) warm(pages->at(page), kPage);
    const std::array regions{reg(pages->at(0), kPage, kWrite), reg(pages->at(1), kPage, kWrite),
                             reg(pages->at(2), kPage, kWrite)};
    traits.during_next_bind = [] {
      is_held_up.count_down();
      may_go_on.wait();
    };
    std::thread other([&] { EXPECT_TRUE(gets_a_window(pages->at(4), kPage)); });
    is_held_up.wait();
    munmap(pages->at(), 3 * kPage);
    for (const Region& region : regions) {
      EXPECT_EQ(peer->write(region->addr, region->rkey, "x"), IBV_WC_REM_ACCESS_ERR);
    }
    may_go_on.count_down();
    other.join();
  });
}

// In place of the check at exit, for a test that cannot close its domain.
void check_for_leaks_now() {
  if (leak_checker::runs()) __lsan_do_leak_check();
}

TEST_F(StrictWindows, ASignalHandlerMayCleanUpAndExitDuringABind) {
  for (const bool while_registering : {true, false}) {
    on_a_device(
        [&] {
          alarm(30);
          for (const size_t page : {0U, 1U}) warm(pages->at(page), kPage);
          static ibv_mr* const held = reg(pages->at(), kPage, kWrite).release();
          Region region =
              while_registering ? Region(nullptr, ibv_dereg_mr) : reg(pages->at(1), kPage, kWrite);
          std::signal(SIGTERM, [](int) {
            const ibv_mr copy = *held;
            const int errors =
                ibv_dereg_mr(held) + ibv_dealloc_pd(copy.pd) + ibv_close_device(copy.context);
            // NOLINTNEXTLINE(bugprone-signal-handler): real programs do this
            std::exit(errors + munmap(copy.addr, copy.length) != 0 ? 1 : 0);
          });
          traits.during_next_bind = [] { raise(SIGTERM); };
          region.reset();
          reg(pages->at(1), kPage, kWrite);
          FAIL() << "nothing was bound";
        },
        check_for_leaks_now);
  }
}

TEST_F(StrictWindows, ADeregistrationInsideAnotherCallEndsItsKeyWithThatCall) {
  on_a_device([&] {
    alarm(30);
    for (const size_t page : {0U, 1U}) warm(pages->at(page), kPage);
    static ibv_mr* const held = reg(pages->at(), kPage, kWrite).release();
    const uint32_t rkey = held->rkey;
    traits.during_next_bind = [] { EXPECT_EQ(ibv_dereg_mr(held), 0); };
    const Region region = reg(pages->at(1), kPage, kWrite);
    EXPECT_EQ(peer->write(pages->at(), rkey, "x"), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(peer->write(pages->at(1), region->rkey, "x"), IBV_WC_SUCCESS);
  });
}

TEST_F(StrictWindows, NothingUsesARemovedDeviceAfterItIsClosed) {
  on_a_device([&] {
    domain = open_domain();
    reg(pages->at(2), kPage, kLocal);
    for (const size_t page : {0U, 1U}) warm(pages->at(page), kPage);
    ASSERT_NE(reg(pages->at(1), kPage, kWrite).release(), nullptr);
    warm(pages->at(), kPage);
    traits.is_removed = true;
    EXPECT_EQ(ibv_close_device(domain->context), 0);
    const size_t until_the_close = counts().refusals;
    EXPECT_GE(until_the_close, 4U);
    in_child([] {});
    munmap(pages->at(), 3 * kPage);
    let_other_threads_finish();
    EXPECT_EQ(counts().refusals, until_the_close);
    traits.is_removed = false;
  });
}

TEST_F(StrictWindows, TheProgramGetsNoEventOfOurQueuePair) {
  on_a_device([&] {
    warm(pages->at(), kPage);
    const loopback::Link link(domain);
    ASSERT_EQ(counts().pairs, 3U);
    strict_windows::raise_on_each_pair(domain->context, IBV_EVENT_QP_FATAL);
    std::vector<const ibv_qp*> seen;
    for (ibv_async_event event{}; ibv_get_async_event(domain->context, &event) == 0;) {
      seen.push_back(event.element.qp);
    }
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
