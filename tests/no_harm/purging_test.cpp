// Under jemalloc, set to give back each block at once.
#include <dlfcn.h>

#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

constexpr size_t kBytes = 64 * kKiB;

char* touched_block() {
  auto* block = static_cast<char*>(std::malloc(kBytes));
  *block = 1;
  return block;
}

class Purging : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(kBothSources);
    SKIP_WITHOUT_IO_URING();
    ASSERT_NE(dlsym(RTLD_DEFAULT, "mallctl"), nullptr) << "this test runs under jemalloc";
  }

  // Makes a heap that is one registered mapping, and returns the address of a block in its middle.
  static uintptr_t make_heap(PinnedCache& cache) {
    std::array<char*, 8> blocks{};
    for (char*& block : blocks) block = touched_block();
    for (char* block : {blocks[2], blocks[3], blocks[6]}) EXPECT_TRUE(cache.delivers(block, 100));
    const uintptr_t middle = address_of(blocks[5]);
    std::free(blocks[5]);
    return middle;
  }
};

// It comes first, while all that jemalloc has is one mapping.
TEST_F(Purging, MremapFindsTheMappingWhole) {
  PinnedCache cache;
  const Range around = Range::clamped(make_heap(cache) - kBytes, 3 * kBytes).pages();
  // The mapping goes on behind these pages, so they cannot grow. Across a split it would be EFAULT.
  EXPECT_EQ(mremap(around.pointer(), around.size(), size_t{1} << 40, 0), MAP_FAILED);
  EXPECT_EQ(errno, ENOMEM);
}

TEST_F(Purging, TheMappingStaysWhole) {
  PinnedCache cache;
  const Range around = Range::clamped(make_heap(cache) - kBytes, 3 * kBytes);
  in_child([&] { EXPECT_EQ(count_mappings_in(around), 1U); });
  std::free(touched_block());
  EXPECT_EQ(count_mappings_in(around), 1U);
}

TEST_F(Purging, ABufferInDiscardedPagesIsWatchedByTheKernelAgain) {
  PinnedCache cache;
  make_heap(cache);
  for (int round = 0; round < 20; ++round) {
    std::free(touched_block());
    char* block = touched_block();
    auto* const page = pointer_to<char>(round_up(address_of(block), kPage));
    EXPECT_TRUE(cache.delivers(page, kPage));
    sys::call(SYS_madvise, page, kPage, MADV_DONTNEED);
    EXPECT_TRUE(cache.delivers(page, kPage));
    std::free(block);
    ASSERT_EQ(pinwatch_fence(cache), 0);
  }
}

TEST_F(Purging, TheProgramsOwnDiscardSplitsNothing) {
  PinnedCache cache;
  const Pages pages(8);
  EXPECT_TRUE(cache.delivers(pages.at(), kPage));
  madvise(pages.at(4), kPage, MADV_DONTNEED);
  EXPECT_EQ(count_mappings_in(pages.range()), 1U);
}

}  // namespace
}  // namespace pinwatch::test
