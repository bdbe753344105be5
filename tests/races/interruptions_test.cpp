// Signals, cancellation, fork and exit, at any moment.
#include <fcntl.h>

#include <csignal>

#include "tests/support/fake_device.h"
#include "tests/support/notifier.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier): null unless AddressSanitizer is there
extern "C" [[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);

namespace pinwatch::test {
namespace {

// A miss, a hit and an invalidation by each source, so that the thread is often inside pinwatch.
void churn_once(const FakeCache& cache) {
  char* buffer = map(nullptr, 2 * kPage);
  cache.key(buffer, 2 * kPage);
  cache.key(buffer);
  madvise(buffer, kPage, MADV_DONTNEED);
  munmap(buffer, 2 * kPage);
  void* block = std::malloc(5000);
  cache.key(block, 5000);
  std::free(block);
}

std::jthread churn(const FakeCache& cache) {
  return std::jthread([&cache](const std::stop_token& stop) {
    while (!stop.stop_requested()) churn_once(cache);
  });
}

void on_signal(int signal, void (*handler)(int)) {
  struct sigaction action {};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  must(sigaction(signal, &action, nullptr) == 0, "sigaction");
}

TEST(Signals, AHandlerMayUnmapWatchedPagesWhereverItInterrupts) {
  static std::atomic<char*> target{nullptr};
  static std::atomic<int> round{0};
  const Pages pages(3);
  FakeCache cache;
  on_signal(SIGUSR1, [](int) {
    // Several, and for half of the rounds raw: the reader must go on reading while it has no lock.
    for (size_t page = 0; page < 3; ++page) {
      if (round % 2 != 0) sys::call(SYS_madvise, target + page * kPage, kPage, MADV_DONTNEED);
      if (round % 2 == 0) madvise(target + page * kPage, kPage, MADV_DONTNEED);
    }
    target = nullptr;
  });
  std::jthread victim = churn(cache);
  const int step = (pinwatch_features() & PINWATCH_HAS_KERNEL) != 0 ? 1 : 2;
  for (round = 0; round < 3000; round += step) {
    const uint32_t key = cache.key(pages.at(), pages.bytes());
    target = pages.at();
    pthread_kill(victim.native_handle(), SIGUSR1);
    ASSERT_TRUE(eventually([] { return target == nullptr; }));
    ASSERT_NE(cache.key(pages.at(), pages.bytes()), key);
  }
}

// As a garbage collector does.
TEST(Signals, UnmapsGoOnWhileAnotherThreadIsSuspendedAnywhere) {
  static std::atomic<bool> suspended{false};
  FakeCache cache;
  FakeCache victims;
  on_signal(SIGUSR2, [](int) {
    suspended = true;
    sys::poll_until(sys::kNever, [] { return !suspended; });
  });
  std::jthread victim = churn(victims);
  for (int round = 0; round < 200; ++round) {
    const Pages pages(1);
    const uint32_t key = cache.key(pages.at());
    pthread_kill(victim.native_handle(), SIGUSR2);
    ASSERT_TRUE(eventually([] { return suspended.load(); }));
    munmap(pages.at(), kPage);
    map_again(pages.at(), kPage);
    suspended = false;
    ASSERT_NE(cache.key(pages.at()), key);
  }
}

// AddressSanitizer does not follow the unwinding of a cancelled thread. The guard zones of its
// frames stay poisoned, and whatever runs there at the thread's exit trips over them. This is the
// destructor of a key whose value lies in the thread's outermost frame.
[[gnu::no_sanitize_address]] void unpoison_stack_below(void* frame) {
  constexpr size_t kDepth = 64 * kKiB;
  if (__asan_unpoison_memory_region == nullptr) return;
  __asan_unpoison_memory_region(static_cast<char*>(frame) - kDepth, kDepth);
}

TEST(Cancellation, LeavesNoLockHeldAndNoRegionBehind) {
  static pthread_key_t key;  // before the library's keys, so that its destructor runs first
  ASSERT_EQ(pthread_key_create(&key, unpoison_stack_below), 0);
  FakeCache cache(options_with(PINWATCH_CACHE_SHARED_MEMORY));
  cache.before_register = cache.before_deregister = [](const pinwatch_region&) {
    pthread_testcancel();
    return 0;
  };
  static Pages* pages = nullptr;
  Pages own(1);
  pages = &own;
  // No object here has a destructor, since the sanitizers do not follow this kind of unwinding.
  const auto work = [](void* target) -> void* {
    pthread_setspecific(key, __builtin_frame_address(0));
    while (true) {
      pinwatch_lease lease;
      pinwatch_acquire(static_cast<pinwatch_cache*>(target), pages->at(), 1, 0, &lease);
      pinwatch_release(&lease);
      madvise(pages->at(), kPage, MADV_DONTNEED);
      fallocate(-1, FALLOC_FL_PUNCH_HOLE, 0, 1);  // a cancellation point inside a hook
      pthread_testcancel();
    }
  };
  for (int round = 0; round < 200; ++round) {
    pthread_t thread{};
    ASSERT_EQ(pthread_create(&thread, nullptr, work, cache), 0);
    sys::sleep_for(round * sys::kMicrosecond);
    pthread_cancel(thread);
    pthread_join(thread, nullptr);
  }
  // An unmap that was left in flight would keep shared memory from being cached.
  EXPECT_EQ(Lease(cache, Pages(1, MAP_SHARED | MAP_ANONYMOUS).at(), 1)->kind, PINWATCH_KIND_PINNED);
  EXPECT_EQ(cache.close(), 0);
}

TEST(Fork, UnderLoadHarmsNeitherSide) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers do not survive a fork beside busy threads";
  SKIP_WITHOUT_IO_URING();
  const Pages pages(4);
  PinnedCache pinned;
  FakeCache cache;
  const std::array threads{churn(cache), churn(cache)};
  for (int round = 0; round < 60 && !HasFailure(); ++round) {
    void* block = std::malloc(kMiB);
    cache.key(block, kMiB);
    ASSERT_TRUE(pinned.delivers(pages.at(), pages.bytes()));
    in_child([&] {
      std::free(block);
      EXPECT_TRUE(PinnedCache().delivers(pages.at(), pages.bytes()));
      munmap(pages.at(), pages.bytes());
      if (round % 2 == 0 && !HasFailure()) execl("/bin/true", "true", nullptr);
    });
    std::free(block);
    EXPECT_EQ(std::system("exit 3"), 3 << 8);  // by posix_spawn, which shares our memory
  }
  EXPECT_TRUE(pinned.delivers(pages.at(), pages.bytes()));
}

TEST(Exit, WhileOtherThreadsUnmap) {
  for (int round = 0; round < 30; ++round) {
    in_child([&] {
      static auto* cache = new FakeCache;
      std::thread([] {
        while (true) churn_once(*cache);
      }).detach();
      sys::sleep_for(sys::kMicrosecond * 100 * round);
      std::exit(0);
    });
  }
}

// The thread that forks is the child's main thread, and ends by returning.
TEST(Exit, OfTheProgramsLastThreadEndsTheProcess) {
  std::fflush(nullptr);
  pid_t child = -1;
  std::thread([&] {
    if ((child = fork()) != 0) return;
    static auto* cache = new FakeCache;
    [[maybe_unused]] static auto* notifier = new Notifier;
    std::thread([] {
      sys::sleep_for(50 * sys::kMillisecond);
      const Pages pages(1);
      const uint32_t key = cache->key(pages.at());
      if (cache->key(pages.at()) != key) _exit(1);
      std::atexit([] { _exit(7); });
    }).detach();
  }).join();
  int status = 0;
  if (!eventually([&] { return waitpid(child, &status, WNOHANG) == child; })) kill(child, SIGKILL);
  EXPECT_EQ(status, 7 << 8);
}

TEST(Threads, HundredsOfShortLivedOnesNeedNoMoreMemory) {
  const Pages pages(1);
  FakeCache cache;
  const uint32_t key = cache.key(pages.at());
  const auto wave = [&] {
    for (int count = 0; count < 300; ++count) {
      std::thread([&] { EXPECT_EQ(cache.key(pages.at()), key); }).join();
    }
    return count_mappings();
  };
  const size_t mappings = wave();
  EXPECT_LE(wave(), mappings + 10);
  EXPECT_EQ(cache.stats().hits, 600U);
}

TEST(Fence, IsExactWhileOthersLookAtTheRetiredRegion) {
  const Pages pages(1);
  FakeCache cache;
  // These never get a lease, because the region is a byte too short for them. They only reserve it.
  const std::jthread looker([&](const std::stop_token& stop) {
    const pinwatch_acquire_options only_look = with_flags(PINWATCH_LOOKUP_ONLY);
    pinwatch_lease lease;
    while (!stop.stop_requested()) {
      pinwatch_acquire_ex(cache, pages.at(), kPage + 1, 0, &only_look, &lease);
    }
  });
  for (int round = 0; round < 3000; ++round) {
    cache.key(pages.at());
    ASSERT_EQ(pinwatch_invalidate(cache, pages.at(), 1), 0);
    ASSERT_EQ(pinwatch_fence(cache), 0);
    ASSERT_EQ(cache.live(), 0U);
  }
}

}  // namespace
}  // namespace pinwatch::test
