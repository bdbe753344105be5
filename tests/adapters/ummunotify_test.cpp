// A client of ummunotify, which knows nothing of pinwatch but its header.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <pinwatch/ummunotify.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <csignal>

#include "tests/support/process.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-redundant-declaration): what fortified code
// calls
extern "C" int __open_2(const char*, int);
extern "C" int __open64_2(const char*, int);
extern "C" int __openat_2(int, const char*, int);
extern "C" int __openat64_2(int, const char*, int);
extern "C" ssize_t __read_chk(int, void*, size_t, size_t);
// NOLINTEND(bugprone-reserved-identifier,readability-redundant-declaration)

namespace pinwatch::test {
namespace {

constexpr const char* kPath = "/dev/ummunotify";
using Event = std::array<uint64_t, 5>;
using Events = std::vector<Event>;

class Ummunotify : public testing::Test {
 protected:
  void TearDown() override {
    munmap(const_cast<uint64_t*>(counter), kPage);
    EXPECT_EQ(close(device), 0);
  }

  [[nodiscard]] int add(void* start, size_t bytes, uint64_t cookie) const {
    ummunotify_register_ioctl region{address_of(start), address_of(start) + bytes, cookie, 0, 0};
    return ioctl(device, UMMUNOTIFY_REGISTER_REGION, &region) == 0 ? 0 : errno;
  }
  [[nodiscard]] int remove(uint64_t cookie) const {
    return ioctl(device, UMMUNOTIFY_UNREGISTER_REGION, &cookie) == 0 ? 0 : errno;
  }

  [[nodiscard]] Events take(size_t room = 16) const {
    std::vector<ummunotify_event> buffer(room);
    const ssize_t bytes = read(device, buffer.data(), room * sizeof(ummunotify_event));
    EXPECT_TRUE(bytes > 0 || errno == EAGAIN);
    Events events;
    for (size_t index = 0; static_cast<ssize_t>(index * sizeof(ummunotify_event)) < bytes;
         ++index) {
      const ummunotify_event& one = buffer[index];
      events.push_back(
          {one.type, one.flags, one.hint_start, one.hint_end, one.user_cookie_counter});
    }
    return events;
  }

  [[nodiscard]] Event hinted(size_t first, size_t end, uint64_t cookie) const {
    return {0, 1, address_of(pages.at(first)), address_of(pages.at(end)), cookie};
  }
  [[nodiscard]] Event last() const { return {1, 0, 0, 0, *counter}; }

  [[nodiscard]] bool readable(int milliseconds = 0) const {
    pollfd waiting{device, POLLIN, 0};
    return poll(&waiting, 1, milliseconds) == 1;
  }

  Pages pages{8};
  int device = open(kPath, O_RDONLY | O_NONBLOCK);
  const volatile uint64_t* counter =
      reinterpret_cast<uint64_t*>(map(nullptr, kPage, MAP_SHARED, device, PROT_READ));
};

TEST_F(Ummunotify, TellsOfAnUnmapOnceForEachRegion) {
  uint32_t features = UINT32_MAX;
  EXPECT_EQ(ioctl(device, UMMUNOTIFY_EXCHANGE_FEATURES, &features), 0);
  EXPECT_EQ(features, 0U);
  ASSERT_EQ(add(pages.at(0), 4 * kPage, 1), 0);
  ASSERT_EQ(add(pages.at(2), 4 * kPage, UINT64_MAX), 0);
  munmap(pages.at(7), kPage);
  EXPECT_EQ(*counter, 0U);
  EXPECT_FALSE(readable());
  EXPECT_EQ(take(), Events{});
  munmap(pages.at(3), 2 * kPage);
  EXPECT_NE(*counter, 0U);
  EXPECT_TRUE(readable(30000));
  EXPECT_EQ(take(1), Events{hinted(3, 4, 1)});
  EXPECT_EQ(take(1), Events{hinted(3, 5, UINT64_MAX)});
  EXPECT_TRUE(readable());
  EXPECT_EQ(take(), Events{last()});
  EXPECT_FALSE(readable());
  EXPECT_EQ(take(), Events{});
}

TEST_F(Ummunotify, ASecondChangeClearsTheHintAndARegionStaysWatched) {
  ASSERT_EQ(add(pages.at(), 4 * kPage, 1), 0);
  munmap(pages.at(0), kPage);
  madvise(pages.at(2), kPage, MADV_DONTNEED);
  Event whole = hinted(0, 4, 1);
  whole[1] = 0;
  const Events first = take();
  EXPECT_EQ(first.at(0), whole);
  munmap(map_again(pages.at(0), kPage), kPage);
  EXPECT_EQ(take().at(0), hinted(0, 1, 1));
}

TEST_F(Ummunotify, TheCounterHasMovedWhenARawUnmapReturns) {
  if (access("/dev/pinwatch", R_OK) != 0 && sys::call(SYS_userfaultfd, 1) < 0) {
    GTEST_SKIP() << "the kernel refuses userfaultfd";
  }
  for (int round = 0; round < 2000; ++round) {
    ASSERT_EQ(add(pages.at(), kPage, 1), 0);
    const uint64_t before = *counter;
    raw_munmap(pages.at(), kPage);
    ASSERT_NE(*counter, before);
    ASSERT_EQ(take().at(0), hinted(0, 1, 1));
    ASSERT_EQ(remove(1), 0);
    map_again(pages.at(), kPage);
  }
}

TEST_F(Ummunotify, UnregisteringDropsTheUnreadEvent) {
  ASSERT_EQ(add(pages.at(), kPage, 1), 0);
  munmap(pages.at(), kPage);
  EXPECT_EQ(remove(1), 0);
  EXPECT_FALSE(readable());
  EXPECT_EQ(take(), Events{last()});
}

TEST_F(Ummunotify, BadInputIsRefused) {
  ASSERT_EQ(add(pages.at(), kPage, 1), 0);
  EXPECT_EQ(add(pages.at(1), kPage, 1), EINVAL);
  EXPECT_EQ(add(pages.at(1), 0, 2), EINVAL);
  EXPECT_EQ(remove(0), EINVAL);
  const auto error_of = [](bool failed) { return failed ? errno : 0; };
  EXPECT_EQ(error_of(ioctl(device, UMMUNOTIFY_REGISTER_REGION, nullptr) < 0), EFAULT);
  EXPECT_EQ(error_of(ioctl(device, _IO('U', 9), &device) < 0), ENOTTY);
  EXPECT_EQ(error_of(mmap(nullptr, 2 * kPage, PROT_READ, MAP_SHARED, device, 0) == MAP_FAILED),
            EINVAL);
  EXPECT_EQ(mmap(nullptr, kPage, kReadWrite, MAP_SHARED, device, 0), MAP_FAILED);
  EXPECT_EQ(error_of(open("/dev/ummunotify2", O_RDONLY) < 0), ENOENT);
}

TEST_F(Ummunotify, ABlockingReadWaits) {
  ASSERT_EQ(fcntl(device, F_SETFL, 0), 0);
  ASSERT_EQ(add(pages.at(), kPage, 1), 0);
  const std::jthread later([&] {
    sys::sleep_for(50 * sys::kMillisecond);
    munmap(pages.at(), kPage);
  });
  Events events;
  while ((events = take()).at(0)[0] == UMMUNOTIFY_EVENT_TYPE_LAST) {
  }
  EXPECT_EQ(events.at(0), hinted(0, 1, 1));
}

TEST_F(Ummunotify, ASigioHandlerMayReadWhereverItInterrupts) {
  static int descriptor = -1;
  static std::atomic<int> told{0};
  descriptor = device;
  const auto previous = std::signal(SIGIO, [](int) {
    const int error = errno;
    for (ummunotify_event event{}; read(descriptor, &event, sizeof(event)) > 0;) {
      told += event.type == UMMUNOTIFY_EVENT_TYPE_INVAL ? 1 : 0;
    }
    errno = error;
  });
  ASSERT_EQ(fcntl(device, F_SETOWN, getpid()), 0);
  ASSERT_EQ(fcntl(device, F_SETFL, O_NONBLOCK | O_ASYNC), 0);
  for (int round = 1; round <= 500; ++round) {
    ASSERT_EQ(add(pages.at(), kPage, 1), 0);
    munmap(pages.at(), kPage);
    map_again(pages.at(), kPage);
    ASSERT_TRUE(eventually([&] { return told == round; }));
    ASSERT_EQ(remove(1), 0);
  }
  fcntl(device, F_SETFL, O_NONBLOCK);
  std::signal(SIGIO, previous);
}

TEST_F(Ummunotify, EachNameOpensADeviceOfItsOwnAndClosingLeaksNothing) {
  const size_t descriptors = count_entries("/proc/self/fd");
  for (int round = 0; round < 20; ++round) {
    const int flags = O_RDONLY | O_NONBLOCK;
    for (const int other :
         {open64(kPath, flags), openat(AT_FDCWD, kPath, flags), openat64(AT_FDCWD, kPath, flags),
          __open_2(kPath, flags), __open64_2(kPath, flags), __openat_2(AT_FDCWD, kPath, flags),
          __openat64_2(AT_FDCWD, kPath, flags)}) {
      ummunotify_register_ioctl region{pages.range().start, pages.range().end, 7, 0, 0};
      ASSERT_EQ(ioctl(other, UMMUNOTIFY_REGISTER_REGION, &region), 0);
      map(pages.at(), kPage, kAnonymous | MAP_FIXED);
      ummunotify_event event{};
      EXPECT_EQ(__read_chk(other, &event, sizeof(event), sizeof(event)), sizeof(event));
      EXPECT_EQ(event.user_cookie_counter, 7U);
      EXPECT_NE(munmap(mmap64(nullptr, kPage, PROT_READ, MAP_SHARED, other, 0), kPage), -1);
      EXPECT_EQ(close(other), 0);
    }
  }
  EXPECT_FALSE(readable());
  EXPECT_EQ(count_entries("/proc/self/fd"), descriptors);
}

TEST_F(Ummunotify, ClosingAllDescriptorsLeavesLaterFilesAloneAndFreesTheDevice) {
  in_child([&] {
    const auto close_all = [] {
      for (int number = 3; number < 512; ++number) syscall(SYS_close, number);
    };
    for (int round = 0; round < 100; ++round) {
      close_all();
      const int other = open(kPath, O_RDONLY);
      ummunotify_register_ioctl region{pages.range().start, pages.range().end, 7, 0, 0};
      ASSERT_EQ(ioctl(other, UMMUNOTIFY_REGISTER_REGION, &region), 0) << "round " << round;
    }
    close_all();
    const int file = memfd_create("file", 0);
    for (int number = file + 1; number < 512; ++number) ASSERT_EQ(dup2(file, number), number);
    map(pages.at(), kPage, kAnonymous | MAP_FIXED);
    EXPECT_EQ(lseek(file, 0, SEEK_END), 0);
    close(open(kPath, O_RDONLY));
    for (int number = file; number < 512; ++number) EXPECT_EQ(close(number), 0) << number;
  });
}

TEST_F(Ummunotify, ACloseInTheChildOfAVforkLeavesTheParentsDevice) {
  ASSERT_EQ(add(pages.at(0), kPage, 1), 0);
  const auto close_it = [](void* number) { return close(*static_cast<int*>(number)); };
  std::vector<char> stack(256 * kKiB);
  const pid_t child =
      clone(close_it, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK | SIGCHLD, &device);
  ASSERT_EQ(waitpid(child, nullptr, 0), child);
  map(pages.at(0), kPage, kAnonymous | MAP_FIXED);
  EXPECT_EQ(take(1), Events{hinted(0, 1, 1)});
}

TEST_F(Ummunotify, ANumberThatWasGivenToAnotherFileIsThatFile) {
  const int other = open(kPath, O_RDONLY);
  const int zeroes = open("/dev/zero", O_RDONLY);
  ASSERT_EQ(dup2(zeroes, other), other);
  char byte = 1;
  EXPECT_EQ(read(other, &byte, 1), 1);
  EXPECT_EQ(byte, 0);
  close(other);
  close(zeroes);
}

}  // namespace
}  // namespace pinwatch::test
