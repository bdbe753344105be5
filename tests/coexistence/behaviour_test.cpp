// Things that programs have lost to other registration caches' hooks and watches.
#include <dlfcn.h>
#include <malloc.h>

#include "base/linux/huge_pages.h"
#include "tests/support/notifier.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class Behaviour : public testing::Test {
 protected:
  Pages pages{16};
  FakeCache cache;
};

TEST_F(Behaviour, ErrnoSurvivesEverySuccessfulUnmap) {
  for (const size_t bytes : {size_t{100}, 64 * kMiB}) {
    void* block = std::malloc(bytes);
    errno = 0;
    cache.key(block, 100);
    cache.key(pages.at(), 3 * kPage);
    errno = EDOM;
    std::free(block);
    madvise(pages.at(), kPage, MADV_DONTNEED);
    map(pages.at(1), kPage, kAnonymous | MAP_FIXED);
    EXPECT_EQ(errno, EDOM);
  }
}

TEST_F(Behaviour, FailedCallsGiveTheKernelsErrors) {
  cache.key(pages.at(), pages.bytes());
  const auto error_of = [](long result) { return result == -1 ? errno : 0; };
  EXPECT_EQ(error_of(munmap(pages.at() + 1, kPage)), EINVAL);
  EXPECT_EQ(error_of(syscall(SYS_munmap, pages.at(), SIZE_MAX)), EINVAL);
  EXPECT_EQ(error_of(madvise(pages.at(), kPage, -1)), EINVAL);
  EXPECT_EQ(error_of(ftruncate(-1, 0)), EBADF);
  EXPECT_EQ(error_of(syscall(SYS_truncate, 1, 0)), EFAULT);
  EXPECT_EQ(error_of(syscall(SYS_process_madvise, -1, 1, 1, MADV_DONTNEED, 0)),
            -sys::call(SYS_process_madvise, -1, 1, 1, MADV_DONTNEED, 0));
  EXPECT_EQ(error_of(syscall(-1)), ENOSYS);
  EXPECT_EQ(posix_madvise(pages.at() + 1, kPage, MADV_FREE), EINVAL);
}

// The backend frees memory as it deregisters, and glibc maps 128 MiB at a thread's first call.
TEST_F(Behaviour, TheWorkerLeavesAHoleForTheProgramToFill) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer maps memory of its own at any time";
  constexpr size_t kBytes = 256 * kMiB;
  char* buffer = map(nullptr, kBytes);
  cache.key(buffer, 1, PINWATCH_REMOTE_WRITE);
  munmap(buffer, kBytes);
  ASSERT_TRUE(eventually([&] { return cache.live() == 0; }));
  munmap(map_again(buffer, kBytes), kBytes);
}

TEST_F(Behaviour, AWatchGoesOnAfterACallThatFailed) {
  SKIP_WITHOUT(kBothSources);
  const Notifier notifier;
  ASSERT_EQ(pinwatch_watch(notifier, pages.at(), kPage, 1), 0);
  ASSERT_EQ(mremap(pages.at(), kPage, 2 * kPage, 0), MAP_FAILED);
  EXPECT_LE(notifier.read().size(), 1U);
  raw_munmap(pages.at(), kPage);
  EXPECT_EQ(notifier.only_event().sources, PINWATCH_FROM_KERNEL);
}

TEST_F(Behaviour, MremapOfAPartlyWatchedMappingWorksAndTakesItsFifthArgument) {
  for (const char* sources : {"both", "kernel"}) {
    with_sources(sources, [&] {
      cache.key(pages.at(3));
      cache.key(pages.at(7));
      std::memset(pages.at(), 'x', pages.bytes());
      const Pages target(32);
      ASSERT_EQ(mremap(pages.at(), pages.bytes(), target.bytes(), MREMAP_MAYMOVE | MREMAP_FIXED,
                       target.at()),
                target.at());
      EXPECT_EQ(*target.at(15), 'x');
      EXPECT_EQ(cache.close(), 0);
    });
  }
}

TEST_F(Behaviour, AlignedBlocksAreAlignedAndTheirUnmapIsSeen) {
  SKIP_WITHOUT(kBothSources);
  void* block = std::aligned_alloc(2 * kMiB, 64 * kMiB);
  EXPECT_EQ(address_of(block) % (2 * kMiB), 0U);
  cache.key(block);
  std::free(block);
  EXPECT_EQ(cache.stats().invalidations, 1U);
}

TEST_F(Behaviour, DlopenSearchesTheCallersRunpathAndKeepsItsError) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer's dlopen loses it";
  cache.key(pages.at());
  EXPECT_NE(dlopen("libplugin.so", RTLD_NOW), nullptr) << dlerror();
  EXPECT_EQ(dlopen("libabsent.so", RTLD_NOW), nullptr);
  cache.key(pages.at(2));
  munmap(pages.at(), kPage);
  EXPECT_NE(dlerror(), nullptr);
}

TEST_F(Behaviour, DlsymSearchesOnFromItsCaller) {
  void* ours = dlsym(RTLD_NEXT, "pinwatch_fence");
  EXPECT_EQ(ours, reinterpret_cast<void*>(pinwatch_fence));
  EXPECT_EQ(dlsym(RTLD_NEXT, "no such symbol"), nullptr);
  EXPECT_NE(dlerror(), nullptr);
}

TEST_F(Behaviour, NoFaultOnAWatchedPageOrStackIsOurs) {
  const auto touch_discard_touch = [&](char* buffer) {
    const Lease lease(cache, buffer, 2 * kPage);
    buffer[kPage] = 1;
    madvise(buffer, 2 * kPage, MADV_DONTNEED);
    EXPECT_EQ(static_cast<volatile char*>(buffer)[kPage], 0);
    buffer[kPage] = 2;
  };
  touch_discard_touch(pages.at());
  std::thread([&] {
    std::array<char, 5 * kLargestPageSize> local{};
    touch_discard_touch(pointer_to<char>(round_up(address_of(local.data()), kPage)));
  }).join();
}

TEST_F(Behaviour, ReadOnlyMemoryIsRegisteredForReadingOnly) {
  cache.before_register = [&](const pinwatch_region& region) {
    const bool writes = (region.access & PINWATCH_LOCAL_WRITE) != 0;
    return writes && extent_of(region).end > address_of(pages.at(1)) ? -EFAULT : 0;
  };
  ASSERT_EQ(mprotect(pages.at(1), kPage, PROT_READ), 0);
  cache.key(pages.at(0), kPage, PINWATCH_LOCAL_WRITE);
  EXPECT_EQ(Lease(cache, pages.at(0), 2 * kPage)->access, 0U);
}

TEST_F(Behaviour, OfTwoBuffersInAPageOneMayBeFreed) {
  SKIP_WITHOUT_IO_URING();
  PinnedCache pinned;
  std::vector<char*> blocks(16);
  for (char*& block : blocks) block = static_cast<char*>(std::malloc(64));
  std::sort(blocks.begin(), blocks.end());
  const auto pair = std::adjacent_find(blocks.begin(), blocks.end(), [](char* one, char* other) {
    return address_of(one) / kPage == address_of(other) / kPage;
  });
  ASSERT_NE(pair, blocks.end());
  char* kept = std::exchange(*pair, nullptr);
  {
    const Lease lease(pinned, kept, 64);
    EXPECT_TRUE(pinned.delivers(pair[1], 64));
    for (char* block : blocks) std::free(block);
    malloc_trim(0);
    EXPECT_EQ(pinwatch_fence(pinned), 0);
    EXPECT_TRUE(arrives(pinned.ring(), kept, 64, lease->lkey));
  }
  std::free(kept);
}

TEST_F(Behaviour, ASliceOfAHugetlbPageIsCached) {
  SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
  void* huge = mmap(nullptr, 1, kReadWrite, kAnonymous | MAP_HUGETLB, -1, 0);
  if (huge == MAP_FAILED) GTEST_SKIP() << "no huge page is reserved; the guest has some";
  char* slice = static_cast<char*>(huge) + 3 * kPage;
  EXPECT_EQ(cache.key(slice), cache.key(slice));
  raw_munmap(huge, default_huge_page_size());
  EXPECT_EQ(cache.stats().invalidations, 1U);
}

TEST_F(Behaviour, ACacheOnTopOfAnotherIsNeverStaleAndPinsOnce) {
  SKIP_WITHOUT_IO_URING();
  PinnedCache lower;
  const pinwatch_backend backend{sizeof(backend),
                                 lower,
                                 [](void* below, pinwatch_region* region) {
                                   auto* lease = new Lease(static_cast<pinwatch_cache*>(below),
                                                           region->address, region->length);
                                   region->lkey = (*lease)->lkey;
                                   region->handle = lease;
                                   return 0;
                                 },
                                 [](void*, const pinwatch_region* region) {
                                   delete static_cast<Lease*>(region->handle);
                                   return 0;
                                 },
                                 nullptr,
                                 nullptr,
                                 0};
  pinwatch_cache* upper = nullptr;
  ASSERT_EQ(pinwatch_cache_open(&backend, nullptr, &upper), 0);
  for (int round = 0; round < 3; ++round) {
    EXPECT_TRUE(arrives(lower.ring(), pages.at(), pages.bytes(),
                        Lease(upper, pages.at(), pages.bytes())->lkey));
    EXPECT_EQ(pinwatch_fence(upper) | pinwatch_fence(lower), 0);
    EXPECT_EQ(lower.stats().pinned_bytes, pages.bytes());
    map(pages.at(), pages.bytes(), kAnonymous | MAP_FIXED);
  }
  EXPECT_EQ(pinwatch_cache_close(upper), 0);
}

}  // namespace
}  // namespace pinwatch::test
