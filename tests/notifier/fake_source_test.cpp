// A complete event source in one file, and the C interface running over it. No other file knows of
// it.
//
// The program is linked without the hooks. The tests play their part, so that the hit that needs no
// probe and no fence also runs under the sanitizers, whose allocators would make it probe.
#include <set>

#include "notifier/hook_status.h"
#include "notifier/hooked_call.h"
#include "notifier/mode.h"
#include "notifier/notifier.h"
#include "notifier/source.h"
#include "runtime/slow_path.h"
#include "tests/support/fake_device.h"
#include "tests/support/notifier.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

struct FakeSource final : notifier::Source {
  FakeSource() noexcept { notifier::sources::offer(*this); }

  bool start(const Settings& /*settings*/) override { return is_available; }
  int probe() override { return ++probes, probe_result.load(); }

  int subscribe(notifier::Watch& watch, const notifier::Subscription& /*subscription*/) override {
    if (add_result != 0) return add_result;
    watch.set_source(this);
    const std::lock_guard guard(mutex);
    watched.insert(&watch);
    return 0;
  }
  void unsubscribe(notifier::Watch& watch) override {
    const std::lock_guard guard(mutex);
    watched.erase(&watch);
  }
  bool still_valid(notifier::Watch& watch, Range /*part*/) override {
    if (!notifier::mode().always_probes) return true;
    const bool is_current = notifier::sources::probe(*this);
    notifier::sources::wait_for_reported_changes();
    return is_current && watch.valid();
  }

  bool watches(Range pages) {
    const std::lock_guard guard(mutex);
    return std::ranges::any_of(watched,
                               [&](auto* watch) { return watch->range().overlaps(pages); });
  }
  static void report_unmap(Range pages) {
    notifier::Delivery().report({.range = pages,
                                 .cause = PINWATCH_UNMAPPED,
                                 .source = PINWATCH_FROM_KERNEL,
                                 .certain = true});
  }

  bool is_available = true;
  int add_result = 0;
  std::atomic<int> probe_result{0};
  std::atomic<int> probes{0};
  std::mutex mutex;
  std::set<notifier::Watch*> watched;
};

FakeSource host;

Range page_of(const Pages& pages, size_t index) {
  return Range::clamped(address_of(pages.at(index)), kPage);
}

void pretend_to_have_hooks() {
  notifier::hook_functions = {.check = [] { notifier::trust_hooks(false); }};
}

TEST(FakeSource, ReplacesUserfaultfdAndItsEventsReachTheCacheAndTheNotifier) {
  in_child([] {
    const Pages pages(2);
    FakeCache cache;
    const Notifier notifier;
    EXPECT_NE(pinwatch_features() & PINWATCH_HAS_KERNEL, 0);
    const uint32_t key = cache.key(pages.at());
    ASSERT_EQ(pinwatch_watch(notifier, pages.at(), 1, 7), 0);
    EXPECT_TRUE(host.watches(pages.range()));
    EXPECT_EQ(cache.key(pages.at()), key);
    FakeSource::report_unmap(page_of(pages, 0));
    EXPECT_TRUE(notifier.readable(30000));
    EXPECT_EQ(notifier.only_event().sources, PINWATCH_FROM_KERNEL);
    EXPECT_NE(cache.key(pages.at()), key);
    EXPECT_EQ(pinwatch_flush(cache), 0);
    EXPECT_TRUE(host.watches(page_of(pages, 0))) << "the notifier's watch still needs it";
    EXPECT_EQ(pinwatch_unwatch(notifier, 7), 0);
    EXPECT_FALSE(host.watches(page_of(pages, 0)));
  });
}

// The second hit comes after 2^32 epochs, and then across the end of the counter.
TEST(Epoch, NoKeyIsDeregisteredUnderItsLeaseInAVeryOldProcess) {
  in_child([] {
    pretend_to_have_hooks();
    const Pages pages(2);
    FakeCache cache;
    const auto epoch = [] { return slow_path.word() / SlowPathFlags::kOneEpoch; };
    for (const uint64_t start : {uint64_t{1000}, UINT64_MAX / SlowPathFlags::kOneEpoch - 100}) {
      slow_path.next_epoch(start - epoch());
      cache.key(pages.at(0)), cache.key(pages.at(1)), cache.key(pages.at(1));
      let_other_threads_finish();
      const uint32_t key = cache.key(pages.at(0));
      const uint64_t at_the_hit = epoch();
      ASSERT_EQ(pinwatch_invalidate(cache, pages.at(1), kPage), 0);
      ASSERT_EQ(pinwatch_fence(cache), 0);  // which scans the slots
      let_other_threads_finish();
      slow_path.next_epoch(at_the_hit + (uint64_t{1} << 32) - epoch());
      ASSERT_TRUE(SlowPathFlags::all_clear(slow_path.word())) << "the hit must take the fast path";
      const Lease lease(cache, pages.at(0), 1);
      ASSERT_EQ(lease->lkey, key);
      // Unlike a flush, this looks at the slots only if the hit has marked the region.
      ASSERT_EQ(pinwatch_invalidate(cache, pages.at(0), kPage), 0);
      ASSERT_EQ(pinwatch_fence(cache), 0);
      let_other_threads_finish();
      EXPECT_TRUE(cache.is_live(key));
    }
  });
}

TEST(FakeSource, OneThatDoesNotOpenLeavesThePlaceToTheNext) {
  in_child([] {
    host.is_available = false;
    SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
    const Pages pages(1);
    FakeCache cache;
    const uint32_t key = cache.key(pages.at());
    EXPECT_FALSE(host.watches(pages.range()));
    sys::call(SYS_madvise, pages.at(), kPage, MADV_DONTNEED);
    EXPECT_NE(cache.key(pages.at()), key);
  });
}

TEST(FakeSource, NothingIsCachedThatItRefusesOrWhileItIsBusyOrOnceItIsLost) {
  for (const int trouble : {0, -EAGAIN, -EBADF}) {
    in_child([&] {
      const Pages pages(2);
      FakeCache cache;
      const uint32_t key = cache.key(pages.at());
      host.probe_result = trouble;
      host.add_result = trouble == 0 ? -EPERM : 0;
      EXPECT_EQ(Lease(cache, pages.at(1), 1)->kind, PINWATCH_KIND_UNCACHED);
      EXPECT_EQ(cache.key(pages.at()) == key, trouble == 0);
      host.probe_result = 0;
      EXPECT_EQ((pinwatch_features() & PINWATCH_HAS_KERNEL) == 0, trouble == -EBADF);
    });
  }
}

TEST(FakeSource, IsNotGivenDeviceMemory) {
  in_child([] {
    const Pages pages(1);
    must(mprotect(pages.at(), kPage, PROT_NONE) == 0, "mprotect");
    FakeCache cache;
    const uint32_t key = cache.key(pages.at());
    EXPECT_NE(cache.key(pages.at()), key);
    EXPECT_FALSE(host.watches(pages.range()));
  });
}

TEST(FakeSource, AHitWaitsForADeliveryThatHasBegun) {
  in_child([] {
    pretend_to_have_hooks();
    const Pages pages(1);
    FakeCache cache;
    const uint32_t key = cache.key(pages.at());
    std::atomic<int> step{0};
    const std::jthread source([&] {
      must(eventually([&] { return step == 1; }), "waiting for the hits");
      notifier::Delivery delivery;
      step = 2;
      sys::sleep_for(50 * sys::kMillisecond);
      delivery.report(
          {.range = pages.range(), .cause = PINWATCH_UNMAPPED, .source = PINWATCH_FROM_KERNEL});
    });
    for (int hit = 0; hit < 3; ++hit) ASSERT_EQ(cache.key(pages.at()), key);
    step = 1;
    ASSERT_TRUE(eventually([&] { return step == 2; }));
    EXPECT_NE(cache.key(pages.at()), key);
  });
}

// This one is over userfaultfd. The reader stands still in a lower watch of the same event, and so
// has not yet invalidated the region.
TEST(HeldUpReader, KeepsOnlyTheHitsOnItsEventsPagesWaiting) {
  struct Obstacle final : notifier::Watch {
    std::atomic<bool> is_open{false};
    bool changed(const notifier::Change& /*change*/, bool /*first*/) override {
      while (!is_open) sys::sleep_for(sys::kMillisecond);
      return false;
    }
    [[nodiscard]] trace::Registration describe() const override { return {}; }
  };
  in_child([] {
    host.is_available = false;
    pretend_to_have_hooks();
    const Pages pages(3);
    FakeCache cache;
    SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
    const std::array keys{cache.key(pages.at(1)), cache.key(pages.at(2))};
    Obstacle obstacle;
    ASSERT_EQ(notifier::arm(obstacle, page_of(pages, 0), page_of(pages, 0)).error, 0);
    ASSERT_TRUE(obstacle.publish());
    ASSERT_EQ(sys::call(SYS_madvise, pages.at(), 2 * kPage, MADV_DONTNEED), 0);
    alarm(20);
    EXPECT_EQ(cache.key(pages.at(2)), keys[1]);
    const std::jthread later([&] {
      sys::sleep_for(50 * sys::kMillisecond);
      obstacle.is_open = true;
    });
    EXPECT_NE(cache.key(pages.at(1)), keys[0]);
    notifier::disarm(obstacle);
  });
}

TEST(FenceFreeHit, NoLeasedRegionIsDeregisteredWhileItsPagesKeepChanging) {
  in_child([] {
    pretend_to_have_hooks();
    SKIP_WITHOUT(PINWATCH_HAS_MEMBARRIER);
    const Pages pages(4);
    FakeCache cache;
    cache.key(pages.at());
    const int probes = host.probes;
    cache.key(pages.at());
    ASSERT_EQ(host.probes, probes);
    const auto use = [&](const std::stop_token& stop) {
      for (size_t turn = 0; !stop.stop_requested(); ++turn) {
        const Lease lease(cache, pages.at(turn % 4), 1);
        EXPECT_TRUE(lease.extent().contains(Range::clamped(address_of(pages.at(turn % 4)), 1)));
        EXPECT_TRUE(turn % 3 != 0 || cache.is_live(lease->lkey));  // its mutex would hide races
      }
    };
    {
      const std::array users{std::jthread(use), std::jthread(use)};
      for (size_t turn = 0; turn < 2000; ++turn) {
        const Range page = page_of(pages, turn % 4);
        notifier::HookedCall(page).expect(page, PINWATCH_DISCARDED);
        EXPECT_EQ(pinwatch_fence(cache), 0);
        sys::sleep_for(20 * sys::kMicrosecond);
      }
    }
    EXPECT_TRUE(SlowPathFlags::all_clear(slow_path.word()));
    EXPECT_GT(cache.stats().invalidations, 100U);
    EXPECT_GT(cache.stats().hits, cache.stats().misses);
  });
}

}  // namespace
}  // namespace pinwatch::test
