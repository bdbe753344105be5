// fork copies a pinned page while other threads can still write to it. See runtime/fork_pins.h.
#include <dlfcn.h>
#include <malloc.h>
#include <poll.h>

#include <deque>
#include <optional>
#include <semaphore>
#include <span>

#include "base/lock.h"
#include "tests/engines/rig.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"
#include "tests/support/syscall_counter.h"

namespace pinwatch::test {
namespace {

constexpr size_t kBufferBytes = 100000;

// The child's calls walk the lists of free blocks.
bool child_can_allocate(size_t blocks) {
  const pid_t child = fork();
  if (child == 0) {
    close(STDERR_FILENO);
    alarm(10);
    static void* volatile latest;
    for (size_t count = 0; count < 2 * blocks; ++count) {
      latest = std::memset(std::malloc(64), 0, 64);
    }
    latest = std::malloc(kBufferBytes);
    _exit(latest != nullptr ? 0 : 1);
  }
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

// Forks while another thread frees small blocks. Returns how many children died in malloc.
int dead_children() {
  std::vector<void*> blocks(10000);
  std::binary_semaphore work(0);
  std::atomic<int> stage{0};
  const std::jthread frees([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (!work.try_acquire_for(std::chrono::milliseconds(10))) continue;
      stage = 1;
      for (void* block : blocks) std::free(block), spin_for(50);
      stage = 0;
    }
  });
  int dead = 0;
  for (int round = 0; round < 100; ++round) {
    for (void*& block : blocks) block = std::memset(std::malloc(64), 'A', 64);
    stage = -1;
    work.release();
    while (stage == -1) sys::relax();
    dead += child_can_allocate(blocks.size()) ? 0 : 1;
    while (stage != 0) sched_yield();
  }
  return dead;
}

enum class Left : uint8_t { kIdle, kMerged, kAligned, kInAFreedBuffer };

std::string name_of(const testing::TestParamInfo<Left>& test) {
  return std::array{"Idle", "Merged", "Aligned", "InAFreedBuffer"}.at(test.index);
}

class ChildsHeap : public testing::TestWithParam<Left> {};
INSTANTIATE_TEST_SUITE_P(Regions, ChildsHeap,
                         testing::Values(Left::kIdle, Left::kMerged, Left::kAligned,
                                         Left::kInAFreedBuffer),
                         name_of);

TEST_P(ChildsHeap, IsWholeAlthoughFreedBuffersWereCached) {
  SKIP_WITHOUT_IO_URING();
  if (kSanitized) GTEST_SKIP() << "the sanitizers do not survive a fork beside busy threads";
  const Left left = GetParam();
  pinwatch_cache_options options = default_options();
  options.alignment = left == Left::kAligned ? 256 * kKiB : 0;
  PinnedCache cache(options);
  std::array<void*, 12> buffers{};
  for (void*& buffer : buffers) buffer = std::memset(std::malloc(kBufferBytes), 1, kBufferBytes);
  const std::span used = std::span(buffers).first(left == Left::kAligned ? 0 : 10);
  for (void* buffer : used) Lease(cache, buffer, kBufferBytes);
  void* const kept = left == Left::kInAFreedBuffer ? std::realloc(buffers[5], 8) : buffers[5];
  std::optional<Lease> held;
  if (left != Left::kIdle) held.emplace(cache, kept, 8);
  for (void* buffer : std::span(buffers).first(11)) {
    if (buffer != kept) std::free(buffer);
  }
  EXPECT_EQ(dead_children(), 0);
  std::free(kept), std::free(buffers.back());
}

// CMake runs these under each allocator. While mimalloc's heap is new, it cuts the small blocks
// from the pages of the freed buffer.
TEST(ChildsHeapAroundASmallBuffer, IsWholeWhereALargeOneWasCached) {
  SKIP_WITHOUT_IO_URING();
  if (kSanitized) GTEST_SKIP() << "the sanitizers do not survive a fork beside busy threads";
  PinnedCache cache;
  constexpr size_t kLarge = 2 * kMiB;
  void* const large = std::memset(std::malloc(kLarge), 1, kLarge);
  EXPECT_GE(Lease(cache, large, kLarge)->length, kLarge);
  std::free(large);
  void* const small = memalign(kPage, kPage);  // conda-forge's jemalloc has no aligned_alloc
  {
    const Lease held(cache, small, kPage);
    EXPECT_EQ(dead_children(), 0);
  }
  std::free(small);
}

TEST(ChildsHeapAroundASmallBuffer, IsWholeWhateverTheAlignment) {
  SKIP_WITHOUT_IO_URING();
  if (kSanitized) GTEST_SKIP() << "the sanitizers do not survive a fork beside busy threads";
  pinwatch_cache_options options = default_options();
  options.alignment = 256 * kKiB;
  PinnedCache cache(options);
  std::vector<void*> blocks(10000);
  for (void*& block : blocks) block = std::malloc(64);
  // The blocks in its own page stay allocated, since any registration would pin that.
  const Range page = Range::clamped(address_of(blocks[5000]), 1).pages();
  const Lease held(cache, blocks[5000], 1);
  for (void*& block : blocks) {
    if (!page.overlaps({address_of(block) - 16, address_of(block) + 80})) {
      std::free(std::exchange(block, nullptr));
    }
  }
  EXPECT_EQ(dead_children(), 0);
  for (void* block : blocks) std::free(block);
}

// With mimalloc, a region serves a part of its buffer only while that cannot have been freed.
class PartsUnderMimalloc : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
    if (dlsym(RTLD_DEFAULT, "mi_version") == nullptr) GTEST_SKIP() << "mimalloc is not loaded";
  }

  const Pages pages_{8};
  FakeCache cache_;
};

TEST_F(PartsUnderMimalloc, AnIdleRegionServesOnlyRequestsForAllOfItsPages) {
  const uint32_t whole = cache_.key(pages_.at(), pages_.bytes());
  EXPECT_EQ(cache_.key(pages_.at() + 8, pages_.bytes() - 16), whole);
  for (const size_t page : {0U, 3U, 7U}) {
    const Lease part(cache_, pages_.at(page), kPage);
    EXPECT_EQ(part->length, kPage);
    EXPECT_EQ(cache_.key(pages_.at(page)), part->lkey);
  }
  EXPECT_EQ(cache_.key(pages_.at(), pages_.bytes()), whole);
}

TEST_F(PartsUnderMimalloc, ACacheThatAForkCannotUnpinKeepsNoPinBeyondItsLease) {
  FakeCache manual(options_with(PINWATCH_MANUAL_PROGRESS));
  Lease pool(manual, pages_.at(), pages_.bytes());
  Lease part(manual, pages_.at(1), kPage);
  EXPECT_STREQ(pinwatch_why_not_cached(pool.get()), "fork_protection");
  pool.release();
  part.release();
  EXPECT_EQ(manual.live(), 0U);
}

TEST_F(PartsUnderMimalloc, ALeasedPoolServesItsPartsAndNotItsNeighbour) {
  const Lease pool(cache_, pages_.at(), pages_.bytes() - 64);
  EXPECT_EQ(cache_.key(pages_.at(3), kPage), pool->lkey);
  EXPECT_EQ(Lease(cache_, pages_.at() + pages_.bytes() - 64, 64)->length, kPage);
}

TEST_F(PartsUnderMimalloc, APoolServesThemAlsoWhenItsLeaseWasAHit) {
  cache_.key(pages_.at(), pages_.bytes());
  const Lease pool(cache_, pages_.at(), pages_.bytes());
  EXPECT_EQ(cache_.key(pages_.at(3), kPage), pool->lkey);
}

TEST_F(PartsUnderMimalloc, ALeaseOnAPartDoesNotStandForThePools) {
  std::optional<Lease> pool(std::in_place, cache_, pages_.at(), pages_.bytes());
  std::deque<Lease> parts;
  for (const size_t page : {0U, 3U, 7U}) parts.emplace_back(cache_, pages_.at(page), kPage);
  pool.reset();
  EXPECT_EQ(Lease(cache_, pages_.at(5), kPage)->length, kPage);
}

TEST_F(PartsUnderMimalloc, APoolThatWasAHitServesThemUntilItsRelease) {
  const uint32_t whole = cache_.key(pages_.at(), pages_.bytes());
  {
    const Lease pool(cache_, pages_.at(), pages_.bytes());
    EXPECT_EQ(cache_.key(pages_.at(), pages_.bytes()), whole);  // a second lease comes and goes
    EXPECT_EQ(cache_.key(pages_.at(3), kPage), whole);
    std::thread([&] { EXPECT_EQ(cache_.key(pages_.at(4), kPage), whole); }).join();
  }
  std::thread([&] { EXPECT_EQ(Lease(cache_, pages_.at(5), kPage)->length, kPage); }).join();
  EXPECT_EQ(Lease(cache_, pages_.at(), kPage)->length, kPage);
}

TEST_F(PartsUnderMimalloc, APoolServesThemAfterAnEarlierHitOnItHasEnded) {
  const uint32_t whole = cache_.key(pages_.at(), pages_.bytes());
  std::optional<Lease> earlier(std::in_place, cache_, pages_.at(), pages_.bytes());
  const Lease pool(cache_, pages_.at(), pages_.bytes());
  earlier.reset();
  EXPECT_EQ(cache_.key(pages_.at(3), kPage), whole);
}

// The smaller block's lease takes the slot that the lease on all of the buffer had.
TEST_F(PartsUnderMimalloc, ASmallerBlockOnTheSamePagesDoesNotServeItsNeighbour) {
  const uint32_t whole = cache_.key(pages_.at(), pages_.bytes());
  EXPECT_EQ(cache_.key(pages_.at(), pages_.bytes()), whole);
  const Lease smaller(cache_, pages_.at(), pages_.bytes() - 64);
  EXPECT_EQ(smaller->lkey, whole);
  EXPECT_EQ(Lease(cache_, pages_.at() + pages_.bytes() - 64, 64)->length, kPage);
}

TEST_F(PartsUnderMimalloc, AHitOnAllOfABufferDoesNotWaitForMisses) {
  SKIP_WITHOUT(PINWATCH_HAS_MEMBARRIER);
  EXPECT_EQ(0, count_system_calls([&](auto mark) {
              const FakeCache cache;
              for (int round = 0; round < 3; ++round) cache.key(pages_.at(), pages_.bytes());
              std::atomic<int> rounds{0};
              const std::jthread misses([&] {
                for (; rounds < 2000; ++rounds) cache.key(Pages(1).at());
              });
              mark();
              while (rounds < 2000) cache.key(pages_.at(), pages_.bytes());
              mark();
            }));
}

TEST_F(PartsUnderMimalloc, ABackgroundRequestGetsOnlyItsOwnPages) {
  cache_.key(pages_.at(), pages_.bytes());
  ASSERT_EQ(pinwatch_start_acquire(cache_, pages_.at(3), kPage, 0, kAll, nullptr, 1), 0);
  const Held part(cache_);
  ASSERT_EQ(part.status, 0);
  EXPECT_EQ(part.lease.lease.region->length, kPage);
}

TEST_F(PartsUnderMimalloc, SharedMemoryServesThemAsEver) {
  const Pages shared(8, MAP_SHARED | MAP_ANONYMOUS);
  const FakeCache cache(options_with(PINWATCH_CACHE_SHARED_MEMORY));
  const uint32_t whole = cache.key(shared.at(), shared.bytes());
  EXPECT_EQ(cache.key(shared.at(3)), whole);
}

// glibc's statistics show whether freed small blocks go to the fastbins.
bool has_fastbins() {
  std::array<void*, 64> blocks{};
  for (void*& block : blocks) block = std::malloc(24);
  for (void* block : blocks) std::free(block);
#if __GLIBC_PREREQ(2, 33)
  return mallinfo2().smblks != 0;
#else
  return mallinfo().smblks != 0;
#endif
}

TEST(BeforeFork, IdlePrivateRegionsGoAndLeasedAndSharedOnesStay) {
  SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
  const bool had_fastbins = has_fastbins();
  const Pages own(4);
  const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
  FakeCache cache(options_with(PINWATCH_CACHE_SHARED_MEMORY));
  FakeCache other;
  const std::array idle{cache.key(own.at(0)), cache.key(own.at(0)), other.key(own.at(0))};
  const uint32_t of_shared = cache.key(shared.at());
  const Lease held(cache, own.at(2), kPage);
  const uint32_t leased = held->lkey;
  in_child([&] {
    EXPECT_FALSE(cache.is_live(idle[0]) || other.is_live(idle[2]));
    EXPECT_TRUE(cache.is_live(leased));
    EXPECT_TRUE(cache.is_live(of_shared) || !sys::kernel_is_at_least(5, 12));
  });
  EXPECT_EQ(has_fastbins(), had_fastbins) << "nothing was pinned that no lease has asked for";
  EXPECT_EQ(cache.key(own.at(0)), cache.key(own.at(0))) << "caching goes on";
}

// A handler that was installed before the library's runs after it, as another thread may.
std::function<void()> during_fork;
[[gnu::used, gnu::section(".preinit_array")]] void (*const kInstall)() = [] {
  pthread_atfork(
      [] {
        if (during_fork) during_fork();
      },
      nullptr, nullptr);
};

TEST(BeforeFork, AMissPinsOnlyItsOwnPagesAndOnlyUntilItsRelease) {
  pinwatch_cache_options options = default_options();
  options.alignment = 4 * kPage;
  FakeCache cache(options);
  const Pages pages(16);
  size_t bytes = 0;
  // Before Linux 5.12 the region is uncached, and so is not rounded to pages.
  during_fork = [&] { bytes = round_up(Lease(cache, pages.at(8), 1)->length, kPage); };
  in_child([&] { EXPECT_EQ(cache.live(), 0U); });
  during_fork = nullptr;
  EXPECT_EQ(bytes, kPage);
}

// The program may free the buffer as soon as a release has returned, while fork still goes on.
TEST_F(PartsUnderMimalloc, AHitThatEndsDuringAForkLeavesNothingPinned) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers do not survive a fork beside busy threads";
  const auto ends = [&](const char* what, size_t offset, size_t bytes, bool is_in_a_pool) {
    const uint32_t whole = cache_.key(pages_.at(), pages_.bytes());
    std::optional<Lease> pool;
    if (is_in_a_pool) pool.emplace(cache_, pages_.at(), pages_.bytes());
    std::optional<Lease> hit(std::in_place, cache_, pages_.at() + offset, bytes);
    pool.reset();
    ASSERT_EQ((*hit)->lkey, whole) << what;
    bool was_live = true;
    during_fork = [&] {
      std::thread([&] { hit.reset(), was_live = cache_.is_live(whole); }).join();
    };
    in_child([] {});
    during_fork = nullptr;
    EXPECT_FALSE(was_live) << what;
  };
  ends("all of the buffer", 0, pages_.bytes(), false);
  ends("a smaller block on its pages", 8, pages_.bytes() - 16, false);
  ends("a part that outlives its pool's lease", 3 * kPage, kPage, true);
  ends("the second of two on all of it", 0, pages_.bytes(), true);
}

TEST(BeforeFork, ItReturnsAlthoughItsCallerHoldsTheBackendsLock) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers do not survive a fork beside busy threads";
  FakeCache cache;
  std::mutex mutex;
  cache.before_deregister = [&](const pinwatch_region&) { return void(std::lock_guard(mutex)), 0; };
  const Pages pages(1);
  cache.key(pages.at());
  {
    const std::lock_guard guard(mutex);
    in_child([] {});
    EXPECT_FALSE(has_fastbins()) << "since the region was still pinned";
  }
  EXPECT_EQ(cache.close(), 0);
}

TEST(BeforeFork, ItReturnsAlsoWhileAnotherThreadKeepsDeregistering) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers do not survive a fork beside busy threads";
  FakeCache held_up;
  const FakeCache other;
  std::mutex mutex;
  held_up.before_deregister = [&](const pinwatch_region&) {
    return void(std::lock_guard(mutex)), 0;
  };
  const Pages pages(1);
  held_up.key(pages.at());
  std::atomic<bool> has_returned{false};
  std::thread busy([&] {
    EXPECT_TRUE(eventually(
        [&] { return other.key(pages.at()), pinwatch_flush(other), has_returned.load(); }));
  });
  mutex.lock();
  in_child([] {});
  mutex.unlock();
  has_returned = true;
  busy.join();
  EXPECT_EQ(held_up.close(), 0);
}

// The tests of the child's heap notice this only if their threads run at the same time.
TEST(BeforeFork, PagesThatALeaseHasOnlyByAlignmentCountAsExtraPages) {
  SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
  pinwatch_cache_options options = default_options();
  options.alignment = 4 * kPage;
  FakeCache cache(options);
  const Pages pages(16);
  const Lease held(cache, pages.at(8), 1);
  ASSERT_GT(held->length, kPage);
  in_child([] {});
  EXPECT_FALSE(has_fastbins());
}

TEST(BeforeFork, AnUnreadRequestWhoseBufferWasFreedCountsAsExtraPages) {
  SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
  const FakeCache cache;
  void* const buffer = std::malloc(kBufferBytes);
  EXPECT_EQ(pinwatch_start_acquire(cache, buffer, kBufferBytes, 0, 1, nullptr, 0), 0);
  pollfd completion{pinwatch_completion_fd(cache), POLLIN, 0};
  EXPECT_EQ(poll(&completion, 1, 30000), 1);
  std::free(buffer);
  in_child([] {});
  EXPECT_FALSE(has_fastbins());
}

// The first delay stands for one that a signal handler's fork has interrupted.
TEST(BeforeFork, ADelayThatEndsInAChildLeavesTheNextOneWorking) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers do not survive a fork beside busy threads";
  in_child([] {
    ForkDelay::register_handlers();
    std::optional<ForkDelay> interrupted(std::in_place);
    in_child([&] {
      interrupted.reset();
      std::atomic<int> stage{0};
      const std::jthread delays([&] {
        const ForkDelay delay;
        stage = 1;
        sys::sleep_for(50 * sys::kMillisecond);
        stage = 2;
      });
      while (stage == 0) sched_yield();
      in_child([&] { EXPECT_EQ(stage, 2); });
    });
  });
}

TEST(BeforeFork, ABackendMayForkItself) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers do not survive a fork beside busy threads";
  FakeCache cache;
  cache.before_register =
      cache.before_deregister = [](const pinwatch_region&) { return in_child([] {}), 0; };
  const Pages pages(4);
  cache.key(pages.at(0)), cache.key(pages.at(2));
  in_child([] {});
  EXPECT_EQ(cache.close(), 0);
}

// The ring refuses the worker thread, which tries again. Only a new worker does that so soon that
// it can overlap the forking thread's try, so each round has its own process.
TEST(BeforeFork, ARingWithASingleIssuerIsUnpinnedByThatThread) {
  constexpr unsigned kSingleIssuer = 1U << 12;
  io_uring ring{};
  if (io_uring_queue_init(1, &ring, kSingleIssuer) != 0) {
    GTEST_SKIP() << "needs io_uring of Linux 6.0";
  }
  io_uring_queue_exit(&ring);
  const auto forks_with_a_region = [&] {
    ASSERT_EQ(io_uring_queue_init(1, &ring, kSingleIssuer), 0);
    pinwatch_cache* cache = nullptr;
    ASSERT_EQ(pinwatch_cache_open_io_uring(ring.ring_fd, nullptr, &cache), 0);
    const Pages pages(1);
    Lease(cache, pages.at(), 1).release();
    in_child([] {});
    EXPECT_EQ(stats_of(cache).regions, 0U);
    EXPECT_EQ(pinwatch_cache_close(cache), 0);
    io_uring_queue_exit(&ring);
  };
  for (int round = 0; round < 100 && !HasFailure(); ++round) in_child(forks_with_a_region);
}

}  // namespace
}  // namespace pinwatch::test
