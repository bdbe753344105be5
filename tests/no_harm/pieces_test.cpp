// mremap works on a mapping whose pieces were first written while our userfaultfd kept them apart.
#include <linux/userfaultfd.h>

#include "tests/support/fake_device.h"
#include "tests/support/held_up_call.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

constexpr int kToTarget = MREMAP_MAYMOVE | MREMAP_FIXED;

// The parameter says whether the mapping is of a file. Eight pages lie before a hole of four.
class WrittenApart : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(kBothSources);
    ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(32 * kPage)), 0);
    const Pages first_miss(1);  // which starts the library's threads
    cache.key(first_miss.at());
    munmap(place.at(4), 8 * kPage);
    // No hook sees the growth, which comes between the miss's look and its registration.
    ASSERT_TRUE(before_first_ioctl(
        UFFDIO_REGISTER, [&] { cache.key(start, kPage, 0); },
        [&] { sys::call(SYS_mremap, start, 4 * kPage, 8 * kPage, 0); }));
    for (size_t page = 0; page < 8; ++page) *place.at(page) = mark_of(page);
    ASSERT_EQ(count_mappings_in(place.range()), 2U);
  }

  static char mark_of(size_t page) { return static_cast<char>(page + 1); }

  char* remap(size_t pages, int flags, char* target = nullptr) const {
    return static_cast<char*>(mremap(start, 8 * kPage, pages * kPage, flags, target));
  }

  static void expect_contents(char* now, size_t pages) {
    ASSERT_NE(now, MAP_FAILED) << std::strerror(errno);
    for (size_t page = 0; page < pages; ++page) {
      EXPECT_EQ(std::exchange(now[page * kPage], mark_of(page)), page < 8 ? mark_of(page) : 0);
    }
  }

  void expect_refusal(int error, size_t pages, int flags) const {
    EXPECT_EQ(remap(pages, flags), MAP_FAILED);
    EXPECT_EQ(errno, error);
    expect_contents(start, 8);
  }

  FakeCache cache{options_with(PINWATCH_CACHE_SHARED_MEMORY)};
  const Descriptor file{memfd_create("apart", 0)};
  const Pages place{12, GetParam() ? MAP_PRIVATE : kAnonymous, GetParam() ? file.get() : -1};
  char* const start = place.at();
};

TEST_P(WrittenApart, GrowsInPlace) {
  ASSERT_EQ(remap(12, MREMAP_MAYMOVE), start);
  expect_contents(start, 12);
}

TEST_P(WrittenApart, MovesIfThereIsNoRoomAndDoesSoAgain) {
  char* const moved = remap(16, MREMAP_MAYMOVE);
  expect_contents(moved, 16);
  EXPECT_EQ(count_mappings_in(place.range()), 0U);
  const Pages target(20);
  ASSERT_EQ(mremap(moved, 16 * kPage, 20 * kPage, kToTarget, target.at()), target.at());
  EXPECT_EQ(*target.at(15), mark_of(15));
}

TEST_P(WrittenApart, ShrinksOnItsWayToATarget) {
  const Pages target(6);
  expect_contents(remap(6, kToTarget, target.at()), 6);
  EXPECT_EQ(count_mappings_in(place.range()), 0U);
}

TEST_P(WrittenApart, CanLeaveItsOldPlaceMapped) {
  char* const moved = remap(8, MREMAP_MAYMOVE | MREMAP_DONTUNMAP);
  expect_contents(moved, 8);
  EXPECT_EQ(*place.at(0) + *place.at(7), 0);
  munmap(moved, 8 * kPage);
}

TEST_P(WrittenApart, MovesInAChild) {
  in_child([&] { expect_contents(remap(16, MREMAP_MAYMOVE), 16); });
}

TEST_P(WrittenApart, LeavesNoRegionAtTheOldOrTheNewAddress) {
  const Pages target(12);
  const uint32_t old_key = cache.key(place.at(6));
  const uint32_t targets_key = cache.key(target.at(2));
  expect_contents(remap(12, kToTarget, target.at()), 12);
  map_again(start, 8 * kPage);
  EXPECT_NE(cache.key(place.at(6)), old_key);
  EXPECT_NE(cache.key(target.at(2)), targets_key);
}

TEST_P(WrittenApart, StaysIfItMayNotMove) { expect_refusal(ENOMEM, 16, 0); }

TEST_P(WrittenApart, StaysIfItIsToShrinkAndLeaveItsOldPlaceMapped) {
  const Pages target(8);
  errno = 0;
  EXPECT_EQ(remap(7, kToTarget | MREMAP_DONTUNMAP, target.at()), MAP_FAILED);
  EXPECT_EQ(errno, EINVAL);
  expect_contents(start, 8);
}

TEST_P(WrittenApart, StaysIfThereIsNoAddressSpace) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers need address space";
  in_child([&] {
    const rlimit limit{status_bytes("VmSize:") + 64 * kMiB, RLIM_INFINITY};
    ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
    expect_refusal(ENOMEM, 1024 * kMiB / kPage, MREMAP_MAYMOVE);
  });
}

TEST_P(WrittenApart, StaysIfOnlyOnePieceCanLeaveItsOldPlaceMapped) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers need address space";
  in_child([&] {
    const rlimit limit{status_bytes("VmData:") + 6 * kPage, RLIM_INFINITY};
    ASSERT_EQ(setrlimit(RLIMIT_DATA, &limit), 0);
    expect_refusal(ENOMEM, 8, MREMAP_MAYMOVE | MREMAP_DONTUNMAP);
  });
}

TEST_P(WrittenApart, MovesInAChildWhoseNotifierHasNoUserfaultfd) {
  with_sources("hooks", [&] {
    FakeCache own;
    own.key(&errno);
    expect_contents(remap(16, MREMAP_MAYMOVE), 16);
  });
}

TEST_P(WrittenApart, StaysIfTheTargetOverlapsIt) {
  EXPECT_EQ(remap(8, kToTarget, place.at(4)), MAP_FAILED);
  EXPECT_EQ(errno, EINVAL);
  expect_contents(start, 8);
}

// realloc then copies, and the copy does not have the flag.
TEST_P(WrittenApart, IsStillRefusedAcrossABoundaryOfTheProgramsOwn) {
  ASSERT_EQ(madvise(place.at(6), 2 * kPage, MADV_DONTFORK), 0);
  expect_refusal(EFAULT, 16, MREMAP_MAYMOVE);
}

TEST_P(WrittenApart, IsStillRefusedAcrossAHoleOrAnotherFile) {
  munmap(place.at(2), kPage);
  EXPECT_EQ(remap(16, MREMAP_MAYMOVE), MAP_FAILED);
  EXPECT_EQ(errno, EFAULT);
  *map(place.at(2), kPage, MAP_PRIVATE | MAP_FIXED, file.get()) = mark_of(2);
  expect_refusal(EFAULT, 16, MREMAP_MAYMOVE);
}

INSTANTIATE_TEST_SUITE_P(Memory, WrittenApart, testing::Bool(),
                         [](const auto& test) { return test.param ? "File" : "Anonymous"; });

}  // namespace
}  // namespace pinwatch::test
