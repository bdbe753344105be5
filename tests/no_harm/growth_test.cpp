// A mapping that grows in place stays whole. If another thread registers or unregisters it just
// then, it can at least grow again.
#include <linux/userfaultfd.h>

#include <latch>

#include "base/linux/descriptor.h"
#include "base/linux/mappings.h"
#include "base/linux/userfaultfd.h"
#include "tests/support/fake_device.h"
#include "tests/support/held_up_call.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

const size_t kSmall = 8 * kPage;
const size_t kGrown = 16 * kPage;

bool grow(char* start) { return mremap(start, kSmall, kGrown, 0) == start; }
bool grow_raw(char* start) {
  return sys::call(SYS_mremap, start, kSmall, kGrown, 0) == sys::word(start);
}

void grow_again(char* start) {
  munmap(start + kGrown, kPage);
  EXPECT_EQ(mremap(start, kGrown, kGrown + kPage, 0), start);
}

void expect_whole(char* start) {
  EXPECT_EQ(count_mappings_in(Range::clamped(address_of(start), kGrown)), 1U);
}

// The parameter says whether the mapping is of a memfd.
class GrowingMapping : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override { SKIP_WITHOUT(kBothSources); }

  // Another thread acquires the mapping, or ends its only region. Each round grows it a little
  // later.
  static void race(FakeCache& cache, bool acquires, bool (*grows)(char*),
                   void (*afterwards)(char*)) {
    const Descriptor file(memfd_create("growing", 0));
    ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(kGrown)), 0);
    for (sys::Nanos round = 0; round < 1500; ++round) {
      const Pages pages(kGrown / kPage, GetParam() ? MAP_SHARED : kAnonymous,
                        GetParam() ? file.get() : -1);
      munmap(pages.at() + kSmall, kGrown - kSmall);
      *pages.at() = 1;
      if (!acquires) cache.key(pages.at());
      std::atomic<bool> started{false};
      std::thread other([&] {
        started = true;
        acquires ? void(cache.key(pages.at())) : void(pinwatch_flush(cache));
      });
      while (!started) sched_yield();
      spin_for(round % 100 * 300);
      const bool grew = grows(pages.at());
      other.join();
      ASSERT_TRUE(grew);
      afterwards(pages.at());
      ASSERT_FALSE(HasFailure()) << "round " << round;
    }
  }

  FakeCache keeping{options_with(PINWATCH_CACHE_SHARED_MEMORY)};
};

TEST_P(GrowingMapping, StaysWholeWhileItIsUnregistered) {
  race(keeping, false, grow, expect_whole);
}
TEST_P(GrowingMapping, CanGrowAgainAfterARawCallWhileItWasUnregistered) {
  race(keeping, false, grow_raw, grow_again);
}
TEST_P(GrowingMapping, CanGrowAgainAfterItWasRegistered) { race(keeping, true, grow, grow_again); }
TEST_P(GrowingMapping, CanGrowAgainAfterARawCallWhileItWasRegistered) {
  race(keeping, true, grow_raw, grow_again);
}

// By default, a region of a memfd is unregistered again at its release.
TEST_P(GrowingMapping, CanGrowAgainAfterARawCallBesideAnUncachedRegion) {
  FakeCache by_default;
  race(by_default, true, grow_raw, grow_again);
}

INSTANTIATE_TEST_SUITE_P(Memory, GrowingMapping, testing::Bool(),
                         [](const auto& test) { return test.param ? "Memfd" : "Anonymous"; });

struct Kind {
  const char* name;
  int flags;
  int protection;
};

// Half of a mapping is there. It gets the other half after a miss has found its end, and before the
// miss registers it up to that end.
class GrowthDuringAMiss : public testing::TestWithParam<Kind> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(kBothSources);
    const Pages first_miss(1);  // which starts the library's threads
    cache.key(first_miss.at());
    ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(kGrown)), 0);
    ASSERT_EQ(munmap(start, kGrown), 0);
    map_part(0, kSmall, GetParam().protection);
  }

  void map_part(size_t offset, size_t bytes, int protection, int how = MAP_FIXED) {
    must(mmap(start + offset, bytes, protection, GetParam().flags | how, file.get(),
              static_cast<off_t>(offset)) == start + offset,
         "mmap");
  }

  template <class Grow>
  void expect_to_grow_again_after(size_t acquired_bytes, Grow grows) {
    std::optional<Lease> lease;  // its release would unregister the mapping, and so hide a split
    const auto miss = [&] { lease.emplace(cache, start, acquired_bytes, 0); };
    ASSERT_TRUE(before_first_ioctl(UFFDIO_REGISTER, miss, grows));
    grow_again(start);
    EXPECT_EQ(count_mappings_in(place.range()), 1U);
  }

  FakeCache cache{options_with(PINWATCH_CACHE_SHARED_MEMORY)};
  const Descriptor file{memfd_create("growing", 0)};
  const Pages place{kGrown / kPage};
  char* const start = place.at();
};

TEST_P(GrowthDuringAMiss, ByMremapLetsItGrowAgain) {
  expect_to_grow_again_after(kPage, [&] { EXPECT_TRUE(grow(start)); });
}

TEST_P(GrowthDuringAMiss, ByMremapOfABufferThatFillsItLetsItGrowAgain) {
  expect_to_grow_again_after(kSmall, [&] { EXPECT_TRUE(grow(start)); });
}

TEST_P(GrowthDuringAMiss, ByMprotectLetsItGrowAgain) {
  map_part(kSmall, kSmall, PROT_NONE);
  expect_to_grow_again_after(
      kPage, [&] { EXPECT_EQ(mprotect(start + kSmall, kSmall, GetParam().protection), 0); });
}

TEST_P(GrowthDuringAMiss, ByMmapLetsItGrowAgain) {
  expect_to_grow_again_after(kPage, [&] { map_part(kSmall, kSmall, GetParam().protection); });
}

TEST_P(GrowthDuringAMiss, ByMmapBesideABufferThatFillsItLetsItGrowAgain) {
  expect_to_grow_again_after(kSmall, [&] { map_part(kSmall, kSmall, GetParam().protection); });
}

// The hook finds nothing registered, then the miss registers the old pages, and then they grow. A
// hook unregisters only pages that the record has. Otherwise its call waits for the reader thread.
TEST_P(GrowthDuringAMiss, ByAnMremapThatOutlastsItIsRecorded) {
  std::optional<Lease> lease;
  std::latch call_is_held(1);
  std::latch miss_is_over(1);
  const auto grow_after_the_miss = [&] {
    before_first_call(
        SYS_mremap, static_cast<uint32_t>(kSmall), [&] { EXPECT_TRUE(grow(start)); },
        [&] { call_is_held.count_down(), miss_is_over.wait(); });
  };
  std::thread grower;
  ASSERT_TRUE(before_first_ioctl(
      UFFDIO_REGISTER, [&] { lease.emplace(cache, start, kPage, 0); },
      [&] { grower = std::thread(grow_after_the_miss), call_is_held.wait(); }));
  miss_is_over.count_down();
  grower.join();
  EXPECT_EQ(count_mappings_in(place.range()), 1U);
  EXPECT_TRUE(before_first_ioctl(
      UFFDIO_UNREGISTER, [&] { munmap(start + kSmall, kSmall); }, [] {}));
}

using GrowthAfterAMiss = GrowthDuringAMiss;

TEST_P(GrowthAfterAMiss, ByMmapLeavesOneMapping) {
  if ((GetParam().protection & PROT_WRITE) != 0) *start = 1;
  for (const int how : {MAP_FIXED, MAP_FIXED_NOREPLACE, 0, MAP_FIXED | MAP_POPULATE}) {
    const uint32_t key = cache.key(start, kSmall, 0);
    map_part(kSmall, kSmall, GetParam().protection, how);
    EXPECT_EQ(count_mappings_in(place.range()), 1U) << how;
    EXPECT_EQ(cache.key(start, kSmall, 0), key) << how;
    munmap(start + kSmall, kSmall);
  }
}

TEST_P(GrowthAfterAMiss, ByMprotectOfBothHalvesLeavesOneMapping) {
  map_part(kSmall, kSmall, PROT_NONE);
  cache.key(start, kPage, 0);
  ASSERT_EQ(mprotect(start, kGrown, GetParam().protection), 0);
  EXPECT_EQ(count_mappings_in(place.range()), 1U);
}

// The raw call registers the upper half, and no hook knows. The new lower half is not registered.
TEST_P(GrowthAfterAMiss, ByARawCallDoesNotMakeALaterMremapFail) {
  cache.key(start, kPage, 0);
  ASSERT_TRUE(grow_raw(start));
  ASSERT_EQ(munmap(start, kSmall), 0);
  map_part(0, kSmall, GetParam().protection);
  grow_again(start);
  EXPECT_EQ(count_mappings_in(place.range()), 1U);
}

// From Linux 6.17 the kernel would move the lower half, and then refuse the upper.
TEST_P(GrowthAfterAMiss, ByARawCallDoesNotMakeALaterMoveStopHalfway) {
  cache.key(start, kPage, 0);
  ASSERT_TRUE(grow_raw(start));
  ASSERT_EQ(munmap(start, kSmall), 0);
  map_part(0, kSmall, GetParam().protection);
  const Pages target(kGrown / kPage);
  EXPECT_EQ(mremap(start, kGrown, kGrown, MREMAP_MAYMOVE | MREMAP_FIXED, target.at()), target.at());
}

const auto kKinds = testing::Values(
    Kind{"Anonymous", kAnonymous, kReadWrite}, Kind{"ReadOnly", kAnonymous, PROT_READ},
    Kind{"SharedFile", MAP_SHARED, kReadWrite}, Kind{"PrivateFile", MAP_PRIVATE, kReadWrite});
const auto kName = [](const auto& test) { return test.param.name; };
INSTANTIATE_TEST_SUITE_P(Memory, GrowthDuringAMiss, kKinds, kName);
INSTANTIATE_TEST_SUITE_P(Memory, GrowthAfterAMiss, kKinds, kName);

// The kernel faults new pages in before a hook can register them.
class FaultedInAtOnce : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT(kBothSources); }

  static constexpr size_t kSteps = 20;
};

TEST_F(FaultedInAtOnce, NewMappingsStillMergeWithEachOther) {
  FakeCache cache;
  // Larger than the holes between the libraries, so that the kernel puts each beside the last.
  constexpr size_t kBytes = 4 * kMiB;
  const Range all = Range::clamped(address_of(map(nullptr, kBytes)), kBytes);
  *static_cast<char*>(all.pointer()) = 1;
  const Lease lease(cache, all.pointer(), kPage);
  const size_t before = count_mappings_in(Range::everything());
  std::vector<char*> others(kSteps);
  for (char*& other : others) other = map(nullptr, kBytes, kAnonymous | MAP_POPULATE);
  EXPECT_LT(count_mappings_in(Range::everything()), before + kSteps / 2);
  for (char* other : others) EXPECT_TRUE(is_resident(address_of(other + kBytes - kPage)));
  for (char* other : others) munmap(other, kBytes);
}

TEST_F(FaultedInAtOnce, ALockedReservationThatIsMadeWritableStaysOneMapping) {
  FakeCache cache;
  const Pages arena(kSteps);
  map(arena.at(), arena.bytes(), kAnonymous | MAP_FIXED | MAP_LOCKED, -1, PROT_NONE);
  for (size_t page = 0; page < kSteps; ++page) {
    ASSERT_EQ(mprotect(arena.at(page), kPage, kReadWrite), 0);
    cache.key(arena.at(page));
  }
  EXPECT_EQ(count_mappings_in(arena.range()), 1U);
}

TEST_F(FaultedInAtOnce, ALockedFileThatIsMadeWritableIsNotRegistered) {
  FakeCache cache;
  const Pages pages(2);
  const Descriptor file(memfd_create("locked", 0));
  ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(kPage)), 0);
  map(pages.at(1), kPage, MAP_SHARED | MAP_FIXED | MAP_LOCKED, file.get(), PROT_READ);
  cache.key(pages.at(0));
  ASSERT_EQ(mprotect(pages.at(1), kPage, kReadWrite), 0);
  EXPECT_NE(
      userfaultfd::add(userfaultfd::open().get(), Range::clamped(address_of(pages.at(1)), kPage)),
      -EBUSY);
}

TEST_F(FaultedInAtOnce, NotIfTheyAreToBeLockedOnFault) {
  in_child([] {
    FakeCache cache;
    cache.key(&errno);
    ASSERT_EQ(mlockall(MCL_FUTURE | MCL_ONFAULT), 0);
    EXPECT_FALSE(is_resident(address_of(map(nullptr, kPage, kAnonymous | MAP_POPULATE))));
  });
}

TEST_F(FaultedInAtOnce, ALockedHeapGoesOnInOneMappingAboveItsLastBuffer) {
  in_child([] {
    FakeCache cache;
    cache.key(&errno);  // the library's threads start, whose stacks would be locked too
    ASSERT_EQ(mlockall(MCL_FUTURE), 0);
    const Lease lease(cache, sbrk(static_cast<intptr_t>(kPage)), 1);
    const uintptr_t first_break = round_up(address_of(sbrk(0)), kPage);
    for (size_t step = 0; step < kSteps; ++step) sbrk(static_cast<intptr_t>(kPage));
    EXPECT_EQ(count_mappings_in({first_break, address_of(sbrk(0))}), 1U);
  });
}

}  // namespace
}  // namespace pinwatch::test
