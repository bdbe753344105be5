#include "tests/support/notifier.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class Events : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT(kBothSources); }

  void watch_all(uint64_t cookie = 1) {
    ASSERT_EQ(pinwatch_watch(notifier, pages.at(), pages.bytes(), cookie), 0);
  }

  void expect_event(size_t first, size_t end, uint32_t causes, uint32_t source) {
    const pinwatch_event event = notifier.only_event();
    EXPECT_EQ(event.cookie, 1U);
    EXPECT_EQ(event.start, address_of(pages.at(first)));
    EXPECT_EQ(event.end, address_of(pages.at(end)));
    EXPECT_EQ(event.causes & causes, causes);
    EXPECT_EQ(event.sources & source, source);
    EXPECT_EQ(pinwatch_valid(notifier, 1), 0);
  }

  Pages pages{8};
  Notifier notifier;
};

TEST_F(Events, NothingHappensWhileThePagesStay) {
  watch_all();
  const uint64_t generation = pinwatch_generation(notifier);
  std::memset(pages.at(), 1, pages.bytes());
  ASSERT_EQ(mprotect(pages.at(), kPage, PROT_READ), 0);
  ASSERT_EQ(madvise(pages.at(), pages.bytes(), MADV_WILLNEED), 0);
  ASSERT_EQ(posix_madvise(pages.at(), pages.bytes(), POSIX_MADV_DONTNEED), 0);
  EXPECT_EQ(munmap(pages.at() + 1, kPage), -1);
  { const Pages elsewhere(1); }
  EXPECT_EQ(pinwatch_valid(notifier, 1), 1);
  EXPECT_EQ(pinwatch_generation(notifier), generation);
  EXPECT_FALSE(notifier.readable());
  EXPECT_TRUE(notifier.read().empty());
}

TEST_F(Events, AnUnmapIsReportedAtOnce) {
  watch_all();
  const uint64_t generation = pinwatch_generation(notifier);
  munmap(pages.at(2), kPage);
  EXPECT_NE(pinwatch_generation(notifier), generation);
  EXPECT_TRUE(notifier.readable());
  expect_event(2, 3, PINWATCH_UNMAPPED, PINWATCH_FROM_HOOK);
  EXPECT_FALSE(notifier.readable());
}

TEST_F(Events, ARawUnmapComesFromTheKernel) {
  watch_all();
  const uint64_t generation = pinwatch_generation(notifier);
  raw_munmap(pages.at(2), kPage);
  EXPECT_NE(pinwatch_generation(notifier), generation);
  EXPECT_TRUE(notifier.readable(30000));
  expect_event(2, 3, PINWATCH_UNMAPPED, PINWATCH_FROM_KERNEL);
  EXPECT_FALSE(notifier.readable());
}

TEST_F(Events, EachCauseIsNamed) {
  watch_all();
  map(pages.at(0), kPage, kAnonymous | MAP_FIXED);
  expect_event(0, 1, PINWATCH_REPLACED, PINWATCH_FROM_HOOK);
  madvise(pages.at(1), kPage, MADV_DONTNEED);
  expect_event(1, 2, PINWATCH_DISCARDED, PINWATCH_FROM_HOOK);
  const Pages target(1);
  mremap(pages.at(2), kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, target.at());
  expect_event(2, 3, PINWATCH_MOVED, PINWATCH_FROM_HOOK);
}

TEST_F(Events, LaterChangesWidenTheOneUnreadEvent) {
  watch_all();
  munmap(pages.at(1), kPage);
  ASSERT_EQ(sys::call(SYS_madvise, pages.at(5), kPage, MADV_DONTNEED), 0);
  expect_event(1, 6, PINWATCH_UNMAPPED | PINWATCH_DISCARDED,
               PINWATCH_FROM_HOOK | PINWATCH_FROM_KERNEL);
}

TEST_F(Events, AnEventStaysWithinTheWatchedBytes) {
  ASSERT_EQ(pinwatch_watch(notifier, pages.at() + 10, 20, UINT64_MAX), 0);
  munmap(pages.at(), pages.bytes());
  const pinwatch_event event = notifier.only_event();
  EXPECT_EQ(event.cookie, UINT64_MAX);
  EXPECT_EQ((Range{event.start, event.end}), Range::clamped(address_of(pages.at()) + 10, 20));
}

TEST_F(Events, RemovingOneOfTwoOverlappingWatchesLeavesTheOther) {
  watch_all(1);
  watch_all(2);
  ASSERT_EQ(pinwatch_unwatch(notifier, 2), 0);
  raw_munmap(pages.at(3), kPage);
  expect_event(3, 4, PINWATCH_UNMAPPED, PINWATCH_FROM_KERNEL);
}

TEST_F(Events, UnwatchingDropsTheUnreadEvent) {
  watch_all();
  munmap(pages.at(), kPage);
  ASSERT_EQ(pinwatch_unwatch(notifier, 1), 0);
  EXPECT_FALSE(notifier.readable());
  EXPECT_TRUE(notifier.read().empty());
}

TEST_F(Events, WhatDoesNotFitIsKeptForTheNextRead) {
  for (uint64_t cookie = 0; cookie < 3; ++cookie) watch_all(cookie);
  munmap(pages.at(), kPage);
  pinwatch_event event{};
  EXPECT_EQ(pinwatch_read(notifier, &event, 0), 0);
  EXPECT_EQ(pinwatch_read(notifier, &event, 1), 1);
  EXPECT_TRUE(notifier.readable());
  EXPECT_EQ(notifier.read().size(), 2U);
}

TEST_F(Events, NotifiersAreIndependent) {
  watch_all();
  {
    const Notifier other;
    ASSERT_EQ(pinwatch_watch(other, pages.at(), kPage, 1), 0);
    munmap(pages.at(7), kPage);
    EXPECT_TRUE(other.read().empty());
  }
  raw_munmap(pages.at(0), kPage);
  expect_event(0, 8, PINWATCH_UNMAPPED, PINWATCH_FROM_KERNEL);
}

TEST_F(Events, AFreeThatLeavesThePagesChangesNothing) {
  void* block = std::malloc(1000);
  ASSERT_EQ(pinwatch_watch(notifier, block, 1000, 1), 0);
  std::free(block);
  EXPECT_EQ(pinwatch_valid(notifier, 1), 1);
  EXPECT_TRUE(notifier.read().empty());
}

TEST_F(Events, WithHooksAloneAFreeIsAnEventOnlyIfItUnmaps) {
  with_sources("hooks", [] {
    const Notifier own;
    void* block = std::malloc(1000);
    ASSERT_EQ(pinwatch_watch(own, block, 1000, 1), 0);
    std::free(block);
    EXPECT_TRUE(own.read().empty());
    block = std::malloc(64 * kMiB);
    ASSERT_EQ(pinwatch_watch(own, block, 1000, 2), 0);
    std::free(block);
    EXPECT_EQ(own.only_event().causes, PINWATCH_UNMAPPED);
  });
}

TEST_F(Events, BadInputIsRefused) {
  EXPECT_EQ(pinwatch_notifier_open(nullptr), -EINVAL);
  EXPECT_EQ(pinwatch_watch(nullptr, pages.at(), 1, 1), -EINVAL);
  EXPECT_EQ(pinwatch_watch(notifier, pages.at(), 0, 1), -EINVAL);
  EXPECT_EQ(pinwatch_watch(notifier, pages.at(), SIZE_MAX, 1), -EINVAL);
  EXPECT_EQ(pinwatch_watch(notifier, nullptr, 1, 1), -EFAULT);
  EXPECT_EQ(pinwatch_watch(notifier, pages.at(), size_t{1} << 60, 1), -EFAULT);
  EXPECT_EQ(pinwatch_watch(notifier, pages.at() - kPage, 1, 1), -EOPNOTSUPP);
  munmap(pages.at(1), kPage);
  EXPECT_EQ(pinwatch_watch(notifier, pages.at(), pages.bytes(), 1), -EFAULT);
  EXPECT_EQ(pinwatch_unwatch(notifier, 1), -ENOENT);
  EXPECT_EQ(pinwatch_valid(notifier, 1), -ENOENT);
  ASSERT_EQ(pinwatch_watch(notifier, pages.at(), 1, 1), 0);
  EXPECT_EQ(pinwatch_watch(notifier, pages.at(2), 1, 1), -EEXIST);
  EXPECT_EQ(pinwatch_read(notifier, nullptr, 1), -EINVAL);
  EXPECT_EQ(pinwatch_read(nullptr, nullptr, 0), -EINVAL);
  EXPECT_EQ(pinwatch_unwatch(nullptr, 1), -EINVAL);
  EXPECT_EQ(pinwatch_valid(nullptr, 1), -EINVAL);
  EXPECT_EQ(pinwatch_notifier_fd(nullptr), -EINVAL);
  EXPECT_EQ(pinwatch_generation(nullptr), 0U);
  pinwatch_notifier_close(nullptr);
}

TEST_F(Events, AChildCannotUseItsParentsNotifier) {
  watch_all();
  in_child([&] {
    EXPECT_EQ(pinwatch_valid(notifier, 1), 0);
    EXPECT_EQ(pinwatch_watch(notifier, pages.at(), 1, 2), -ESTALE);
    munmap(pages.at(), kPage);
  });
  EXPECT_EQ(pinwatch_valid(notifier, 1), 1);
  EXPECT_FALSE(notifier.readable());
}

}  // namespace
}  // namespace pinwatch::test
