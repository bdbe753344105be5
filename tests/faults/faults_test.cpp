// Each thing that pinwatch depends on fails in turn. The result must be a safe mode or a clear
// error.
#include <grp.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

#include "base/linux/descriptor.h"
#include "tests/support/notifier.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class Faults : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_IO_URING();
    SKIP_WITHOUT(kBothSources);
  }

  // Returns whether the cache was hit.
  static bool never_stale(PinnedCache& cache, bool with_raw_calls) {
    const Pages pages(4);
    const uint64_t hits = cache.stats().hits;
    for (int round = 0; round < 4; ++round) {
      EXPECT_TRUE(cache.delivers(pages.at(), pages.bytes()));
      EXPECT_TRUE(cache.delivers(pages.at(), pages.bytes()));
      if (with_raw_calls && round % 2 != 0) raw_munmap(pages.at(1), kPage);
      munmap(pages.at(1), with_raw_calls && round % 2 != 0 ? 0 : kPage);
      map_again(pages.at(1), kPage);
    }
    return cache.stats().hits != hits;
  }

  static bool never_stale(bool with_raw_calls) {
    PinnedCache cache;
    return never_stale(cache, with_raw_calls);
  }

  static int sources() { return pinwatch_features() & kBothSources; }

  static void refuse_userfaultfd() {
    refuse(SYS_userfaultfd);
    refuse_with(SYS_ioctl, 1, linux_abi::kUffdNewDescriptor);
  }

  static void limit(__rlimit_resource resource, rlim_t value) {
    rlimit limits{};
    getrlimit(resource, &limits);
    limits.rlim_cur = value;
    must(setrlimit(resource, &limits) == 0, "setrlimit");
  }

  // A user of its own, because locked memory is counted for each user.
  static void drop_privileges() {
    const auto id = static_cast<uid_t>(60000 + getpid() % 5000);
    must(geteuid() != 0 || (setgroups(0, nullptr) == 0 && setgid(id) == 0 && setuid(id) == 0),
         "setuid");
  }
};

TEST_F(Faults, WithoutUserfaultfdTheHooksDo) {
  in_child([] {
    refuse_userfaultfd();
    EXPECT_EQ(sources(), PINWATCH_HAS_HOOKS);
    EXPECT_TRUE(never_stale(false));
  });
}

TEST_F(Faults, WithoutUserfaultfdStrictCachesNothing) {
  in_child([] {
    refuse_userfaultfd();
    setenv("PINWATCH_STRICT", "1", 1);
    EXPECT_FALSE(never_stale(true));
  });
}

TEST_F(Faults, WithoutTheSystemCallTheDeviceGivesUserfaultfd) {
  if (access("/dev/userfaultfd", R_OK | W_OK) != 0) GTEST_SKIP() << "cannot open /dev/userfaultfd";
  in_child([] {
    refuse(SYS_userfaultfd);
    EXPECT_EQ(sources(), kBothSources);
    EXPECT_TRUE(never_stale(true));
  });
}

TEST_F(Faults, WithoutADescriptorTableForTheReaderThereIsNoKernelSource) {
  in_child([] {
    refuse(SYS_close_range, ENOSYS);
    EXPECT_EQ(sources(), PINWATCH_HAS_HOOKS);
    EXPECT_TRUE(never_stale(false));
  });
}

TEST_F(Faults, WithoutMembarrierHitsTakeAFence) {
  for (const bool from_the_start : {true, false}) {
    in_child([&] {
      if (from_the_start) refuse(SYS_membarrier);
      const Pages pages(1);
      FakeCache cache;
      cache.key(pages.at());
      Lease lease(cache, pages.at(), 1);
      std::thread([&] { cache.key(pages.at()); }).join();  // with one thread no barrier is needed
      refuse(SYS_membarrier);
      munmap(pages.at(), kPage);
      EXPECT_EQ(pinwatch_fence(cache), 0);
      EXPECT_EQ(cache.live(), 1U);
      lease.release();
      EXPECT_TRUE(eventually([&] { return cache.live() == 0; }));
      EXPECT_EQ(pinwatch_features() & PINWATCH_HAS_MEMBARRIER, 0);
      EXPECT_TRUE(never_stale(true));
    });
  }
}

TEST_F(Faults, WithoutIoUringOpeningSaysSo) {
  in_child([] {
    const loopback::IoUring ring;
    refuse(SYS_io_uring_register);
    pinwatch_cache* cache = nullptr;
    EXPECT_EQ(pinwatch_cache_open_io_uring(ring.descriptor(), nullptr, &cache), -EPERM);
  });
}

TEST_F(Faults, WithoutThreadsANotifierHasHooksAndACacheSaysSo) {
  in_child([] {
    refuse(SYS_clone3, EAGAIN);
    refuse(SYS_clone, EAGAIN);
    EXPECT_EQ(sources(), PINWATCH_HAS_HOOKS);
    const Pages pages(1);
    const Notifier notifier;
    ASSERT_EQ(pinwatch_watch(notifier, pages.at(), 1, 1), 0);
    munmap(pages.at(), kPage);
    EXPECT_EQ(pinwatch_valid(notifier, 1), 0);
    FakeDevice device;
    const pinwatch_backend backend = device.backend();
    pinwatch_cache* cache = nullptr;
    EXPECT_EQ(pinwatch_cache_open(&backend, nullptr, &cache), -EAGAIN);
  });
}

TEST_F(Faults, WithoutDescriptorsNothingIsCached) {
  in_child([] {
    limit(RLIMIT_NOFILE, 0);
    pinwatch_notifier* notifier = nullptr;
    EXPECT_EQ(pinwatch_notifier_open(&notifier), -EMFILE);
    const Pages pages(2);
    const FakeCache cache;
    EXPECT_EQ(Lease(cache, pages.at(), 1)->kind, PINWATCH_KIND_UNCACHED);
    munmap(pages.at(1), kPage);
    EXPECT_THROW(cache.key(pages.at(1)), std::system_error);
  });
}

TEST_F(Faults, WithoutTheQueryIoctlMappingsAreReadAsText) {
  in_child([] {
    refuse_with(SYS_ioctl, 1, 0xc0686611, ENOTTY);  // PROCMAP_QUERY
    EXPECT_TRUE(never_stale(true));
  });
}

// Each round lets the arena run out at another step.
TEST_F(Faults, WithoutMemoryForTheArenaAnAcquireIsRightOrSaysSo) {
  for (const size_t before_fault : {0U, 1U, 20U}) {
    in_child([&] {
      PinnedCache cache;
      const Pages pages(400 * kMiB / kPage, kAnonymous | MAP_NORESERVE);
      size_t delivered = 0;
      for (size_t index = 0; index < 400; ++index) {
        if (index == before_fault) refuse_with(SYS_madvise, 2, MADV_WIPEONFORK, ENOMEM);
        char* buffer = pages.at() + index * kMiB;
        for (int round = 0; round < 2; ++round) {
          pinwatch_lease lease;
          const int error = pinwatch_acquire(cache, buffer, kPage, 0, &lease);
          ASSERT_TRUE(error == 0 || error == -ENOMEM) << error;
          if (error != 0) continue;
          ASSERT_TRUE(arrives(cache.ring(), buffer, kPage, lease.region->lkey));
          ++delivered;
          pinwatch_release(&lease);
          if (round == 0) madvise(buffer, kPage, MADV_DONTNEED);
        }
      }
      EXPECT_GE(delivered, 2 * before_fault);
      EXPECT_TRUE(delivered < 800 || stats_of(cache).evictions != 0) << "memory never ran out";
      EXPECT_THROW(FakeCache(), std::system_error);
    });
  }
}

TEST_F(Faults, WithoutMemoryForAnotherRegionAnIdleOneMakesRoom) {
  in_child([] {
    auto options = default_options();
    options.max_pinned_bytes = SIZE_MAX;
    const Pages pages(4000, kAnonymous | MAP_NORESERVE);
    FakeCache cache(options);
    cache.key(pages.at());
    refuse_with(SYS_madvise, 2, MADV_WIPEONFORK, ENOMEM);
    for (size_t page = 0; page < 4000; ++page) cache.key(pages.at(page));
    EXPECT_GT(cache.stats().evictions, 0U);
  });
}

TEST_F(Faults, AtTheMemlockLimitIdleRegionsMakeRoom) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root, to get a user that has locked nothing";
  in_child([] {
    limit(RLIMIT_MEMLOCK, kMiB);
    drop_privileges();
    auto options = default_options();
    options.max_pinned_bytes = SIZE_MAX;
    std::array<PinnedCache, 2> caches{PinnedCache(options), PinnedCache(options)};
    const Pages pages(8 * kMiB / kPage);
    madvise(pages.at(), pages.bytes(), MADV_NOHUGEPAGE);  // a slice of one counts as all of it
    for (size_t index = 0; index < 16; ++index) {
      EXPECT_TRUE(caches.at(index / 4 % 2).delivers(pages.at() + index * 512 * kKiB, 256 * kKiB));
    }
    EXPECT_GT(caches[0].stats().evictions, 0U);
    pinwatch_lease lease;
    EXPECT_EQ(pinwatch_acquire(caches[0], pages.at(), 2 * kMiB, 0, &lease), -ENOMEM);
  });
}

TEST_F(Faults, AnUnprivilegedUserHasBothSources) {
  in_child([] {
    drop_privileges();
    EXPECT_EQ(sources(), kBothSources);
    EXPECT_TRUE(never_stale(true));
  });
}

TEST_F(Faults, AtTheLimitOnMappingsWholeOnesAreWatched) {
  size_t most = 0;
  std::ifstream("/proc/sys/vm/max_map_count") >> most;
  if (most > 2000000) GTEST_SKIP() << "vm.max_map_count is too large to reach";
  in_child([&] {
    PinnedCache cache;
    ASSERT_TRUE(never_stale(cache, false));
    const Pages pages(8);
    const Pages filler(2 * most, kAnonymous | MAP_NORESERVE);
    for (size_t page = 0; mprotect(filler.at(page), kPage, PROT_READ) == 0;) page += 2;
    for (int round = 0; round < 2; ++round) {
      EXPECT_TRUE(cache.delivers(pages.at(3), kPage));
      EXPECT_TRUE(cache.delivers(pages.at(3), kPage));
      ASSERT_EQ(sys::call(SYS_madvise, pages.at(3), kPage, MADV_DONTNEED), 0);
    }
  });
}

TEST_F(Faults, TheProgramClosesEveryDescriptorAndReusesTheNumbers) {
  in_child([] {
    const Pages pages(3);
    FakeCache cache;
    const uint32_t first = cache.key(pages.at(0));
    const uint32_t second = cache.key(pages.at(2));
    ASSERT_EQ(syscall(SYS_close_range, 3, UINT_MAX, 0), 0);
    const int file = memfd_create("the program's", 0);
    for (int number = file + 1; number < 600; ++number) dup2(file, number);
    raw_munmap(pages.at(0), kPage);
    map_again(pages.at(0), kPage);
    EXPECT_NE(cache.key(pages.at(0)), first);
    ASSERT_EQ(sys::call(SYS_madvise, pages.at(2), kPage, MADV_DONTNEED), 0);
    EXPECT_NE(cache.key(pages.at(2)), second);
    EXPECT_EQ(sources(), PINWATCH_HAS_HOOKS);
    in_child([] {
      for (int number = 3; number < 600; ++number) ASSERT_NE(fcntl(number, F_GETFD), -1) << number;
    });
    EXPECT_EQ(lseek(file, 0, SEEK_END), 0);
  });
}

TEST_F(Faults, TheReaderHoldsNoneOfTheProgramsDescriptorsOpen) {
  in_child([] {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe2(ends.data(), O_NONBLOCK), 0);
    const FakeCache cache;
    close(ends[1]);
    char byte = 0;
    EXPECT_EQ(read(ends[0], &byte, 1), 0);
  });
}

TEST_F(Faults, TheProgramsOwnUserfaultfdIsLeftAlone) {
  const Pages pages(4);
  const Descriptor own(sys::status(SYS_userfaultfd, O_CLOEXEC | linux_abi::kUffdUserModeOnly));
  uffdio_api handshake{UFFD_API, 0, 0};
  ASSERT_EQ(ioctl(own.get(), UFFDIO_API, &handshake), 0);
  const auto claim = [&](size_t page) {
    uffdio_register request{{address_of(pages.at(page)), kPage}, UFFDIO_REGISTER_MODE_WP, 0};
    return ioctl(own.get(), UFFDIO_REGISTER, &request);
  };
  const auto is_claimed = [&](size_t page) {
    linux_abi::UffdWriteProtect request{address_of(pages.at(page)), kPage, 0};
    return ioctl(own.get(), linux_abi::kUffdWriteProtect, &request) == 0;
  };
  PinnedCache cache;
  ASSERT_EQ(claim(0), 0);
  EXPECT_TRUE(cache.delivers(pages.at(0), kPage));
  madvise(pages.at(0), kPage, MADV_DONTNEED);
  EXPECT_TRUE(cache.delivers(pages.at(0), kPage));

  // It takes over an address under a region that is still leased.
  {
    const Lease lease(cache, pages.at(2), 2 * kPage);
    munmap(pages.at(2), kPage);
    map_again(pages.at(2), kPage);
    ASSERT_EQ(claim(2), 0);
  }
  ASSERT_EQ(pinwatch_flush(cache), 0);
  EXPECT_TRUE(is_claimed(0) && is_claimed(2));
  EXPECT_EQ(claim(3), 0);
}

}  // namespace
}  // namespace pinwatch::test
