// The words in front of glibc's blocks: those of the glibc that is running, and made-up ones.
#include "base/glibc_chunk.h"

#include <malloc.h>

#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

constexpr Allocator kRunning{std::malloc, std::realloc, std::free};

class RunningGlibc : public testing::Test {
 protected:
  void SetUp() override {
    if (kSanitized) GTEST_SKIP() << "the allocator is not glibc's";
  }

  static bool gets_a_mapping(size_t bytes) {
    return GlibcChunk(std::malloc(bytes)).has_own_mapping();
  }
};

TEST_F(RunningGlibc, IsKnownAndKeepsItsThreshold) {
  in_child([] {
    EXPECT_TRUE(has_glibc_chunks(kRunning));
    // One of these is too large for what is free in the heap.
    EXPECT_TRUE(gets_a_mapping(200 * kKiB) || gets_a_mapping(200 * kKiB) ||
                gets_a_mapping(4 * kMiB));
  });
}

TEST_F(RunningGlibc, IsKnownWithAnySettings) {
  for (const auto& setting :
       {std::pair<int, int>(M_MMAP_MAX, 0), {M_MMAP_THRESHOLD, 32 << 20}, {M_MMAP_THRESHOLD, 0}}) {
    in_child([&] {
      ASSERT_EQ(mallopt(setting.first, setting.second), 1);
      EXPECT_TRUE(has_glibc_chunks(kRunning));
    });
  }
}

TEST_F(RunningGlibc, FreeUnmapsExactlyTheMappingOfABlock) {
  for (const size_t alignment : {size_t{16}, size_t{64}, 4 * kPage}) {
    void* block = aligned_alloc(alignment, 40 * kMiB);
    const Range pages = GlibcChunk(block).mapping();
    ASSERT_TRUE(pages.contains(Range::clamped(address_of(block), 40 * kMiB)));
    const size_t before = status_bytes("VmSize:");
    std::free(block);
    EXPECT_EQ(before - status_bytes("VmSize:"), pages.size());
    EXPECT_FALSE(is_mapped(pages.pointer()) || is_mapped(pointer_to(pages.end - 1)));
  }
}

// Gives each block a mapping, which it never unmaps.
template <size_t kFirstWord, size_t kShortBy, size_t kFlags, size_t kOffset = 16>
constexpr Allocator kMadeUp{[](size_t bytes) -> void* {
                              const size_t size = round_up(bytes + 64, kPage);
                              char* block = map(nullptr, size) + kOffset;
                              const std::array words{kFirstWord, (size - kShortBy) | kFlags};
                              std::memcpy(block - sizeof(words), words.data(), sizeof(words));
                              return block;
                            },
                            [](void* block, size_t) { return block; }, [](void*) {}};

TEST(GlibcChunk, TheLayoutsBeforeAndFromGlibc243AreKnown) {
  EXPECT_TRUE(has_glibc_chunks(kMadeUp<0, 0, 2>));
  EXPECT_TRUE(has_glibc_chunks(kMadeUp<0, 16, 2>));
  EXPECT_TRUE(has_glibc_chunks(kMadeUp<1, 16, 2>));
}

TEST(GlibcChunk, NoOtherLayoutIs) {
  EXPECT_FALSE(has_glibc_chunks(kMadeUp<0, 0, 4>)) << "another bit marks a mapping";
  EXPECT_FALSE(has_glibc_chunks(kMadeUp<2, 0, 2>)) << "the first word has another flag";
  EXPECT_FALSE(has_glibc_chunks(kMadeUp<0, 32, 2>)) << "the size leaves out more";
  EXPECT_FALSE(has_glibc_chunks(kMadeUp<0, 0, 2, 32>)) << "the header is longer";
}

}  // namespace
}  // namespace pinwatch::test
