// Buffers in glibc's heaps, on real pinned memory. Each test runs in the
// break's heap and in a thread arena, with both sources and with the hooks alone.
#include <malloc.h>

#include <random>

#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

constexpr size_t kBytes = 200 * kKiB + 24;

char* allocate(size_t bytes = kBytes) { return static_cast<char*>(std::malloc(bytes)); }

class Heaps : public testing::TestWithParam<std::tuple<const char*, bool>> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(kBothSources);
    SKIP_WITHOUT_IO_URING();
  }

  // The blocks that `body` allocates lie in order at the top of the heap, which glibc trims at
  // once.
  template <class Body>
  static void in_the_heap(Body body) {
    with_sources(std::get<0>(GetParam()), [&] {
      mallopt(M_MMAP_THRESHOLD, 16 * kMiB);
      mallopt(M_TRIM_THRESHOLD, 0);
      mallopt(M_TOP_PAD, 0);
      PinnedCache cache;
      const auto run = [&] {
        // The checks allocate too, and find room here.
        void* room = std::malloc(4 * kMiB);
        must(std::malloc(4 * kMiB) != nullptr, "malloc");
        std::free(room);
        body(cache);
      };
      std::get<1>(GetParam()) ? std::thread(run).join() : run();
      EXPECT_EQ(pinwatch_features() & PINWATCH_ALWAYS_PROBES, 0);
    });
  }

  // Blocks of 4 MiB do not fit in that room. These are the last `kBytes` of each.
  static constexpr size_t kBlock = 4 * kMiB + 64;
  static char* buffer_of(char* block) { return block + kBlock - kBytes; }

  static bool hits(PinnedCache& cache, char* block) {
    const uint64_t before = cache.stats().registrations;
    EXPECT_TRUE(cache.delivers(buffer_of(block), kBytes));
    return cache.stats().registrations == before;
  }

  static bool has_lost_its_pages(char* block) {
    unsigned char resident = 0;
    const uintptr_t page = round_up(address_of(buffer_of(block)), kPage);
    return mincore(pointer_to(page), kPage, &resident) != 0 || (resident & 1) == 0;
  }

  static char* again(const char* block) {
    char* same = allocate(kBlock);
    must(same == block, "getting the same address");
    return same;
  }
};

// The tests look at the addresses of blocks that they have freed, and leave blocks to their
// process.
#if __GNUC__ >= 12
#pragma GCC diagnostic ignored "-Wuse-after-free"
#endif

TEST_P(Heaps, AFreedBlockBelowABufferInUseIsAHitAgain) {
  in_the_heap([](PinnedCache& cache) {
    char* low = allocate(kBlock);
    char* high = allocate(kBlock);
    EXPECT_FALSE(hits(cache, low));
    EXPECT_FALSE(hits(cache, high));
    for (int round = 0; round < 3; ++round) {
      std::free(low);
      EXPECT_TRUE(hits(cache, again(low)));
    }
  });
}

TEST_P(Heaps, ABufferStaysAHitWhenItsNeighboursOnThePageAreFreed) {
  in_the_heap([](PinnedCache& cache) {
    char* own = allocate(kBlock);
    char* neighbour = allocate(kBlock);
    hits(cache, own);
    std::free(neighbour);
    EXPECT_TRUE(hits(cache, own));
  });
}

TEST_P(Heaps, AFreedBlockLosesItsPagesWithTheLastBlockAboveIt) {
  for (const bool top_was_used : {false, true}) {
    in_the_heap([&](PinnedCache& cache) {
      char* low = allocate(kBlock);
      char* middle = allocate(kBlock);
      char* top = allocate(kBlock);
      hits(cache, low);
      hits(cache, middle);
      if (top_was_used) hits(cache, top);
      for (char* block : {low, middle, top}) std::free(block);
      ASSERT_TRUE(has_lost_its_pages(low));
      EXPECT_FALSE(hits(cache, again(low)));
      EXPECT_FALSE(hits(cache, again(middle)));
    });
  }
}

TEST_P(Heaps, AFreedBlockAtTheTopIsAHitAgainWhileGlibcKeepsItsPages) {
  in_the_heap([](PinnedCache& cache) {
    mallopt(M_TRIM_THRESHOLD, 32 * kMiB);
    mallopt(M_TOP_PAD, 8 * kMiB);
    char* top = allocate(kBlock);
    EXPECT_FALSE(hits(cache, top));
    std::free(top);
    EXPECT_TRUE(hits(cache, again(top)));
  });
}

TEST_P(Heaps, ARangeMayHaveAFreedBlockInItsMiddle) {
  in_the_heap([](PinnedCache& cache) {
    char* low = allocate(kBlock);
    char* gap = allocate(kBlock);
    char* high = allocate(kBlock);
    std::free(gap);
    Lease(cache, buffer_of(low), static_cast<size_t>(high - buffer_of(low)) + 1,
          PINWATCH_LOCAL_WRITE)
        .release();
    malloc_trim(0);
    ASSERT_TRUE(has_lost_its_pages(gap));
    EXPECT_FALSE(hits(cache, again(gap)));
  });
}

TEST_P(Heaps, ACallerMayRoundItsRangeToPages) {
  in_the_heap([](PinnedCache& cache) {
    char* low = allocate(kBlock);
    char* top = allocate(kBlock);
    hits(cache, low);
    const Range rounded = Range::clamped(address_of(buffer_of(top)), kBytes).pages();
    Lease(cache, rounded.pointer(), rounded.size()).release();
    std::free(low);
    std::free(top);
    ASSERT_TRUE(has_lost_its_pages(low));
    EXPECT_FALSE(hits(cache, again(low)));
  });
}

TEST_P(Heaps, MallocTrimTakesTheFreedPagesAndLeavesTheBuffersInUse) {
  in_the_heap([](PinnedCache& cache) {
    char* low = allocate(kBlock);
    char* high = allocate(kBlock);
    hits(cache, low);
    hits(cache, high);
    std::free(low);
    malloc_trim(0);
    ASSERT_TRUE(has_lost_its_pages(low));
    EXPECT_FALSE(hits(cache, again(low)));
    EXPECT_TRUE(hits(cache, high));
  });
}

TEST_P(Heaps, RandomTrafficIsNeverStaleAndMostlyHits) {
  in_the_heap([](PinnedCache& cache) {
    std::mt19937 random(1);
    std::array<std::pair<char*, size_t>, 32> buffers{};
    constexpr uint64_t kRounds = 6000;
    for (uint64_t round = 0; round < kRounds; ++round) {
      auto& [buffer, bytes] = buffers.at(random() % buffers.size());
      if (buffer == nullptr || random() % 4 == 0) {
        std::free(buffer);
        bytes = 16 + random() % (96 * kKiB);
        buffer = allocate(bytes);
      }
      ASSERT_TRUE(cache.delivers(buffer, bytes)) << round;
      if (round % 1000 == 0) malloc_trim(0);
      if (round % 1500 != 0) continue;
      for (auto& other : buffers) std::free(std::exchange(other.first, nullptr));
    }
    EXPECT_LT(cache.stats().misses, kRounds / 8);
  });
}

INSTANTIATE_TEST_SUITE_P(, Heaps,
                         testing::Combine(testing::Values("both", "hooks"), testing::Bool()),
                         [](const auto& test) {
                           return std::string(std::get<0>(test.param)) +
                                  (std::get<1>(test.param) ? "_arena" : "_break");
                         });

class TheBreak : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(kBothSources);
    SKIP_WITHOUT_IO_URING();
  }
};

TEST_F(TheBreak, MemoryThatTheProgramHasGivenBackBySbrkKeepsNothingCached) {
  with_sources("hooks", [] {
    mallopt(M_MMAP_THRESHOLD, 16 * kMiB);
    mallopt(M_TRIM_THRESHOLD, 0);
    PinnedCache cache;
    void* room = std::malloc(kMiB);
    char* block = allocate(4 * kMiB);
    std::free(room);
    EXPECT_TRUE(cache.delivers(block + 3 * kMiB, kPage));
    EXPECT_TRUE(cache.delivers(static_cast<char*>(sbrk(kMiB)) + kMiB / 4, kPage));
    pinwatch_invalidate(cache, block + 4 * kMiB, 8 * kMiB);
    ASSERT_EQ(pinwatch_fence(cache), 0);
    sbrk(-static_cast<intptr_t>(kMiB));
    std::free(block);
    ASSERT_FALSE(is_mapped(block + 3 * kMiB));
    char* same = allocate(5 * kMiB);
    ASSERT_LE(same, block);
    EXPECT_TRUE(cache.delivers(block + 3 * kMiB, kPage));
  });
}

}  // namespace
}  // namespace pinwatch::test
