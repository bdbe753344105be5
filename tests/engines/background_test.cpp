// Registration in the background.
#include <malloc.h>

#include "tests/engines/rig.h"
#include "tests/support/held_up_unmap.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

size_t pinning_threads() {
  return static_cast<size_t>(std::ranges::count_if(
      std::filesystem::directory_iterator("/proc/self/task"), [](const auto& task) {
        std::string name;
        std::ifstream(task.path() / "comm") >> name;
        return name == "pinwatch-pin";
      }));
}

bool is_readable(pinwatch_cache* cache) {
  pollfd asked{pinwatch_completion_fd(cache), POLLIN, 0};
  return poll(&asked, 1, 0) == 1;
}

// Its one card holds up each registration.
class Background : public testing::Test {
 protected:
  void SetUp() override {
    rig.cards[0].before_register = [&](auto&) { return stop.pass(); };
  }

  Stop stop;
  Rig rig{1};
  const Chunks pool{4};
};

TEST_F(Background, TheCallReturnsAndTheDescriptorTellsOfTheEnd) {
  ASSERT_EQ(rig.start(pool.at(), pool.bytes(), 42), 0);
  ASSERT_TRUE(stop.is_reached_by(2));
  EXPECT_FALSE(is_readable(rig));
  EXPECT_EQ(Held(rig, pool.at(), pool.bytes(), kAll, PINWATCH_NO_WAIT).status, -EAGAIN);
  stop.open();
  const Held done(rig);
  EXPECT_EQ(done.cookie, 42U);
  EXPECT_EQ(done.pieces().size(), 4U);
  EXPECT_FALSE(is_readable(rig));
  EXPECT_EQ(Held(rig, pool.at(), pool.bytes(), kAll, PINWATCH_NO_WAIT).keys(), done.keys());
}

TEST(BackgroundOnUnwatchedMemory, HasThePagesThatAreThereWhenTheCompletionIsRead) {
  SKIP_WITHOUT_IO_URING();
  with_sources("none", [] {
    PinnedCache cache;
    const Pages pages(2);
    const auto complete_after = [&](auto change) {
      must(pinwatch_start_acquire(cache, pages.at(), pages.bytes(), PINWATCH_LOCAL_WRITE, 1,
                                  nullptr, 0) == 0 &&
               eventually([&] { return is_readable(cache); }),
           "starting");
      change();
      const Held done(cache);
      EXPECT_TRUE(done.status != 0 ||
                  arrives(cache.ring(), pages.at(), pages.bytes(), done.keys()[0]));
      return done.status;
    };
    EXPECT_EQ(complete_after([] {}), 0);
    EXPECT_EQ(complete_after([&] { madvise(pages.at(1), kPage, MADV_DONTNEED); }), 0);
    EXPECT_EQ(complete_after([&] { map(pages.at(), kPage, kAnonymous | MAP_FIXED); }), 0);
    EXPECT_EQ(complete_after([&] { munmap(pages.at(1), kPage); }), -ECANCELED);
  });
}

TEST_F(Background, RequestsForOneRangeMakeOneRegistration) {
  for (uint64_t cookie = 0; cookie < 3; ++cookie) ASSERT_EQ(rig.start(pool.at(), kPage, cookie), 0);
  std::jthread plain([&] { EXPECT_EQ(Lease(rig, pool.at() + 1, 1)->lkey, 1U); });
  std::jthread multi(
      [&] { EXPECT_EQ(Held(rig, pool.at(), kPage).keys(), std::vector<uint32_t>{1}); });
  EXPECT_TRUE(eventually([&] { return rig.stats().misses == 5; }));
  stop.open();
  uint64_t cookies = 0;
  for (int completion = 0; completion < 3; ++completion) {
    const Held done(rig);
    EXPECT_EQ(done.keys(), std::vector<uint32_t>{1});
    cookies |= 1U << done.cookie;
  }
  plain.join(), multi.join();
  EXPECT_EQ(cookies, 0b111U);
  EXPECT_EQ(stop.arrived(), 1);
}

TEST_F(Background, ThreadsThatStartAtOnceMakeOneRegistrationToo) {
  stop.open();
  for (uint32_t round = 1; round <= 50; ++round) {
    const auto start = [&] { EXPECT_EQ(rig.start(pool.at(), pool.bytes()), 0); };
    {
      const std::jthread one(start);
      const std::jthread other(start);
    }
    const Held first(rig);
    EXPECT_EQ(Held(rig).keys(), first.keys());
    ASSERT_EQ(rig.cards[0].registrations, 4 * round);
    madvise(pool.at(), pool.bytes(), MADV_DONTNEED);
  }
}

TEST_F(Background, HitsAndOtherMissesGoOnMeanwhile) {
  rig.cards[0].before_register = [&](auto& region) {
    return region.length > kPage ? stop.pass() : 0;
  };
  const uint32_t key = Lease(rig, pool.at(), kPage)->lkey;
  ASSERT_EQ(rig.start(pool.at(), 2 * kChunk), 0);
  ASSERT_TRUE(stop.is_reached_by(2));
  EXPECT_EQ(Lease(rig, pool.at(), kPage)->lkey, key);
  EXPECT_NE(Lease(rig, pool.at(3), kPage)->lkey, key);
  stop.open();
  EXPECT_EQ(Held(rig).status, 0);
}

TEST_F(Background, ASmallRequestDoesNotWaitForAllOfALargeOne) {
  Rig one_thread(1, 1);
  one_thread.cards[0].before_register = [&](auto&) { return stop.pass(); };
  const Pages small(1);
  ASSERT_EQ(one_thread.start(pool.at(), pool.bytes(), 1), 0);
  ASSERT_EQ(one_thread.start(small.at(), kPage, 2), 0);
  stop.open();
  EXPECT_EQ(Held(one_thread).cookie, 2U);
}

TEST_F(Background, EachWayToLoseThePagesCancelsAndLeavesNoKey) {
  SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
  std::vector<std::function<void(char*)>> ways{
      [](char* page) { munmap(page, kPage), map_again(page, kPage); },
      [](char* page) { map(page, kPage, kAnonymous | MAP_FIXED); },
      [&](char* page) { pinwatch_invalidate(rig, page, kPage); },
      [](char* page) { raw_munmap(page, kPage), map_again(page, kPage); }};
  // To the module alone every discard is raw, and those have a test of their own.
  if ((pinwatch_features() & (PINWATCH_HAS_MODULE | PINWATCH_HAS_HOOKS)) != PINWATCH_HAS_MODULE) {
    ways.emplace_back([](char* page) { madvise(page, kPage, MADV_DONTNEED); });
  }
  for (const auto& lose : ways) {
    Stop own;
    rig.cards[0].before_register = [&](auto&) { return own.pass(); };
    ASSERT_EQ(rig.start(pool.at(), pool.bytes()), 0);
    ASSERT_TRUE(own.is_reached_by(2));
    lose(pool.at());
    EXPECT_EQ(rig.stats().hits, 0U);  // which waits for the event of a raw call
    own.open();
    const Held done(rig);
    EXPECT_EQ(done.status, -ECANCELED);
    EXPECT_EQ(done.lease.lease.region, nullptr);
    EXPECT_EQ(own.arrived(), 2) << "it went on to the other chunks";
    EXPECT_EQ(pinwatch_fence(rig), 0);
    EXPECT_EQ(rig.live(), Counts{1}) << "the chunk that is done and untouched";
    EXPECT_EQ(rig.stats().regions, 1U);
    EXPECT_EQ(pinwatch_flush(rig), 0);
  }
}

TEST_F(Background, NoFurtherCardIsGivenABufferThatHasGone) {
  ASSERT_EQ(rig.add(), 1);
  ASSERT_EQ(rig.start(pool.at(), kPage), 0);
  ASSERT_TRUE(stop.is_reached_by(1));
  ASSERT_EQ(pinwatch_invalidate(rig, pool.at(), kPage), 0);
  stop.open();
  EXPECT_EQ(Held(rig).status, -ECANCELED);
  EXPECT_EQ(rig.cards[1].registrations, 0U);
  EXPECT_EQ(rig.live(), (Counts{0, 0}));
}

TEST_F(Background, AnUnmapCancelsACompletionThatIsUnread) {
  stop.open();
  for (const bool is_cached : {false, true}) {
    const Pages pages(1);
    if (is_cached) Lease(rig, pages.at(), kPage).release();
    ASSERT_EQ(rig.start(pages.at(), kPage), 0);
    ASSERT_TRUE(eventually([&] { return is_readable(rig); }));
    munmap(pages.at(), kPage);
    EXPECT_EQ(Held(rig).status, -ECANCELED);
  }
  EXPECT_EQ(pinwatch_fence(rig), 0);
  EXPECT_EQ(rig.live(), Counts{0});
}

TEST(BackgroundPins, ARequestSucceedsWhileAnEarlierUnmapOfItsAddressIsHeldUp) {
  SKIP_WITHOUT(kBothSources);
  Rig rig(1);
  const Pages pages(2);
  HeldUpUnmap earlier(pages.at(), pages.bytes());
  map_again(pages.at(), pages.bytes());
  const int started = rig.start(pages.at(), pages.bytes());
  earlier.end();
  ASSERT_EQ(started, 0);
  EXPECT_EQ(Held(rig).status, 0);
}

TEST(BackgroundPins, ARawDiscardIsNeverOverlookedByAnUnreadCompletion) {
  SKIP_WITHOUT_IO_URING();
  SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
  const loopback::IoUring ring;
  Rig rig(0);
  ASSERT_EQ(pinwatch_add_domain_io_uring(rig, ring.descriptor()), 0);
  const Chunks pool(2);
  const int status = (pinwatch_features() & PINWATCH_HAS_MODULE) != 0 ? -EAGAIN : -ECANCELED;
  for (const size_t discarded : {0U, 1U}) {
    ASSERT_EQ(Held(rig, pool.at(), pool.bytes()).status, 0);
    ASSERT_EQ(rig.start(pool.at(), kPage), 0);
    sys::call(SYS_madvise, pool.at() + discarded * kPage, kPage, MADV_DONTNEED);
    EXPECT_EQ(Held(rig).status, discarded == 0 ? status : 0);
  }
}

// A child inherits the order of the exit handlers, so this needs a process of its own.
TEST(BackgroundDeathTest, ExitStopsItsThreadsBeforeOlderObjectsAreDestroyed) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto program = [] {
    static std::atomic<bool> is_destroyed{false};
    std::atexit([] { is_destroyed = true, sys::sleep_for(50 * sys::kMillisecond), _exit(0); });
    Rig rig(1);
    rig.cards[0].before_register = [](auto&) {
      if (is_destroyed) _exit(1);
      return sys::sleep_for(sys::kMillisecond), 0;
    };
    const Chunks pool(1000);
    std::exit(rig.start(pool.at(), pool.bytes()));
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(0), "");
}

TEST_F(Background, ALaterRequestForTheSameAddressIsNotCancelledAndGetsAnotherKey) {
  ASSERT_EQ(rig.start(pool.at(), kPage, 1), 0);
  ASSERT_TRUE(stop.is_reached_by(1));
  map(pool.at(), kPage, kAnonymous | MAP_FIXED);
  ASSERT_EQ(rig.start(pool.at(), kPage, 2), 0);
  ASSERT_TRUE(stop.is_reached_by(2));
  stop.open();
  for (int completion = 0; completion < 2; ++completion) {
    const Held done(rig);
    EXPECT_EQ(done.status, done.cookie == 1 ? -ECANCELED : 0);
  }
}

TEST_F(Background, AFreeCancelsOnlyIfItTakesThePages) {
  SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
  if (kSanitized) GTEST_SKIP() << "needs glibc's allocator";
  constexpr size_t kBytes = 2000;
  const std::array blocks{static_cast<char*>(std::malloc(kBytes)),
                          static_cast<char*>(std::malloc(kBytes)),
                          static_cast<char*>(std::malloc(64 * kMiB))};
  ASSERT_EQ(rig.start(blocks[1], kBytes, 1), 0);
  ASSERT_EQ(rig.start(blocks[2], kBytes, 2), 0);
  for (char* block : blocks) std::free(block);
  stop.open();
  for (int completion = 0; completion < 2; ++completion) {
    const Held done(rig);
    EXPECT_EQ(done.status, done.cookie == 2 ? -ECANCELED : 0);
  }
}

TEST_F(Background, ABufferWithAHoleIsRefusedAtOnce) {
  munmap(pool.at(3), kPage);
  EXPECT_EQ(rig.start(pool.at(), pool.bytes()), -EFAULT);
  EXPECT_EQ(pinwatch_fence(rig), 0);
  EXPECT_EQ(rig.stats().regions, 0U);
  EXPECT_EQ(stop.arrived(), 0);
  EXPECT_FALSE(is_readable(rig));
}

TEST_F(Background, MemoryThatIsNotCachedStillGetsItsLease) {
  stop.open();
  const pinwatch_acquire_options bypass = with_flags(PINWATCH_BYPASS_CACHE);
  ASSERT_EQ(pinwatch_start_acquire(rig, pool.at(), pool.bytes(), 0, kAll, &bypass, 0), 0);
  EXPECT_EQ(Held(rig).lease.first.region->kind, PINWATCH_KIND_UNCACHED);
  EXPECT_EQ(rig.live(), Counts{0});
  let_other_threads_finish();
  with_sources("none", [&] {
    ASSERT_EQ(rig.start(pool.at(), pool.bytes()), 0);
    Held done(rig);
    EXPECT_EQ(done.lease.first.region->kind, PINWATCH_KIND_UNCACHED);
    EXPECT_EQ(rig.live(), Counts{4});
    done.release();
    EXPECT_EQ(rig.live(), Counts{0});
  });
}

TEST_F(Background, ClosingStopsWhatIsUnreadAndARefusedCloseLetsItBeStartedAgain) {
  rig.cards[0].before_register = [&](auto& region) {
    return region.length > kPage ? stop.pass() : 0;
  };
  const Pages pages(1);
  Lease held(rig, pages.at(), kPage);
  ASSERT_EQ(rig.start(pages.at(), kPage), 0);
  ASSERT_EQ(rig.start(pool.at(), pool.bytes()), 0);
  ASSERT_TRUE(stop.is_reached_by(2));
  const std::jthread opener([&] { sys::sleep_for(20 * sys::kMillisecond), stop.open(); });
  EXPECT_EQ(rig.close(), -EBUSY);
  for (int completion = 0; completion < 2; ++completion) EXPECT_EQ(Held(rig).status, -EAGAIN);
  ASSERT_EQ(rig.start(pool.at(), kPage), 0);
  EXPECT_EQ(rig.close(), -EBUSY);
  pinwatch_invalidate(rig, pool.at(), kPage);
  EXPECT_EQ(Held(rig).status, -ECANCELED);
  held.release();
  ASSERT_EQ(rig.start(pool.at(), pool.bytes()), 0);
  const int descriptor = pinwatch_completion_fd(rig);
  EXPECT_EQ(rig.close(), 0);
  EXPECT_EQ(fcntl(descriptor, F_GETFD), -1);
}

TEST_F(Background, ABlockingCallDoesNotWaitForThreadsThatAnotherCardHoldsUp) {
  ASSERT_EQ(rig.add(), 1);
  ASSERT_EQ(rig.start(pool.at(), pool.bytes(), 0, 0b01), 0);
  ASSERT_TRUE(stop.is_reached_by(2));
  const Chunks other(3);
  EXPECT_EQ(Held(rig, other.at(), other.bytes(), 0b10).pieces().size(), 3U);
  EXPECT_EQ(stop.arrived(), 2);
  stop.open();
  EXPECT_EQ(Held(rig).status, 0);
}

TEST_F(Background, ThreadsExistOnlyWhileThereIsWorkForThemAndAreBounded) {
  rig.cards[0].before_register = [&](auto& region) {
    return region.length > kPage ? stop.pass() : 0;
  };
  const Pages pages(1);
  ASSERT_TRUE(eventually([] { return pinning_threads() == 0; }));
  ASSERT_EQ(Held(rig, pages.at(), kPage).status, 0);
  ASSERT_EQ(rig.start(pages.at(), kPage), 0);
  EXPECT_EQ(Held(rig).status, 0);
  EXPECT_EQ(pinning_threads(), 0U);
  constexpr int kRequests = 200;
  for (int request = 0; request < kRequests; ++request) {
    ASSERT_EQ(rig.start(pool.at(), pool.bytes()), 0);
  }
  EXPECT_EQ(pinning_threads(), 2U);
  stop.open();
  for (int request = 0; request < kRequests; ++request) ASSERT_EQ(Held(rig).status, 0);
  EXPECT_TRUE(eventually([] { return pinning_threads() == 0; }));
}

TEST_F(Background, ItsThreadsAreNotBoundToTheCoreOfTheRequester) {
  cpu_set_t all{};
  sched_getaffinity(0, sizeof(all), &all);
  if (CPU_COUNT(&all) < 2) GTEST_SKIP() << "needs two cores";
  rig.cards[0].before_register = [&](auto&) {
    cpu_set_t own{};
    return sched_getaffinity(0, sizeof(own), &own) == 0 && CPU_EQUAL(&own, &all) ? 0 : -EXDEV;
  };
  std::jthread([&] {
    cpu_set_t one{};
    CPU_SET(static_cast<size_t>(sched_getcpu()), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(rig.start(pool.at(), kPage), 0);
  }).join();
  EXPECT_EQ(Held(rig).status, 0);
}

// The simulated card allocates, and with glibc a thread's first allocation maps 64 MiB.
TEST_F(Background, ABackendsAllocationDoesNotLandInTheHoleOfAnUnmappedBuffer) {
  if (kSanitized) GTEST_SKIP() << "needs glibc's allocator";
  constexpr size_t kBytes = 512 * kMiB;
  char* const large = map(nullptr, kBytes, kAnonymous | MAP_NORESERVE);
  ASSERT_EQ(rig.start(large, kPage), 0);
  ASSERT_TRUE(stop.is_reached_by(1));
  munmap(large, kBytes);
  stop.open();
  EXPECT_EQ(Held(rig).status, -ECANCELED);
  EXPECT_EQ(count_mappings_in(Range::clamped(address_of(large), kBytes)), 0U);
}

// The program has read the pages, so the pin replaces the zero page. The kernel module reports that
// unless the pinning thread has made the watch.
TEST(BackgroundPins, TheyStayCachedAndHaveThePagesThatAreMappedNow) {
  SKIP_WITHOUT_IO_URING();
  loopback::IoUring ring;
  Rig rig(0);
  ASSERT_EQ(pinwatch_add_domain_io_uring(rig, ring.descriptor()), 0);
  const Chunks pool(3);
  for (int round = 0; round < 20; ++round) {
    if (round % 2 != 0) {
      ASSERT_EQ(rig.start(pool.at(), pool.bytes(), 1), 0);
      spin_for(round * sys::kMillisecond / 100);
      munmap(pool.at(), pool.bytes());
      map_again(pool.at(), pool.bytes());
      ASSERT_EQ(Held(rig).status, -ECANCELED);
    }
    ASSERT_EQ(std::count(pool.at(), pool.at(3), 0), pool.bytes());
    ASSERT_EQ(rig.start(pool.at(), pool.bytes()), 0);
    const Held done(rig);
    ASSERT_EQ(done.pieces().size(), 3U);
    EXPECT_EQ(Held(rig, pool.at(), pool.bytes(), kAll, PINWATCH_NO_WAIT).keys(), done.keys());
    for (const pinwatch_piece& piece : done.pieces()) {
      EXPECT_TRUE(
          arrives(ring, static_cast<char*>(piece.address), piece.length, piece.keys[0].lkey));
    }
    if ((pinwatch_features() & PINWATCH_HAS_MODULE) != 0) {
      sys::call(SYS_madvise, pool.at(), pool.bytes(), MADV_DONTNEED);
    } else {
      madvise(pool.at(), pool.bytes(), MADV_DONTNEED);
    }
  }
}

}  // namespace
}  // namespace pinwatch::test
