// The module's own interface: what it reports, what it refuses, and what it keeps from others.
#include "tests/module/device.h"

#include <linux/userfaultfd.h>
#include <poll.h>

#include <random>
#include <span>

#include "tests/module/harmless_events.h"
#include "tests/module/watch_race.h"
#include "tests/staleness/oracle.h"

namespace pinwatch::test {
namespace {

using Reports = std::vector<std::tuple<uint32_t, size_t, size_t>>;  // a verdict and page numbers

class ModuleDevice : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_MODULE();
    device.emplace();
    std::memset(pages.at(), 1, pages.bytes());
  }

  // Watches the pages as a cache does.
  int watch_and_pin() {
    const int slot = device->watch(pages.range(), pages.range());
    pinner->pin(pages.at(), pages.bytes());
    must(slot >= 0 && device->record(slot) == 0, "watching");
    return slot;
  }

  void discard(size_t first, size_t count = 1) {
    must(sys::call(SYS_madvise, pages.at(first), count * kPage, MADV_DONTNEED) == 0, "madvise");
  }

  Reports reports() {
    Reports all;
    while (const auto event = device->next()) {
      all.emplace_back(event->verdict, (event->start - pages.range().start) / kPage,
                       (event->end - pages.range().start) / kPage);
    }
    return all;
  }

  static short poll_now(int descriptor) {
    pollfd waiting{descriptor, POLLIN, 0};
    poll(&waiting, 1, 0);
    return waiting.revents;
  }

  Pages pages{8};
  std::optional<Device> device;
  std::shared_ptr<loopback::Device> pinner = Oracle::open_plain();
};

TEST_F(ModuleDevice, AnUnmapIsMarkedWhenItReturnsAndStaysSo) {
  const int slot = device->watch(pages.range(), {}, 77);
  EXPECT_EQ(device->mark(slot), 0U);
  EXPECT_EQ(poll_now(device->get()), 0);
  raw_munmap(pages.at(2), 2 * kPage);
  EXPECT_EQ(device->mark(slot), PW_MARK_PENDING | PW_MARK_CHANGED);
  EXPECT_EQ(device->counter(), 1U);
  EXPECT_EQ(poll_now(device->get()), POLLIN);
  EXPECT_FALSE(device->next(0)) << "it came after that count";
  const pw_next_args event = device->next(1).value();
  EXPECT_EQ(std::tuple(event.cookie, event.slot, event.verdict), std::tuple(77, slot, PW_UNMAPPED));
  EXPECT_EQ((Range{event.start, event.end}), Range::clamped(address_of(pages.at(2)), 2 * kPage));
  EXPECT_EQ(device->mark(slot), PW_MARK_CHANGED);
  EXPECT_EQ(poll_now(device->get()), 0);
  EXPECT_EQ(device->call(PW_UNWATCH, slot), 0);
  EXPECT_EQ(device->mark(slot), 0U);
}

TEST_F(ModuleDevice, OnlyThePagesThatWentAreReportedAsLost) {
  watch_and_pin();
  discard(1, 2);
  discard(5);
  *pages.at(5) = 2;
  EXPECT_EQ(reports(), (Reports{{PW_LOST, 1, 3}, {PW_LOST, 5, 6}}));
  raw_munmap(pages.at(0), kPage);
  raw_munmap(pages.at(7), kPage);
  EXPECT_EQ(reports(), (Reports{{PW_UNMAPPED, 0, 1}, {PW_LOST, 7, 8}}));
  discard(5);
  EXPECT_EQ(reports(), (Reports{{PW_MAYBE_LOST, 5, 6}}));
}

// Its frame is likely to come back at once.
TEST_F(ModuleDevice, ADiscardOfAPageThatIsNotPinnedIsReported) {
  for (int round = 0; round < 100; ++round) {
    const int slot = device->watch(pages.range());
    ASSERT_EQ(device->record(slot), 0);
    discard(3);
    *pages.at(3) = 2;
    ASSERT_EQ(reports(), (Reports{{PW_MAYBE_LOST, 3, 4}}));
    ASSERT_EQ(device->call(PW_UNWATCH, slot), 0);
  }
}

TEST_F(ModuleDevice, ThePinsOwnFaultsAreNoEventsButADiscardAfterThePinIs) {
  discard(0, 8);
  for (size_t page = 0; page < 8; ++page) {
    EXPECT_EQ(*static_cast<volatile char*>(pages.at(page)), 0);
  }
  EXPECT_EQ(device->mark(watch_and_pin()), 0U);
  for (const bool on_another_thread : {false, true}) {
    const Device other;
    const int slot = other.watch(pages.range(), pages.range());
    pinner->pin(pages.at(), pages.bytes());
    if (on_another_thread) std::jthread([&] { discard(4), pinner->pin(pages.at(4), 1); }).join();
    if (!on_another_thread) discard(4), *pages.at(4) = 2;
    EXPECT_EQ(other.record(slot, PW_RECORD_UNSHARED), 0);
    EXPECT_TRUE(other.next()) << on_another_thread;
  }
}

// The first write to a huge page that has only been read is an event for all of that page.
TEST_F(ModuleDevice, NorAreTheFaultsOfOtherThreadsIfThePinBreaksCopyOnWrite) {
  for (const uint32_t flags : {PW_RECORD_UNSHARED, 0U}) {
    for (const bool other_pins : {true, false}) {
      SCOPED_TRACE(testing::Message() << "flags " << flags << ", other pins " << other_pins);
      const ReadHugePages huge(1);
      const Range mine = Range::clamped(huge.range().start, 4 * kPage);
      const Range theirs = Range::clamped(mine.end, 4 * kPage);
      const Device own;
      const int slot = own.watch(mine, mine);
      std::jthread([&] {
        if (other_pins) {
          ASSERT_GE(own.watch(theirs, theirs), 0);
          pinner->pin(pointer_to<char>(theirs.start), theirs.size());
        } else {
          *pointer_to<volatile char>(theirs.start) = 1;
        }
      }).join();
      pinner->pin(pointer_to<char>(mine.start), mine.size());
      ASSERT_EQ(own.record(slot, flags), 0);
      EXPECT_EQ(own.mark(slot), PW_MARK_PENDING);
      EXPECT_EQ(own.next().has_value(), flags == 0);
      EXPECT_EQ(own.mark(slot), flags == 0 ? PW_MARK_CHANGED : 0);
    }
  }
}

TEST_F(ModuleDevice, ADiscardByAThreadThatIsPinningOtherPagesIsNoFault) {
  const Range mine = Range::clamped(address_of(pages.at()), 4 * kPage);
  const int slot = device->watch(mine, mine);
  pinner->pin(pages.at(), mine.size());
  std::jthread([&] {
    ASSERT_GE(device->watch(pages.range().after(mine), pages.range().after(mine)), 0);
    discard(1);
    pinner->pin(pages.at(1), kPage);
  }).join();
  ASSERT_EQ(device->record(slot, PW_RECORD_UNSHARED), 0);
  EXPECT_EQ(reports(), (Reports{{PW_MAYBE_LOST, 1, 2}}));
}

TEST_F(ModuleDevice, AnEventThatComesBeforeTheWatchHasReturnedIsReported) {
  in_child([&] {
    const Device own;
    WatchRace race;
    int early_reports = 0;
    for (int round = 0; round < 500 && early_reports < 10; ++round) {
      const auto discard_and_read = [&] {
        discard(0);
        while (const auto event = own.next()) {
          if (static_cast<int>(event->slot) >= race.watches()) ++early_reports;
        }
      };
      const int watches =
          race.run([&](int slot) { EXPECT_EQ(own.watch(pages.range()), slot); }, discard_and_read);
      for (int slot = 0; slot < watches; ++slot) {
        ASSERT_EQ(own.mark(slot) & PW_MARK_PENDING, 0U) << "round " << round;
        ASSERT_EQ(own.call(PW_UNWATCH, slot), 0);
      }
    }
    EXPECT_GT(early_reports, 0) << "the race did not happen";
  });
}

TEST_F(ModuleDevice, ASignalDoesNotMakeTheFirstWatchFail) {
  in_child([&] {
    const Device own;
    const FrequentSignals signals(50);
    EXPECT_EQ(own.watch(pages.range()), 0);
  });
}

TEST_F(ModuleDevice, AWatchForUnmapsIgnoresTheRest) {
  const int slot = device->watch(pages.range());
  ASSERT_EQ(device->record(slot, PW_RECORD_UNMAPS_ONLY), 0);
  discard(0, 8);
  EXPECT_EQ(device->counter(), 0U);
  raw_munmap(pages.at(1), kPage);
  EXPECT_EQ(reports(), (Reports{{PW_UNMAPPED, 1, 2}}));
}

// Without this, the tests of harmless events could pass because no notifier was called.
TEST_F(ModuleDevice, AMigrationThatThePinDefeatsMakesTheWatchSuspectAndThenClear) {
  const int slot = watch_and_pin();
  try_to_migrate(pages.range());
  EXPECT_EQ(device->mark(slot), PW_MARK_PENDING);
  EXPECT_EQ(reports(), Reports{});
  EXPECT_EQ(device->mark(slot), 0U);
}

TEST_F(ModuleDevice, TheComparisonAllocatesNothingWhereThePagesWent) {
  watch_and_pin();
  discard(0, 8);
  EXPECT_EQ(reports(), (Reports{{PW_LOST, 0, 8}}));
  std::array<unsigned char, 8> resident{};
  ASSERT_EQ(mincore(pages.at(), pages.bytes(), resident.data()), 0);
  EXPECT_EQ(std::ranges::count(resident, 0), 8);
}

TEST_F(ModuleDevice, NorInAHoleThatIsBeingPunched) {
  const Descriptor file(memfd_create("punched", 0));
  ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(pages.bytes())), 0);
  map(pages.at(), pages.bytes(), MAP_SHARED | MAP_FIXED, file.get());
  for (int round = 0; round < 200; ++round) {
    const int slot = watch_and_pin();
    std::jthread reader([&] {
      while (device->mark(slot) == 0) sys::relax();
      EXPECT_EQ(device->next().value_or(pw_next_args{}).verdict, PW_LOST);
    });
    must(fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                   static_cast<off_t>(pages.bytes())) == 0,
         "fallocate");
    reader.join();
    struct stat status {};
    ASSERT_EQ(fstat(file.get(), &status), 0);
    ASSERT_EQ(status.st_blocks, 0) << "round " << round;
    ASSERT_EQ(device->call(PW_UNWATCH, slot), 0);
  }
}

// hugetlbfs's mmap takes the inode's lock under mmap_lock. A deadlock ends with the alarm.
TEST_F(ModuleDevice, AComparisonInHugetlbfsDoesNotDeadlockWithAnMmapOfTheFile) {
  write_setting("/proc/sys/vm/nr_hugepages", "4");
  in_child([] {
    alarm(30);
    const Device own;
    const Descriptor file(memfd_create("huge", MFD_HUGETLB));
    char* const buffer = map(nullptr, kHugePage, MAP_SHARED, file.get());
    const Range huge = Range::clamped(address_of(buffer), kHugePage);
    const auto own_pinner = Oracle::open_plain();
    const int slot = own.watch(huge, huge);
    own_pinner->pin(buffer, kHugePage);
    ASSERT_EQ(own.record(slot), 0);
    const std::jthread maps([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        raw_munmap(map(nullptr, kHugePage, MAP_SHARED, file.get()), kHugePage);
      }
    });
    // Each inaccessible page needs a look-up. The kernel may give up the migration before its
    // event. Older ones report a discard as an unmap, which needs no comparison.
    const bool discards = sys::kernel_is_at_least(6, 12);
    for (int comparisons = 0; comparisons < 10;) {
      const uint64_t before = own.counter();
      must(mprotect(buffer, kHugePage, kReadWrite) == 0, "mprotect");
      *buffer = 1;
      try_to_migrate(Range::clamped(huge.start, kPage));
      must(mprotect(buffer, kHugePage, PROT_NONE) == 0, "mprotect");
      if (discards) sys::call(SYS_madvise, buffer, kHugePage, MADV_DONTNEED);
      if (own.counter() != before) ++comparisons;
      while (const auto event = own.next()) EXPECT_EQ(event->verdict, PW_MAYBE_LOST);
    }
  });
  write_setting("/proc/sys/vm/nr_hugepages", "0");
}

char state_of(pid_t thread) {
  std::string line;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), line);
  return line.at(line.rfind(')') + 2);
}

// Holds the lock of a file's inode while it lives: a write() to the file waits for a page fault.
class LockedInode {
 public:
  explicit LockedInode(int file) {
    uffdio_api api{.api = UFFD_API, .features = 0, .ioctls = 0};
    uffdio_register missing{{source_.range().start, kPage}, UFFDIO_REGISTER_MODE_MISSING, 0};
    must(sys::call(SYS_ioctl, faults_.get(), UFFDIO_API, &api) == 0 &&
             sys::call(SYS_ioctl, faults_.get(), UFFDIO_REGISTER, &missing) == 0,
         "userfaultfd");
    writer_ = std::jthread([this, file] { sys::call(SYS_pwrite64, file, source_.at(), 1, 0); });
    uffd_msg fault{};
    must(read(faults_.get(), &fault, sizeof(fault)) > 0, "waiting for the fault");
  }

 private:
  Pages source_{1};
  std::jthread writer_;
  Descriptor faults_{sys::status(SYS_userfaultfd, O_CLOEXEC)};  // closing it ends the wait
};

// A wait of a second for each page, or for each watch, would end with the alarm.
TEST_F(ModuleDevice, AllComparisonsInALockedFileShareOneWait) {
  in_child([] {
    alarm(30);
    constexpr size_t kWatches = 100;
    const Device own;
    const Descriptor file(memfd_create("locked", 0));
    ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(2 * kWatches * kPage)), 0);
    const Pages shared(2 * kWatches, MAP_SHARED, file.get());
    const auto own_pinner = Oracle::open_plain();
    own_pinner->pin(shared.at(), shared.bytes());
    const auto watch_and_zap = [&](size_t watches) {
      std::memset(shared.at(), 1, shared.bytes());
      for (size_t index = 0; index < watches; ++index) {
        const Range two = Range::clamped(address_of(shared.at(2 * index)), 2 * kPage);
        must(own.record(own.watch(two)) == 0, "watching");
      }
      must(sys::call(SYS_madvise, shared.at(), shared.bytes(), MADV_DONTNEED) == 0, "madvise");
    };
    watch_and_zap(kWatches);
    std::optional<LockedInode> locked(file.get());
    size_t given_up = 0;
    for (; const auto event = own.next(); ++given_up) {
      EXPECT_EQ(event->verdict, PW_MAYBE_LOST);
      EXPECT_EQ(own.call(PW_UNWATCH, event->slot), 0);
    }
    EXPECT_EQ(given_up, kWatches);

    // The next comparison waits again. The lock goes once this thread sleeps in it.
    locked.reset();
    watch_and_zap(1);
    locked.emplace(file.get());
    const std::jthread unlocks([&, waiter = sys::thread_id()](const std::stop_token& stop) {
      while (!stop.stop_requested() && state_of(waiter) != 'D') sys::relax();
      locked.reset();
    });
    EXPECT_FALSE(own.next());
  });
}

TEST_F(ModuleDevice, BadArgumentsGetAnError) {
  const Range good = pages.range();
  const uintptr_t top = -kPage;
  for (const Range range :
       {Range{good.start, good.start}, Range{good.end, good.start}, Range{good.start + 1, good.end},
        Range{good.start, good.end - 1}, Range{good.start, top}, Range{top - kPage, top}}) {
    EXPECT_EQ(device->watch(range), -EINVAL) << range.start << ' ' << range.end;
  }
  for (const Range part : {Range{good.start, good.end + kPage}, Range{good.end, good.start},
                           Range{good.start + 1, good.end}}) {
    EXPECT_EQ(device->watch(good, part), -EINVAL);
  }
  for (const unsigned long command : {PW_WATCH, PW_RECORD, PW_NEXT}) {
    EXPECT_EQ(device->call(command, nullptr), -EFAULT);
    EXPECT_EQ(device->call(command, top), -EFAULT);
  }
  EXPECT_EQ(device->call(_IO(PW_IOCTL_TYPE, 0), 0), -ENOTTY);
  const int slot = device->watch(good);
  EXPECT_EQ(device->record(slot, 4), -EINVAL);
  EXPECT_EQ(device->record(slot + 1), -ENOENT);
  EXPECT_EQ(device->record(slot), 0);
  EXPECT_EQ(device->record(slot), -EALREADY);
  raw_munmap(pages.at(), kPage);
  EXPECT_EQ(device->call(PW_NEXT, device->mapping()), -EFAULT);
  EXPECT_EQ(reports(), (Reports{{PW_UNMAPPED, 0, 1}})) << "the bad call has lost nothing";
  EXPECT_EQ(device->call(PW_UNWATCH, (uint64_t{1} << 32) + static_cast<uint64_t>(slot)), -ENOENT);
  EXPECT_EQ(device->call(PW_UNWATCH, slot), 0);
  EXPECT_EQ(device->call(PW_UNWATCH, slot), -ENOENT);
  char byte = 0;
  EXPECT_EQ(read(device->get(), &byte, 1), -1);
}

TEST_F(ModuleDevice, TheMappingCannotBeWrittenOrGrown) {
  const Descriptor writable = Descriptor::open("/dev/pinwatch", O_RDWR);
  const auto error_of = [&](size_t bytes, int protection, int flags, size_t offset) {
    return sys::call(SYS_mmap, nullptr, bytes, protection, flags, writable.get(), offset);
  };
  EXPECT_EQ(error_of(kPage, kReadWrite, MAP_SHARED, 0), -EPERM);
  EXPECT_EQ(error_of(kPage, kReadWrite, MAP_PRIVATE, 0), -EPERM);
  EXPECT_EQ(error_of(PW_MAP_BYTES + kPage, PROT_READ, MAP_SHARED, 0), -EINVAL);
  EXPECT_EQ(error_of(kPage, PROT_READ, MAP_SHARED, kPage), -EINVAL);
  char* const page = map(nullptr, kPage, MAP_SHARED, writable.get(), PROT_READ);
  EXPECT_EQ(sys::call(SYS_mprotect, page, kPage, kReadWrite), -EACCES);
  EXPECT_EQ(sys::call(SYS_mremap, page, kPage, 2 * PW_MAP_BYTES, MREMAP_MAYMOVE), -EFAULT);
  const Descriptor memory = Descriptor::open("/proc/self/mem", O_RDWR);
  EXPECT_EQ(pwrite(memory.get(), "x", 1, static_cast<off_t>(address_of(page))), -1);
  munmap(page, kPage);
}

// The whole mapping is the count and the marks, so it has no room for an address or a frame.
TEST_F(ModuleDevice, TheMappingShowsNothingElse) {
  const int slot = watch_and_pin();
  discard(0);
  std::string expected(PW_MAP_BYTES, '\0');
  const uint64_t one = 1;
  std::memcpy(expected.data(), &one, sizeof(one));
  expected[PW_MARKS_OFFSET + static_cast<size_t>(slot)] = PW_MARK_PENDING;
  EXPECT_TRUE(std::string_view(device->mapping(), PW_MAP_BYTES) == expected);
}

// What a process that did not open the descriptor gets from it.
bool reveals_nothing(int descriptor) {
  pollfd waiting{descriptor, POLLIN, 0};
  std::array<uint64_t, 8> room{UINT64_MAX};
  return std::ranges::all_of(std::array<unsigned long, 6>{PW_GET_VERSION, PW_WATCH, PW_RECORD,
                                                          PW_NEXT, PW_UNWATCH, PW_REOPEN},
                             [&](unsigned long command) {
                               return sys::call(SYS_ioctl, descriptor, command, &room) == -EPERM;
                             }) &&
         sys::call(SYS_mmap, nullptr, kPage, PROT_READ, MAP_SHARED, descriptor, 0) == -EPERM &&
         poll(&waiting, 1, 0) == 1 && waiting.revents == POLLERR;
}

TEST_F(ModuleDevice, ADescriptorThatIsInheritedOrPassedOnRevealsNothing) {
  const int slot = device->watch(pages.range());
  ASSERT_EQ(device->record(slot, PW_RECORD_UNMAPS_ONLY), 0);
  raw_munmap(pages.at(), kPage);
  ASSERT_NE(device->mark(slot), 0U);
  const pid_t parent = getpid();
  in_child([&] {
    EXPECT_TRUE(reveals_nothing(device->get()));
    EXPECT_EQ(device->counter(), 0U);
    EXPECT_EQ(device->mark(slot), 0U);
    EXPECT_EQ(Device().call(PW_REOPEN, device->mapping()), -EINVAL);
    const Descriptor process(sys::status(SYS_pidfd_open, parent, 0));
    constexpr long kPidfdGetfd = 438;
    const Descriptor passed(sys::status(kPidfdGetfd, process.get(), device->get(), 0));
    EXPECT_TRUE(passed.valid() && reveals_nothing(passed.get()));
  });
  EXPECT_EQ(reports(), (Reports{{PW_UNMAPPED, 0, 1}}));
}

TEST_F(ModuleDevice, OnlyAMappingOfTheDeviceCanBeOpenedAgain) {
  const int slot = device->watch(pages.range());
  const Device other;
  const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
  for (char* address : {pages.at(), shared.at(), static_cast<char*>(nullptr)}) {
    EXPECT_EQ(other.call(PW_REOPEN, address), -EINVAL);
  }
  const Descriptor again(other.call(PW_REOPEN, device->mapping()));
  EXPECT_EQ(fcntl(again.get(), F_GETFD), FD_CLOEXEC);
  EXPECT_EQ(sys::call(SYS_ioctl, again.get(), PW_UNWATCH, slot), 0);
}

TEST(ModuleDescriptor, OneThatIsKeptOverExecRevealsNothing) {
  SKIP_WITHOUT_MODULE();
  static constexpr int kKept = 50;
  if (std::getenv("KEPT_OVER_EXEC") != nullptr) _exit(reveals_nothing(kKept) ? 0 : 1);
  in_child([] {
    const Device device;
    const Pages pages(1);
    ASSERT_GE(device.watch(pages.range()), 0);
    ASSERT_EQ(dup2(device.get(), kKept), kKept);
    ASSERT_FALSE(reveals_nothing(kKept));
    setenv("KEPT_OVER_EXEC", "1", 1);
    execl("/proc/self/exe", "module-test", "--gtest_filter=*KeptOverExec*", nullptr);
    FAIL() << "exec";
  });
}

TEST_F(ModuleDevice, AnyUserCanOpenItAndHasOneLimitForAllTheirDescriptors) {
  const Parameter limit("max_user_watches", 10);
  in_child([&] {
    become_a_new_user();
    const Device first;
    std::optional<Device> second(std::in_place);
    for (int watch = 0; watch < 5; ++watch) {
      EXPECT_TRUE(first.watch(pages.range()) >= 0 && second->watch(pages.range()) >= 0);
    }
    EXPECT_EQ(first.watch(pages.range()), -ENOSPC);
    in_child([&] { EXPECT_EQ(Device().watch(pages.range()), -ENOSPC); });
    second.reset();
    EXPECT_GE(first.watch(pages.range()), 0);
  });
}

// How many more watches the range takes.
int fill_with_watches(const Device& device, Range range) {
  int watches = 0;
  while (watches < 5000 && device.watch(range) >= 0) ++watches;
  return watches;
}

TEST_F(ModuleDevice, AUserCanStackOnlySoManyWatchesOverAllDescriptorsAndProcesses) {
  in_child([&] {
    become_a_new_user();
    const Range page = Range::clamped(address_of(pages.at(1)), kPage);
    std::optional<Device> first(std::in_place);
    const Device second;
    EXPECT_EQ(fill_with_watches(*first, page), PW_STACKED_DEPTH + 4096);
    EXPECT_EQ(second.watch(pages.range()), -ENOSPC);
    EXPECT_GE(second.watch(pages.range().before(page)), 0);
    EXPECT_GE(second.watch(pages.range().after(page)), 0);
    in_child([&] { EXPECT_EQ(fill_with_watches(Device(), page), PW_STACKED_DEPTH); });
    first.reset();
    EXPECT_EQ(fill_with_watches(second, page), PW_STACKED_DEPTH + 4096);
  });
}

TEST_F(ModuleDevice, AWatchIsStackedExactlyIfOneOfItsPagesIsFull) {
  const Parameter limit("max_user_stacked_watches", 0);
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp,cert-msc32-c): the same calls in each run
  std::array<int, 8> depths{};
  std::vector<std::pair<int, std::span<int>>> watches;
  int refusals = 0;
  for (int step = 0; step < 5000; ++step) {
    if (!watches.empty() && random() % 3 == 0) {
      std::swap(watches[random() % watches.size()], watches.back());
      ASSERT_EQ(device->call(PW_UNWATCH, watches.back().first), 0);
      for (int& depth : watches.back().second) --depth;
      watches.pop_back();
      continue;
    }
    const size_t first = random() % depths.size();
    const auto part = std::span(depths).subspan(first, 1 + random() % (depths.size() - first));
    const int slot =
        device->watch(Range::clamped(address_of(pages.at(first)), part.size() * kPage));
    ASSERT_EQ(slot == -ENOSPC, std::ranges::max(part) == PW_STACKED_DEPTH) << "step " << step;
    if (slot < 0) {
      ++refusals;
      continue;
    }
    for (int& depth : part) ++depth;
    watches.emplace_back(slot, part);
  }
  EXPECT_GT(refusals, 100);
}

// The guest runs its command under chroot, where the kernel makes no user namespace. This makes
// the same folder the true root of a private mount namespace.
void switch_root() {
  const Descriptor root = Descriptor::open("/", O_RDONLY);
  const Descriptor mounts = Descriptor::open("/proc/self/ns/mnt", O_RDONLY);
  must(setns(mounts.get(), CLONE_NEWNS) == 0 && fchdir(root.get()) == 0 &&
           unshare(CLONE_NEWNS) == 0 && sys::call(SYS_mount, ".", "/", 0, MS_MOVE, 0) == 0 &&
           chroot(".") == 0,
       "switching the root");
}

// Runs the body as `uid` of a new user namespace, which `maker` has made. Its uids 0 to 9 start at
// `first`. The calling process is root, and writes the maps as newuidmap would.
void in_user_namespace(uid_t maker, uid_t first, uid_t uid, const std::function<void()>& body) {
  const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
  auto& child = *new (shared.at()) std::atomic<pid_t>(0);
  const std::jthread writes_maps([&] {
    if (!eventually([&] { return child != 0; })) return;
    for (const char* name : {"/uid_map", "/gid_map"}) {
      write_setting("/proc/" + std::to_string(child) + name, "0 " + std::to_string(first) + " 10");
    }
    child = 0;
  });
  in_child([&] {
    switch_root();
    must(setuid(maker) == 0 && unshare(CLONE_NEWUSER) == 0, "making a user namespace");
    child = getpid();
    must(eventually([&] { return child == 0; }) && setgid(uid) == 0 && setuid(uid) == 0, "setuid");
    body();
  });
}

TEST_F(ModuleDevice, SubordinateUidsShareTheLimitsOfTheirOwnerButRootsContainersHaveTheirOwn) {
  const Parameter limit("max_user_watches", 10);
  const auto has_room_for = [&](int watches) {
    return [this, watches] { EXPECT_EQ(fill_with_watches(Device(), pages.range()), watches); };
  };
  constexpr uid_t kUser = 70000;
  constexpr uid_t kSubordinate = 80000;
  ASSERT_EQ(setresuid(kUser, 0, 0), 0);
  const Device users;
  ASSERT_EQ(setresuid(0, 0, 0), 0);
  for (int watch = 0; watch < 7; ++watch) ASSERT_GE(users.watch(pages.range()), 0);
  ASSERT_GE(device->watch(pages.range()), 0);

  in_user_namespace(kUser, kSubordinate, 1, has_room_for(3));
  in_user_namespace(kUser, kSubordinate, 2, [&] {
    must(unshare(CLONE_NEWUSER) == 0, "making an inner namespace");
    has_room_for(3)();
  });
  in_user_namespace(0, kSubordinate, 1, has_room_for(10));
  in_user_namespace(0, kUser, 1, has_room_for(3));
}

TEST_F(ModuleDevice, AWatchWhoseRecordsDoNotFitReportsEveryEvent) {
  const Parameter limit("max_user_bytes", 64 * kKiB);
  in_child([&] {
    become_a_new_user();
    const Device own;
    const Pages many(64 * kKiB);
    const int slot = own.watch(many.range());
    EXPECT_EQ(own.record(slot), 0);
    sys::call(SYS_madvise, many.at(9), kPage, MADV_DONTNEED);
    EXPECT_EQ(own.next().value().verdict, PW_MAYBE_LOST);
    int watches = 0;
    while (watches < 1000 && own.watch(many.range()) >= 0) ++watches;
    EXPECT_TRUE(watches > 100 && watches < 1000) << watches;
  });
}

TEST_F(ModuleDevice, ItsMemoryIsChargedToTheOpenersControlGroup) {
  const std::string group = "/sys/fs/cgroup/module-test";
  ASSERT_EQ(sys::call(SYS_mount, "none", "/sys/fs/cgroup", "cgroup2", 0, nullptr), 0);
  write_setting("/sys/fs/cgroup/cgroup.subtree_control", "+memory");
  std::filesystem::create_directory(group);
  in_child([&] {
    write_setting(group + "/cgroup.procs", "0");
    const auto charged = [&] {
      size_t bytes = 0;
      std::ifstream(group + "/memory.current") >> bytes;
      return bytes;
    };
    const Device own;
    size_t before = charged();
    const Pages many(20000);
    for (size_t page = 0; page < 20000; ++page) {
      ASSERT_GE(own.watch(Range::clamped(address_of(many.at(page)), kPage)), 0);
    }
    EXPECT_GT(charged(), before + size_t{20000} * 150);
    before = charged();
    const Pages untouched(kMiB / 2, kAnonymous | MAP_NORESERVE);
    ASSERT_EQ(own.record(own.watch(untouched.range())), 0);
    EXPECT_GT(charged(), before + 3 * kMiB);
  });
  std::filesystem::remove(group);
  EXPECT_EQ(sys::call(SYS_umount2, "/sys/fs/cgroup", 0), 0);
}

}  // namespace
}  // namespace pinwatch::test
