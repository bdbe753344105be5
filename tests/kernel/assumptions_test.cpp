// What the notifier assumes of the kernel. These run without the library, here and in both guests.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/shm.h>

#include <future>

#include "base/linux/mappings.h"
#include "base/linux/userfaultfd.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

namespace uffd = userfaultfd;

class Kernel : public testing::Test {
 protected:
  void SetUp() override {
    if (!descriptor.valid()) GTEST_SKIP() << "no userfaultfd: " << std::strerror(-descriptor.get());
    if (uffd::first_failed_trial(descriptor.get()) != uffd::Trial::kPassed) {
      GTEST_SKIP() << "this kernel's userfaultfd fails a trial, and is not used";
    }
  }
  // Unmapping the test's pages must not wait for a reader.
  void TearDown() override { descriptor = Descriptor(); }

  [[nodiscard]] int fd() const { return descriptor.get(); }

  static bool has_event(int number, int milliseconds) {
    pollfd waiting{number, POLLIN, 0};
    return poll(&waiting, 1, milliseconds) == 1;
  }

  struct Event {
    int kind;
    Range range;  // of an unmap or a discard
  };

  static Event next_event(int number) {
    std::array<uffd_msg, 1> message{};
    EXPECT_TRUE(has_event(number, 30000));
    EXPECT_EQ(uffd::read(number, message).size(), 1U);
    return {message[0].event, {message[0].arg.remove.start, message[0].arg.remove.end}};
  }

  [[nodiscard]] Range page(size_t index, size_t count = 1) const {
    return Range::clamped(address_of(pages.at(index)), count * kPage);
  }

  std::future<int> unmap_in_background(size_t index) {
    return std::async(std::launch::async, [this, index] { return munmap(pages.at(index), kPage); });
  }

  // Whether the four pages can be resized as one mapping.
  bool can_grow() {
    munmap(pages.at(4), 4 * kPage);
    return mremap(pages.at(), 4 * kPage, 5 * kPage, 0) != MAP_FAILED;
  }

  Pages pages{8};
  Descriptor descriptor = uffd::open();
};

TEST_F(Kernel, ProbeIsBusyExactlyWhileAnEventIsUnread) {
  ASSERT_EQ(uffd::add(fd(), pages.range()), 0);
  EXPECT_EQ(uffd::probe(fd()), 0);
  auto unmapped = unmap_in_background(0);
  ASSERT_TRUE(has_event(fd(), 30000));
  EXPECT_EQ(uffd::probe(fd()), -EAGAIN);
  EXPECT_EQ(next_event(fd()).range, page(0));
  EXPECT_EQ(unmapped.get(), 0);
  EXPECT_EQ(uffd::probe(fd()), 0);
}

TEST_F(Kernel, ProbeCountsConcurrentUnmaps) {
  ASSERT_EQ(uffd::add(fd(), pages.range()), 0);
  std::array unmapped{unmap_in_background(0), unmap_in_background(2)};
  ASSERT_TRUE(eventually([&] { return !is_mapped(pages.at(0)) && !is_mapped(pages.at(2)); }));
  unmapped.at(next_event(fd()).range == page(0) ? 0 : 1).wait();
  EXPECT_EQ(uffd::probe(fd()), -EAGAIN);
  next_event(fd());
}

TEST_F(Kernel, ProbeOfAnotherDescriptorSaysLost) {
  EXPECT_EQ(uffd::probe(-1), -EBADF);
  EXPECT_EQ(uffd::probe(Descriptor::open("/dev/null", O_RDWR).get()), -EBADF);
}

TEST_F(Kernel, AnAddressIsFreeBeforeItsUnmapIsReported) {
  ASSERT_EQ(uffd::add(fd(), pages.range()), 0);
  auto unmapped = unmap_in_background(0);
  ASSERT_TRUE(has_event(fd(), 30000));
  EXPECT_EQ(map_again(pages.at(0), kPage), pages.at(0));
  EXPECT_EQ(unmapped.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  next_event(fd());
}

TEST_F(Kernel, ADiscardIsReportedBeforeThePagesAreDropped) {
  *pages.at() = 'x';
  ASSERT_EQ(uffd::add(fd(), pages.range()), 0);
  auto discarded =
      std::async(std::launch::async, [&] { return madvise(pages.at(), kPage, MADV_DONTNEED); });
  ASSERT_TRUE(has_event(fd(), 30000));
  EXPECT_EQ(*static_cast<volatile char*>(pages.at()), 'x');
  EXPECT_EQ(next_event(fd()).kind, UFFD_EVENT_REMOVE);
  EXPECT_EQ(discarded.get(), 0);
  EXPECT_EQ(*static_cast<volatile char*>(pages.at()), 0);
}

TEST_F(Kernel, NoFaultIsOursToServe) {
  ASSERT_EQ(uffd::add(fd(), pages.range()), 0);
  std::memset(pages.at(), 1, pages.bytes());
  const Descriptor zero = Descriptor::open("/dev/zero", O_RDONLY);
  EXPECT_EQ(read(zero.get(), pages.at(), pages.bytes()), static_cast<ssize_t>(pages.bytes()));
  EXPECT_FALSE(has_event(fd(), 0));
}

TEST_F(Kernel, RegisteringAPartBreaksMremapUntilItIsUnregistered) {
  ASSERT_EQ(madvise(pages.at(1), kPage, MADV_POPULATE_WRITE), 0);
  ASSERT_EQ(uffd::add(fd(), page(1)), 0);
  std::memset(pages.at(), 1, 4 * kPage);
  EXPECT_FALSE(can_grow());
  EXPECT_EQ(errno, EFAULT);
  ASSERT_EQ(uffd::remove(fd(), page(1)), 0);
  EXPECT_TRUE(can_grow());
}

TEST_F(Kernel, PartsThatAreFirstWrittenApartStayApart) {
  ASSERT_EQ(uffd::add(fd(), page(1)), 0);
  std::memset(pages.at(), 1, 4 * kPage);
  ASSERT_EQ(uffd::remove(fd(), page(1)), 0);
  EXPECT_FALSE(can_grow());
}

TEST_F(Kernel, EachRegisteredPartCostsTwoMappings) {
  const size_t before = count_mappings();
  ASSERT_EQ(uffd::add(fd(), page(1)), 0);
  ASSERT_EQ(uffd::add(fd(), page(3)), 0);
  EXPECT_EQ(count_mappings(), before + 4);
}

TEST_F(Kernel, UnregisteringFirstSavesTheEvent) {
  ASSERT_EQ(uffd::add(fd(), pages.range()), 0);
  ASSERT_EQ(uffd::remove(fd(), page(0)), 0);
  EXPECT_EQ(unmap_in_background(0).wait_for(std::chrono::seconds(30)), std::future_status::ready);
  EXPECT_FALSE(has_event(fd(), 0));
}

TEST_F(Kernel, RegisteringSucceedsOverAHoleAndLeavesWhatFillsItUnwatched) {
  munmap(pages.at(1), kPage);
  ASSERT_EQ(uffd::add(fd(), pages.range()), 0);
  map_again(pages.at(1), kPage);
  EXPECT_EQ(uffd::add(uffd::open().get(), page(1)), 0);
}

TEST_F(Kernel, ARegistrationDiesWithItsMapping) {
  ASSERT_EQ(uffd::add(fd(), pages.range()), 0);
  auto unmapped = unmap_in_background(0);
  next_event(fd());
  unmapped.wait();
  map_again(pages.at(0), kPage);
  EXPECT_EQ(uffd::add(uffd::open().get(), page(0)), 0);
}

TEST_F(Kernel, ARegistrationMovesWithItsMapping) {
  ASSERT_EQ(uffd::add(fd(), page(0)), 0);
  auto moved = std::async(std::launch::async, [&] {
    return mremap(pages.at(0), kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, pages.at(4));
  });
  EXPECT_EQ(next_event(fd()).kind, UFFD_EVENT_REMAP);
  EXPECT_EQ(next_event(fd()).kind, UFFD_EVENT_UNMAP);
  EXPECT_EQ(moved.get(), pages.at(4));
  EXPECT_EQ(uffd::add(uffd::open().get(), page(4)), -EBUSY);
}

TEST_F(Kernel, ARangeOfAnotherUserfaultfdIsBusyUntilThatIsClosed) {
  Descriptor theirs = uffd::open();
  ASSERT_EQ(uffd::add(theirs.get(), page(0)), 0);
  EXPECT_EQ(uffd::add(fd(), page(0)), -EBUSY);
  theirs = Descriptor();
  EXPECT_EQ(uffd::add(fd(), page(0)), 0);
}

TEST_F(Kernel, ACopyInAnotherDescriptorTableKeepsRegistrationsAlive) {
  ASSERT_EQ(uffd::add(fd(), pages.range()), 0);
  std::promise<void> unshared;
  auto seen = std::async(std::launch::async, [&, number = fd()] {
    EXPECT_EQ(sys::call(SYS_close_range, number + 1, UINT_MAX, linux_abi::kCloseRangeUnshare), 0);
    unshared.set_value();
    return next_event(number).range;
  });
  unshared.get_future().wait();
  descriptor = Descriptor();
  munmap(pages.at(0), kPage);
  EXPECT_EQ(seen.get(), page(0));
}

TEST_F(Kernel, ShmdtAndTruncationRaiseNoEvent) {
  const int segment = shmget(IPC_PRIVATE, kPage, 0600);
  void* attached = shmat(segment, nullptr, 0);
  shmctl(segment, IPC_RMID, nullptr);
  // Whether it can be registered depends on the kernel. It is silent either way.
  uffd::add(fd(), Range::clamped(address_of(attached), kPage));
  const Descriptor file(memfd_create("test", 0));
  ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(kPage)), 0);
  *map(pages.at(0), kPage, MAP_SHARED | MAP_FIXED, file.get()) = 1;
  ASSERT_EQ(uffd::add(fd(), page(0)), 0);
  auto unmapped =
      std::async(std::launch::async, [&] { return shmdt(attached) | ftruncate(file.get(), 0); });
  EXPECT_EQ(unmapped.wait_for(std::chrono::seconds(30)), std::future_status::ready);
  EXPECT_FALSE(has_event(fd(), 0));
  descriptor = Descriptor();
}

TEST_F(Kernel, AChildHasNoRegistrationAndFindsWipedPagesZero) {
  *pages.at(1) = 'x';
  ASSERT_EQ(madvise(pages.at(1), kPage, MADV_WIPEONFORK), 0);
  ASSERT_EQ(uffd::add(fd(), page(0)), 0);
  in_child([&] {
    EXPECT_EQ(*static_cast<volatile char*>(pages.at(1)), 0);
    EXPECT_EQ(munmap(pages.at(0), kPage), 0);
  });
  EXPECT_FALSE(has_event(fd(), 0));
}

}  // namespace
}  // namespace pinwatch::test
