// What a cache takes from its process: address space, threads, and the time of other threads.
#include <malloc.h>

#include <deque>
#include <filesystem>

#include "tests/support/fake_device.h"
#include "tests/support/notifier.h"
#include "tests/support/process.h"
#include "tests/support/syscall_counter.h"

namespace pinwatch::test {
namespace {

size_t threads() { return count_entries("/proc/self/task"); }

class Footprint : public testing::Test {
  void SetUp() override {
    if (kSanitized) GTEST_SKIP() << "a sanitizer has threads and mappings of its own";
  }
};

// The worker frees a block as it deregisters, for which glibc would reserve 64 MiB. The figure of
// 3 MiB is for pages of 4 KiB.
TEST_F(Footprint, OfTheFirstCacheIsUnder3MiBAlsoAfterTheWorkerHasDeregistered) {
  in_child([] {
    const Pages pages(2);
    const size_t before = status_bytes("VmSize:");
    FakeCache cache;
    const uint32_t key = cache.key(pages.at());
    ASSERT_EQ(cache.key(pages.at()), key);
    SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
    ASSERT_EQ(madvise(pages.at(), kPage, MADV_DONTNEED), 0);
    ASSERT_TRUE(eventually([&] { return cache.live() == 0; }));
    EXPECT_LT(status_bytes("VmSize:") - before, kPage == 4 * kKiB ? 3 * kMiB : 16 * kMiB);
  });
}

// glibc allocates a thread's values of all keys but the first 32.
TEST_F(Footprint, OurThreadsEndWithoutAHeapBesideManyPthreadKeys) {
  in_child([] {
    std::array<pthread_key_t, 40> keys{};
    for (pthread_key_t& key : keys) ASSERT_EQ(pthread_key_create(&key, nullptr), 0);
    const size_t before = status_bytes("VmSize:");
    FakeCache cache;
    SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
    ASSERT_EQ(cache.close(), 0);
    EXPECT_LT(status_bytes("VmSize:"), before + 32 * kMiB);
  });
}

TEST_F(Footprint, ABackendThatAllocatesOnTheWorkerLeavesAHoleAlone) {
  in_child([] {
    FakeCache cache;
    std::deque<std::vector<char>> kept;
    cache.before_deregister = [&](const pinwatch_region&) {
      kept.emplace_back(100);
      return 0;
    };
    const Pages hole(512 * kMiB / kPage, kAnonymous | MAP_NORESERVE);
    cache.key(hole.at());
    SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
    munmap(hole.at(), hole.bytes());
    ASSERT_TRUE(eventually([&] { return cache.live() == 0; }));
    EXPECT_EQ(count_mappings_in(hole.range()), 0U);
  });
}

TEST_F(Footprint, ThreadsEndWithTheLastCacheOrNotifier) {
  in_child([] {
    const Pages pages(1);
    for (int round = 0; round < 20; ++round) {
      std::optional<FakeCache> cache(std::in_place);
      std::optional<Notifier> notifier(std::in_place);
      const uint32_t key = cache->key(pages.at());
      ASSERT_EQ(pinwatch_watch(*notifier, pages.at(), 1, 1), 0);
      ASSERT_GT(threads(), 1U);
      if ((pinwatch_features() & PINWATCH_HAS_KERNEL) != 0) {
        sys::call(SYS_madvise, pages.at(), kPage, MADV_DONTNEED);
        EXPECT_NE(cache->key(pages.at()), key) << "the kernel source works in each round";
        EXPECT_TRUE(notifier->readable(30000));
      }
      round % 2 == 0 ? cache.reset() : notifier.reset();
      cache.reset();
      notifier.reset();
      ASSERT_EQ(threads(), 1U);
    }
    pinwatch_features();
    EXPECT_EQ(threads(), 1U);
  });
}

// The child keeps the userfaultfd open, and nobody reads that any more.
TEST_F(Footprint, AnUnmapAfterTheLastCloseDoesNotWaitBesideARawChild) {
  in_child([] {
    const Pages large(64 * kMiB / kPage);
    FakeCache cache;
    cache.key(large.at());
    const auto child = static_cast<pid_t>(sys::call(SYS_clone, SIGCHLD, 0, 0, 0, 0));
    if (child == 0) {
      sys::sleep_for(30 * sys::kSecond);
      _exit(0);
    }
    ASSERT_EQ(cache.close(), 0);
    alarm(20);
    EXPECT_EQ(sys::call(SYS_munmap, large.at(), kPage), 0);
    kill(child, SIGKILL);
  });
}

// The resident mapping comes first, and takes long enough to unregister for the other to move.
TEST_F(Footprint, AMappingThatMovesDuringTheLastCloseDoesNotStayRegistered) {
  in_child([] {
    constexpr size_t kPart = 40 * kMiB;
    const Pages all(6 * kPart / kPage, kAnonymous | MAP_NORESERVE);
    char* const here = all.at(3 * kPart / kPage);
    char* const there = here + 2 * kPart;
    mprotect(here - kPart, 4 * kPart, PROT_NONE);
    madvise(all.at(), 2 * kPart, MADV_NOHUGEPAGE);
    std::memset(all.at(), 1, 2 * kPart);
    for (int round = 0; round < 30; ++round) {
      alarm(20);
      FakeCache cache;
      map(here, kPart, kAnonymous | MAP_FIXED);
      for (char* const page : {all.at(), here}) cache.key(page);
      const auto child = static_cast<pid_t>(sys::call(SYS_clone, SIGCHLD, 0, 0, 0, 0));
      if (child == 0) {
        sys::sleep_for(30 * sys::kSecond);
        _exit(0);
      }
      std::thread mover([&] {
        sys::sleep_for(20 * sys::kMicrosecond * round);
        mremap(here, kPart, kPart, MREMAP_MAYMOVE | MREMAP_FIXED, there);
        map(here, kPart, kAnonymous | MAP_FIXED_NOREPLACE);
      });
      EXPECT_EQ(cache.close(), 0);
      mover.join();
      EXPECT_EQ(madvise(there, kPage, MADV_DONTNEED), 0);
      kill(child, SIGKILL);
      waitpid(child, nullptr, 0);
    }
  });
}

TEST_F(Footprint, NoChildInheritsAUserfaultfdWhileCachesComeAndGo) {
  in_child([] {
    const std::jthread other([](const std::stop_token& stop) {
      while (!stop.stop_requested()) const FakeCache cache;
    });
    for (int round = 0; round < 200; ++round) {
      in_child([] {
        for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
          EXPECT_NE(std::filesystem::read_symlink(entry), "anon_inode:[userfaultfd]");
        }
      });
    }
  });
}

// pthread_create would put a stack into the hole, call malloc, and take a lock of the loader.
TEST_F(Footprint, TheFirstMissAndWatchStartNoThreadAndLeaveAHoleAlone) {
  in_child([] {
    const FakeCache cache;
    Notifier notifier;
    const size_t before = threads();
    const Pages pages(1);
    const Pages hole(16 * kMiB / kPage);
    munmap(hole.at(), hole.bytes());
    cache.key(pages.at());
    ASSERT_EQ(pinwatch_watch(notifier, pages.at(), 1, 1), 0);
    EXPECT_EQ(count_mappings_in(hole.range()), 0U);
    EXPECT_EQ(threads(), before);
  });
}

TEST_F(Footprint, TheLastCloseEndsTheThreadsAfterTheProgramHasClosedAllDescriptors) {
  in_child([] {
    const Pages pages(1);
    FakeCache cache;
    cache.key(pages.at());
    for (int descriptor = 3; descriptor < 1024; ++descriptor) close(descriptor);
    ASSERT_EQ(cache.close(), 0);
    EXPECT_EQ(threads(), 1U);
  });
}

TEST_F(Footprint, CachesComeAndGoBesideAThreadThatUnmaps) {
  in_child([] {
    const Pages pages(4);
    const std::jthread other([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        map(pages.at(2), kPage, kAnonymous | MAP_FIXED);
        madvise(pages.at(3), kPage, MADV_DONTNEED);
        sys::call(SYS_madvise, pages.at(3), kPage, MADV_DONTNEED);
      }
    });
    for (int round = 0; round < 200; ++round) {
      const FakeCache cache;
      const uint32_t key = cache.key(pages.at());
      map(pages.at(), kPage, kAnonymous | MAP_FIXED);
      ASSERT_NE(cache.key(pages.at()), key);
    }
    EXPECT_EQ(threads(), 2U);
  });
}

TEST_F(Footprint, AMissInAKnownMappingMakesNoSystemCall) {
  SKIP_WITHOUT(kBothSources);
  if ((pinwatch_features() & PINWATCH_HAS_MODULE) != 0) GTEST_SKIP() << "the module takes some";
  for (const char* sources : {"both", "hooks"}) {
    const auto scenario = [&](auto mark) {
      setenv("PINWATCH_SOURCES", sources, 1);
      // Under a finite RLIMIT_MEMLOCK, the first region would wake the worker to let it expire.
      auto options = with_limit(SIZE_MAX);
      options.idle_ms = UINT32_MAX;
      const FakeCache cache(options);
      const Pages pages(64);
      for (const size_t page : {0U, 2U}) cache.key(pages.at(page));
      let_other_threads_finish();
      mark();
      for (size_t page = 4; page < 24; page += 2) cache.key(pages.at(page));
      mark();
    };
    EXPECT_EQ(count_system_calls(scenario), 0) << sources;
  }
}

}  // namespace
}  // namespace pinwatch::test
