// Caching a buffer leaves the program's mappings as they would have been.
#include <linux/userfaultfd.h>
#include <malloc.h>
#include <sys/ioctl.h>
#include <sys/shm.h>

#include "base/linux/descriptor.h"
#include "tests/support/fake_device.h"
#include "tests/support/held_up_call.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class WholeMappings : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(kBothSources);
    std::memset(pages.at(), 1, pages.bytes());
    key = cache.key(pages.at(16), 8 * kPage);
  }

  // The upper half of the pages becomes a hole.
  void keep_lower_half() const { munmap(pages.at(32), 32 * kPage); }

  Pages pages{64};
  FakeCache cache;
  uint32_t key = 0;
};

TEST_F(WholeMappings, ACachedSliceSplitsNothingHereOrInAChild) {
  EXPECT_EQ(count_mappings_in(pages.range()), 1U);
  in_child([&] {
    EXPECT_NE(mremap(pages.at(), pages.bytes(), 2 * pages.bytes(), MREMAP_MAYMOVE), MAP_FAILED);
  });
  pinwatch_flush(cache);
  EXPECT_EQ(count_mappings_in(pages.range()), 1U);
}

TEST_F(WholeMappings, ARawMremapOfTheWholeSucceeds) {
  const long moved =
      sys::call(SYS_mremap, pages.at(), pages.bytes(), 2 * pages.bytes(), MREMAP_MAYMOVE);
  ASSERT_GT(moved, 0);
  munmap(pointer_to(static_cast<uintptr_t>(moved)), 2 * pages.bytes());
}

TEST_F(WholeMappings, AMoveOfSeveralMappingsAtOnceEndsAsItDoesUnwatched) {
  const Pages unwatched(64);
  const auto move = [](const Pages& source) {
    const Pages target(64);
    mprotect(source.at(), kPage, PROT_READ);
    return mremap(source.at(), source.bytes(), source.bytes(), MREMAP_MAYMOVE | MREMAP_FIXED,
                  target.at()) == target.at();
  };
  EXPECT_EQ(move(pages), move(unwatched));
}

TEST_F(WholeMappings, AFailedCallLeavesThemWholeAndWatched) {
  EXPECT_EQ(mmap(pages.at(40), kPage, PROT_READ, MAP_PRIVATE | MAP_FIXED, -1, 0), MAP_FAILED);
  EXPECT_EQ(mremap(pages.at(40), kPage, 2 * kPage, MREMAP_FIXED, pages.at()), MAP_FAILED);
  EXPECT_EQ(count_mappings_in(pages.range()), 1U);
  EXPECT_EQ(cache.key(pages.at(16)), key);
}

TEST_F(WholeMappings, ADiscardBesideTheBufferLeavesThemWholeAndWatched) {
  madvise(pages.at(40), 2 * kPage, MADV_DONTNEED);
  EXPECT_EQ(*pages.at(40), 0);
  EXPECT_EQ(count_mappings_in(pages.range()), 1U);
  EXPECT_EQ(cache.key(pages.at(16)), key);
  sys::call(SYS_madvise, pages.at(16), kPage, MADV_DONTNEED);
  EXPECT_NE(cache.key(pages.at(16)), key);
}

TEST_F(WholeMappings, NoChildInheritsAMappingThatADiscardHasSplit) {
  const std::jthread discards([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) madvise(pages.at(40), kPage, MADV_DONTNEED);
  });
  for (int round = 0; round < 100; ++round) {
    in_child([&] { EXPECT_EQ(count_mappings_in(pages.range()), 1U); });
  }
}

// The discard is held up for as long as one of 2 GiB takes.
TEST_F(WholeMappings, NoChildInheritsAMappingThatALongDiscardHasSplit) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers do not survive a fork beside busy threads";
  constexpr size_t kDiscarded = 64 * kMiB;
  const Pages large(kDiscarded / kPage + 2);
  *large.at() = 1;
  cache.key(large.at());
  const Lease keeps_it_registered(cache, large.at(), kPage);
  std::jthread forks;
  EXPECT_TRUE(before_first_call(
      SYS_madvise, kDiscarded, [&] { madvise(large.at(1), kDiscarded, MADV_DONTNEED); },
      [&] {
        forks = std::jthread(
            [&] { in_child([&] { EXPECT_EQ(count_mappings_in(large.range()), 1U); }); });
        sys::sleep_for(300 * sys::kMillisecond);
      }));
}

TEST_F(WholeMappings, ANewNeighbourMergesAsItWould) {
  keep_lower_half();
  std::memset(map_again(pages.at(32), 32 * kPage), 1, 32 * kPage);
  EXPECT_EQ(count_mappings_in(pages.range()), 1U);
}

TEST_F(WholeMappings, APartThatIsMappedOverMergesAsItWould) {
  *map(pages.at(40), kPage, kAnonymous | MAP_FIXED) = 1;
  EXPECT_EQ(count_mappings_in(pages.range()), 1U);
}

// Two neighbours that were first written apart stay two mappings. Only one of them is watched.
TEST_F(WholeMappings, NewPagesBetweenAWatchedMappingAndAnotherAddNoBoundary) {
  for (const size_t watched : {0U, 15U}) {
    for (const int placing : {MAP_FIXED, MAP_FIXED_NOREPLACE}) {
      const Pages other(16);
      munmap(other.at(), other.bytes());
      const auto map = [&](size_t first, size_t count, int flags) {
        ASSERT_NE(mmap(other.at(first), count * kPage, kReadWrite, kAnonymous | flags, -1, 0),
                  MAP_FAILED);
        *other.at(first) = 1;
      };
      map(0, 6, MAP_FIXED);
      map(10, 6, MAP_FIXED);
      if (placing == MAP_FIXED) map(6, 4, MAP_FIXED);
      cache.key(other.at(watched));
      map(6, 4, placing);
      EXPECT_EQ(count_mappings_in(other.range()), 2U) << watched << ' ' << placing;
      // Alone, the new pages merge with the lower mapping.
      const Pages target(11);
      EXPECT_EQ(
          mremap(other.at(), 10 * kPage, 11 * kPage, MREMAP_MAYMOVE | MREMAP_FIXED, target.at()),
          target.at());
    }
  }
}

// The call invalidates the only region of the mapping, which the worker then unregisters.
TEST_F(WholeMappings, APartThatIsMappedOverMergesWhileTheWorkerRuns) {
  for (sys::Nanos round = 0; round < 3000; ++round) {
    const Pages other(64);
    *other.at() = 1;
    cache.key(other.at(20), 20 * kPage);
    // So that the worker comes at any time during the call.
    pinwatch_invalidate(cache, other.at(20), kPage);
    spin_for(round % 300 * 500);
    ASSERT_NE(mmap(other.at(16), 8 * kPage, kReadWrite, kAnonymous | MAP_FIXED, -1, 0), MAP_FAILED);
    ASSERT_EQ(count_mappings_in(other.range()), 1U) << "round " << round;
  }
}

TEST_F(WholeMappings, RawMovesWhileTheWorkerRunsLeadToNoSplit) {
  for (sys::Nanos round = 0; round < 1500; ++round) {
    const Pages here(8);
    const Pages there(8);
    *here.at() = 1;
    cache.key(here.at());
    pinwatch_invalidate(cache, here.at(), kPage);
    spin_for(round % 300 * 500);
    for (const auto& [from, to] : {std::pair(&here, &there), std::pair(&there, &here)}) {
      ASSERT_GT(sys::call(SYS_mremap, from->at(), from->bytes(), from->bytes(),
                          MREMAP_MAYMOVE | MREMAP_FIXED, to->at()),
                0);
    }
    madvise(here.at(2), kPage, MADV_DONTNEED);
    ASSERT_EQ(count_mappings_in(here.range()), 1U) << "round " << round;
  }
}

TEST_F(WholeMappings, AReservationThatIsMadeWritableMergesAsItWould) {
  map(pages.at(32), 32 * kPage, kAnonymous | MAP_FIXED, -1, PROT_NONE);
  mprotect(pages.at(32), 32 * kPage, kReadWrite);
  *pages.at(32) = 1;
  EXPECT_EQ(count_mappings_in(pages.range()), 1U);
}

TEST_F(WholeMappings, AMappingThatHasGrownIsUnregisteredAsAWhole) {
  keep_lower_half();
  ASSERT_EQ(sys::call(SYS_mremap, pages.at(), 32 * kPage, 64 * kPage, 0), sys::word(pages.at()));
  pinwatch_flush(cache);
  EXPECT_EQ(count_mappings_in(pages.range()), 1U);
}

TEST_F(WholeMappings, PartsWithOtherProtectionsMergeAgainAfterTheBufferHasGone) {
  mprotect(pages.at(40), kPage, PROT_READ);
  pinwatch_flush(cache);
  mprotect(pages.at(40), kPage, kReadWrite);
  EXPECT_EQ(count_mappings_in(pages.range()), 1U);
}

TEST_F(WholeMappings, APieceThatTheProgramHadSplitOffMergesAgain) {
  const std::vector<std::function<int(char*, bool)>> changes{
      [](char* page, bool on) { return on ? mlock(page, kPage) : munlock(page, kPage); },
      [](char* page, bool on) { return madvise(page, kPage, on ? MADV_DONTFORK : MADV_DOFORK); },
      [](char* page, bool on) { return mprotect(page, kPage, on ? PROT_READ : kReadWrite); }};
  for (const int sharing : {MAP_PRIVATE, MAP_SHARED}) {
    for (const auto& change : changes) {
      const Pages other(8, sharing | MAP_ANONYMOUS);
      std::memset(other.at(), 1, other.bytes());
      ASSERT_EQ(change(other.at(3), true), 0);
      cache.key(other.at(3));
      ASSERT_EQ(change(other.at(3), false), 0);
      EXPECT_EQ(count_mappings_in(other.range()), 1U) << "change " << &change - changes.data();
    }
  }
}

TEST_F(WholeMappings, AnUnmergedNeighbourThatWasPartlyReadOnlyIsWholeAgainAfterARawCall) {
  const Pages other(9);
  munmap(other.at(4), kPage);
  *other.at(0) = 1;
  *map(other.at(5), 4 * kPage, kAnonymous | MAP_FIXED) = 1;
  *map_again(other.at(4), kPage) = 1;
  ASSERT_EQ(count_mappings_in(other.range()), 2U);
  cache.key(other.at(0));
  ASSERT_EQ(mprotect(other.at(2), 5 * kPage, PROT_READ), 0);
  ASSERT_EQ(sys::call(SYS_mprotect, other.at(2), 5 * kPage, kReadWrite), 0);
  EXPECT_EQ(count_mappings_in(other.range()), 2U);
}

TEST_F(WholeMappings, TheMainStackKeepsItsSize) {
  const auto stack_size = [] {
    pthread_attr_t attributes;
    size_t size = 0;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstacksize(&attributes, &size);
    pthread_attr_destroy(&attributes);
    return size;
  };
  const size_t before = stack_size();
  std::array<char, 32 * kKiB> local{};
  cache.key(local.data(), 1);
  EXPECT_EQ(stack_size(), before);
}

TEST_F(WholeMappings, HugePagesStayHuge) {
  const Pages room(10 * kMiB / kPage);
  char* const first = pointer_to<char>(round_up(room.range().start, 2 * kMiB));
  madvise(first, 8 * kMiB, MADV_HUGEPAGE);
  std::memset(first, 1, 8 * kMiB);
  const auto huge_bytes = [] { return status_bytes("AnonHugePages:", "/proc/self/smaps_rollup"); };
  const size_t before = huge_bytes();
  if (before == 0) GTEST_SKIP() << "the kernel gave no transparent huge page";
  for (size_t offset = 64 * kKiB; offset < 8 * kMiB; offset += 2 * kMiB) cache.key(first + offset);
  EXPECT_GE(huge_bytes(), before);
  pinwatch_flush(cache);
  EXPECT_GE(huge_bytes(), before);
}

TEST_F(WholeMappings, AHeapThatGrowsUnderCachedBuffersStaysOneMapping) {
  const auto grow = [&] {
    std::vector<std::unique_ptr<void, void (*)(void*)>> blocks;
    for (int count = 0; count < 400; ++count) {
      blocks.emplace_back(std::memset(std::malloc(100 * kKiB), 1, 100 * kKiB), std::free);
      cache.key(blocks.back().get(), 64 * kKiB);
    }
    EXPECT_EQ(count_mappings_in({address_of(blocks.at(20).get()), address_of(blocks.back().get())}),
              1U);
  };
  grow();
  std::jthread(grow).join();
}

TEST_F(WholeMappings, AHeapWhoseLastPageAlwaysHasABufferStaysOneMappingAndIsCached) {
  in_child([] {
    mallopt(M_TOP_PAD, 0);
    FakeCache own;
    const uintptr_t first_break = address_of(sbrk(0));
    for (int count = 0; count < 1000; ++count) {
      void* const block = std::memset(std::malloc(100 * kKiB), 1, 100 * kKiB);
      ASSERT_EQ(own.key(block, 100 * kKiB), own.key(block, 100 * kKiB));
    }
    // What a child has inherited of the heap never merges with what it adds.
    EXPECT_LE(count_mappings_in({first_break, address_of(sbrk(0))}), 2U);
  });
}

TEST_F(WholeMappings, TheProgramsOwnUserfaultfdGetsWatchedMemory) {
  const Descriptor own(sys::status(SYS_userfaultfd, O_CLOEXEC | linux_abi::kUffdUserModeOnly));
  uffdio_api handshake{.api = UFFD_API, .features = 0, .ioctls = 0};
  ASSERT_EQ(ioctl(own.get(), UFFDIO_API, &handshake), 0);
  for (const size_t page : {40U, 16U}) {
    uffdio_register request{.range = {address_of(pages.at(page)), kPage},
                            .mode = UFFDIO_REGISTER_MODE_MISSING,
                            .ioctls = 0};
    errno = 0;
    EXPECT_EQ(ioctl(own.get(), UFFDIO_REGISTER, &request), 0);
    EXPECT_EQ(errno, 0);
    EXPECT_EQ(cache.key(pages.at(16)) == key, page == 40);
  }
}

// With hooks alone nothing reports a raw unmap, but the call that maps the address again shows it.
TEST(AddressReuse, IsSeenInMmapAndMremap) {
  SKIP_WITHOUT_IO_URING();
  SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
  const std::vector<std::function<void(char*)>> ways{
      [](char* page) { map_again(page, kPage); }, [](char* page) { map(page, kPage); },
      [](char* page) { syscall(SYS_mmap, page, kPage, kReadWrite, kAnonymous, -1, 0); },
      [](char* page) { mremap(page - kPage, kPage, 2 * kPage, 0); }};
  with_sources("hooks", [&] {
    PinnedCache cache;
    for (const auto& map_it : ways) {
      const Pages pages(2);
      ASSERT_TRUE(cache.delivers(pages.at(1), kPage));
      raw_munmap(pages.at(1), kPage);
      map_it(pages.at(1));
      EXPECT_TRUE(cache.delivers(pages.at(1), kPage)) << "way " << &map_it - ways.data();
    }
  });
}

// Older kernels do not let io_uring pin a segment.
TEST(AddressReuse, IsSeenInShmat) {
  SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
  with_sources("hooks", [] {
    const Pages pages(1);
    const FakeCache cache;
    const uint32_t key = cache.key(pages.at());
    raw_munmap(pages.at(), kPage);
    const int segment = shmget(IPC_PRIVATE, kPage, 0600);
    EXPECT_EQ(shmat(segment, pages.at(), 0), pages.at());
    shmctl(segment, IPC_RMID, nullptr);
    EXPECT_NE(cache.key(pages.at()), key);
  });
}

}  // namespace
}  // namespace pinwatch::test
