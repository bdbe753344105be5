// A miss seldom asks the kernel what kind of memory it has, and is still told the truth. Each test
// runs with the kernel as it is, and as one before Linux 6.11.
#include "base/linux/descriptor.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"
#include "tests/support/syscall_counter.h"

namespace pinwatch::test {
namespace {

class KnownMappings : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(kBothSources);
    SKIP_WITHOUT_IO_URING();
  }

  template <class Body>
  static void on_the_kernel(Body body) {
    in_child([&] {
      if (GetParam()) refuse_mapping_queries();
      body();
    });
  }

  // After these misses the mapping is remembered.
  static void miss_twice(pinwatch_cache* cache, const Pages& pages) {
    for (const size_t page : {0U, 2U}) Lease(cache, pages.at(page), 1).release();
  }

  static Descriptor file_of(size_t bytes) {
    Descriptor file(memfd_create("test", 0));
    must(ftruncate(file.get(), static_cast<off_t>(bytes)) == 0, "ftruncate");
    return file;
  }

  // Only a cache that knows the page for one of this file notices the truncation.
  static void expect_a_file(PinnedCache& cache, char* page, const Descriptor& file, size_t bytes) {
    EXPECT_TRUE(cache.delivers(page, kPage));
    ASSERT_EQ(ftruncate(file.get(), 0), 0);
    ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(bytes)), 0);
    EXPECT_TRUE(cache.delivers(page, kPage));
  }
};

TEST_P(KnownMappings, AFileThatTakesThePlaceOfAnonymousPagesIsTakenForOne) {
  using Replace = std::function<void(char*, int)>;
  const std::vector<Replace> routes{
      [](char* page, int file) { map(page, kPage, MAP_SHARED | MAP_FIXED, file); },
      [](char* page, int file) { map(page, kPage, MAP_PRIVATE | MAP_FIXED, file); },
      [](char* page, int file) {
        sys::call(SYS_mmap, page, kPage, kReadWrite, MAP_SHARED | MAP_FIXED, file, 0);
      },
      [](char* page, int file) {
        raw_munmap(page, kPage);
        sys::call(SYS_mmap, page, kPage, kReadWrite, MAP_SHARED | MAP_FIXED_NOREPLACE, file, 0);
      },
      [](char* page, int file) {
        sys::call(SYS_mremap, map(nullptr, kPage, MAP_SHARED, file), kPage, kPage,
                  MREMAP_MAYMOVE | MREMAP_FIXED, page);
      }};
  for (const Replace& replace : routes) {
    on_the_kernel([&] {
      PinnedCache cache;
      const Pages pages(8);
      const Descriptor file = file_of(kPage);
      miss_twice(cache, pages);
      replace(pages.at(5), file.get());
      expect_a_file(cache, pages.at(5), file, kPage);
    });
  }
}

TEST_P(KnownMappings, WhatIsLeftOfAFileKeepsItsOffsets) {
  on_the_kernel([] {
    PinnedCache cache;
    const Descriptor file = file_of(8 * kPage);
    const Pages pages(8, MAP_SHARED, file.get());
    miss_twice(cache, pages);
    munmap(pages.at(3), kPage);
    EXPECT_TRUE(cache.delivers(pages.at(6), kPage));
    ASSERT_EQ(fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                        static_cast<off_t>(6 * kPage), static_cast<off_t>(kPage)),
              0);
    EXPECT_TRUE(cache.delivers(pages.at(6), kPage));
  });
}

TEST_P(KnownMappings, ARawDiscardIsSeenWhereTheMissHasRegisteredNothing) {
  on_the_kernel([] {
    PinnedCache cache;
    const Pages pages(8);
    miss_twice(cache, pages);
    for (const bool by_unmap : {false, true}) {
      by_unmap ? munmap(pages.at(5), kPage) : madvise(pages.at(5), kPage, MADV_DONTNEED);
      if (by_unmap) {
        sys::call(SYS_mmap, pages.at(5), kPage, kReadWrite, kAnonymous | MAP_FIXED, -1, 0);
      }
      EXPECT_TRUE(cache.delivers(pages.at(5), kPage));
      sys::call(SYS_madvise, pages.at(5), kPage, MADV_DONTNEED);
      EXPECT_TRUE(cache.delivers(pages.at(5), kPage));
    }
  });
}

TEST_P(KnownMappings, ProtectionIsAsItIsNow) {
  on_the_kernel([] {
    FakeCache cache;
    cache.has_odp = true;
    const Pages pages(8);
    cache.before_register = [&](const pinwatch_region& region) {
      return region.address == pages.at(4) && region.kind != PINWATCH_KIND_ODP ? -EFAULT : 0;
    };
    miss_twice(cache, pages);
    sys::call(SYS_mprotect, pages.at(4), kPage, PROT_READ);
    pinwatch_lease lease;
    EXPECT_EQ(pinwatch_acquire(cache, pages.at(4), 1, PINWATCH_LOCAL_WRITE, &lease), -EFAULT);
    mprotect(pages.at(6), kPage, PROT_NONE);
    EXPECT_EQ(Lease(cache, pages.at(6), 1)->kind, PINWATCH_KIND_UNCACHED);
  });
}

TEST_P(KnownMappings, AMissThatPagesOnDemandFaultsNothingIn) {
  on_the_kernel([] {
    auto options = default_options();
    options.odp = PINWATCH_ODP_PREFER;
    FakeCache cache(options);
    cache.has_odp = true;
    const Pages pages(1);
    EXPECT_EQ(Lease(cache, pages.at(), 1)->kind, PINWATCH_KIND_ODP);
    unsigned char resident = 1;
    ASSERT_EQ(mincore(pages.at(), kPage, &resident), 0);
    EXPECT_EQ(resident & 1, 0);
  });
}

TEST_P(KnownMappings, AHoleIsStillRefused) {
  on_the_kernel([] {
    FakeCache cache;
    const Pages pages(8);
    miss_twice(cache, pages);
    raw_munmap(pages.at(5), kPage);
    pinwatch_lease lease;
    EXPECT_EQ(pinwatch_acquire(cache, pages.at(4), 3 * kPage, 0, &lease), -EFAULT);
  });
}

// Reading the text of /proc/self/maps would take a call for each 50 mappings.
TEST_P(KnownMappings, AMapRoundTakesAsManySystemCallsWithManyMappings) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer makes system calls of its own";
  const auto calls_with = [](size_t mappings) {
    return count_system_calls([&](auto mark) {
      if (GetParam()) refuse_mapping_queries();
      FakeCache cache;
      char* const filler = map(pointer_to(size_t{1} << 32), mappings * kPage);
      for (size_t page = 0; page < mappings; page += 2) {
        mprotect(filler + page * kPage, kPage, PROT_READ);
      }
      cache.key(filler + kPage);
      mark();
      const Pages pages(16);
      miss_twice(cache, pages);
      pinwatch_flush(cache);
      mark();
    });
  };
  EXPECT_LT(calls_with(20000), calls_with(4) + 20);
}

// With the hooks alone, the first miss after an mmap asks the kernel nothing. Each route then
// changes what the pages are, before or after a miss has made the mapping a remembered one.
TEST_P(KnownMappings, TheHooksAloneForgetWhatHasChanged) {
  using Replace = std::function<void(pinwatch_cache*, char*, int)>;
  const std::vector<Replace> routes{
      [](pinwatch_cache*, char* page, int file) { map(page, kPage, MAP_SHARED | MAP_FIXED, file); },
      [](pinwatch_cache*, char* page, int file) {
        raw_munmap(page, kPage);
        map(page, kPage, MAP_SHARED | MAP_FIXED_NOREPLACE, file);
      },
      [](pinwatch_cache*, char* page, int file) {
        raw_munmap(page, kPage);
        must(mmap(page, kPage, PROT_NONE, MAP_SHARED | MAP_FIXED_NOREPLACE, file, 0) == page,
             "mmap");
        sys::call(SYS_mprotect, page, kPage, kReadWrite);
      },
      [](pinwatch_cache*, char* page, int file) {
        munmap(page, kPage);
        sys::call(SYS_mmap, page, kPage, kReadWrite, MAP_SHARED | MAP_FIXED_NOREPLACE, file, 0);
      },
      [](pinwatch_cache*, char* page, int file) {
        mremap(map(nullptr, kPage, MAP_SHARED, file), kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED,
               page);
      },
      [](pinwatch_cache* cache, char* page, int file) {
        pinwatch_invalidate(cache, page, kPage);
        sys::call(SYS_mmap, page, kPage, kReadWrite, MAP_SHARED | MAP_FIXED, file, 0);
      }};
  for (const Replace& replace : routes) {
    for (const bool was_used : {false, true}) {
      on_the_kernel([&] {
        setenv("PINWATCH_SOURCES", "hooks", 1);
        PinnedCache cache;
        const Descriptor file = file_of(kPage);
        const Pages pages(8);
        if (was_used) miss_twice(cache, pages);
        replace(cache, pages.at(5), file.get());
        expect_a_file(cache, pages.at(5), file, kPage);
      });
    }
  }
}

TEST_P(KnownMappings, TheHooksAloneSeeANewMappingLoseItsRights) {
  on_the_kernel([] {
    setenv("PINWATCH_SOURCES", "hooks", 1);
    FakeCache cache;
    const Pages pages(2);
    mprotect(pages.at(), kPage, PROT_NONE);
    EXPECT_EQ(Lease(cache, pages.at(), 1)->kind, PINWATCH_KIND_UNCACHED);
  });
}

// Between two caches only the hooks run, and what they have seen is not registered with the kernel.
TEST_P(KnownMappings, AMappingFromBeforeTheKernelSourceHasStartedIsWatchedByThat) {
  on_the_kernel([] {
    pinwatch_features();
    const Pages pages(8);
    PinnedCache cache;
    EXPECT_TRUE(cache.delivers(pages.at(), kPage));
    sys::call(SYS_madvise, pages.at(), kPage, MADV_DONTNEED);
    EXPECT_TRUE(cache.delivers(pages.at(), kPage));
  });
}

INSTANTIATE_TEST_SUITE_P(, KnownMappings, testing::Bool(),
                         [](const auto& test) { return test.param ? "WithoutQueries" : "AsItIs"; });

}  // namespace
}  // namespace pinwatch::test
