// The library over the module, on real pinned pages. The guest runs it with and without the hooks.
#include <dlfcn.h>
#include <malloc.h>

#include "tests/module/device.h"
#include "tests/module/harmless_events.h"
#include "tests/module/watch_race.h"
#include "tests/staleness/oracle.h"
#include "tests/support/notifier.h"
#include "tests/support/syscall_counter.h"

namespace pinwatch::test {
namespace {

class ModuleSource : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT(PINWATCH_HAS_MODULE); }
};

bool has_userfaultfd() {
  return std::ranges::any_of(
      std::filesystem::directory_iterator("/proc/self/fd"), [](const auto& entry) {
        std::error_code gone;
        return std::filesystem::read_symlink(entry, gone).string().ends_with("[userfaultfd]");
      });
}

TEST(ModuleSetting, AskingForItAloneFailsWithoutIt) {
  if (module::open().valid()) SKIP_WITHOUT_MOUNTS();
  with_sources("module", [] {
    if (module::open().valid()) must(hide_folder("/dev"), "hiding the device");
    testing::internal::CaptureStderr();
    pinwatch_notifier* notifier = nullptr;
    EXPECT_EQ(pinwatch_notifier_open(&notifier), -ENODEV);
    EXPECT_NE(testing::internal::GetCapturedStderr().find("/dev/pinwatch"), std::string::npos);
  });
}

TEST_F(ModuleSource, ItIsTheDefaultAndTakesThePlaceOfUserfaultfd) {
  constexpr int kModule = PINWATCH_HAS_MODULE | PINWATCH_HAS_KERNEL;
  for (const auto& [sources, expected] :
       {std::pair("", kModule | PINWATCH_HAS_HOOKS), std::pair("module", kModule),
        std::pair("hooks", int{PINWATCH_HAS_HOOKS})}) {
    with_sources(sources, [features = expected] {
      EXPECT_EQ(pinwatch_features() & ~PINWATCH_HAS_MEMBARRIER, features);
      EXPECT_FALSE(has_userfaultfd());
    });
  }
  with_sources("both", [] { EXPECT_EQ(pinwatch_features() & PINWATCH_HAS_MODULE, 0); });
}

TEST_F(ModuleSource, ItStartsUnderSignalsThatNeverEnd) {
  in_child([] {
    alarm(30);
    const FrequentSignals signals(INT_MAX);
    EXPECT_NE(pinwatch_features() & PINWATCH_HAS_MODULE, 0);
  });
}

TEST_F(ModuleSource, AnEventThatLosesNoPageCostsNoRegistration) {
  Oracle oracle(default_options());
  for_each_harmless_event([&](Range pages, const std::function<void()>& cause) {
    const auto delivers = [&] {
      return oracle.cache_delivers(pointer_to<char>(pages.start), pages.size());
    };
    ASSERT_TRUE(delivers());
    const pinwatch_stats before = oracle.stats();
    cause();
    EXPECT_TRUE(delivers());
    EXPECT_EQ(oracle.stats().registrations, before.registrations);
    EXPECT_EQ(oracle.stats().invalidations, before.invalidations);
  });
}

// While a huge page is being migrated, its entry in the page table looks like a hole.
TEST_F(ModuleSource, NorDoHitsThatRaceWithFailingMigrations) {
  write_setting("/proc/sys/vm/nr_hugepages", "4");
  for (const HarmlessMemory& memory :
       {kHarmlessMemory[0], kHarmlessMemory[1], kHarmlessMemory[2],
        HarmlessMemory{"hugetlbfs", kAnonymous | MAP_HUGETLB, MADV_NORMAL}}) {
    SCOPED_TRACE(memory.name);
    const Pages room(2 * kHugePage / kPage);
    Range pages = fill(room, memory);
    if (memory.advice == MADV_NOHUGEPAGE) pages.end = pages.start + 16 * kPage;
    char* const buffer = pointer_to<char>(pages.start);
    Oracle oracle(default_options());
    ASSERT_TRUE(oracle.cache_delivers(buffer, pages.size()));
    std::atomic<int> rounds{0};
    const std::jthread migrates([&] {
      for (; rounds < 300; ++rounds) try_to_migrate(Range::clamped(pages.start, 16 * kPage));
    });
    while (rounds < 300) Lease(oracle.cache(), buffer, pages.size(), PINWATCH_LOCAL_WRITE);
    EXPECT_TRUE(oracle.cache_delivers(buffer, pages.size()));
    EXPECT_EQ(oracle.stats().registrations, 1U);
  }
  write_setting("/proc/sys/vm/nr_hugepages", "0");
}

TEST_F(ModuleSource, NorDoThePinsOwnFaults) {
  Oracle oracle(default_options());
  const Pages zeroes(4);
  const Pages inherited(4);
  EXPECT_EQ(*static_cast<volatile char*>(zeroes.at(1)), 0);
  std::memset(inherited.at(), 1, inherited.bytes());
  const pid_t child = fork();
  if (child == 0) _exit(pause());
  for (const Pages* pages : {&zeroes, &inherited, &zeroes, &inherited}) {
    EXPECT_TRUE(oracle.cache_delivers(pages->at(), pages->bytes()));
  }
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  EXPECT_EQ(oracle.stats().registrations, 2U);
}

// The first request ends in the huge page where the second starts, and pins only after that one.
TEST_F(ModuleSource, NorDoesANeighboursPinInTheSameHugePageFailABackgroundRequest) {
  const auto pinner = Oracle::open_plain();
  const ReadHugePages pool(2);
  char* const first = pointer_to<char>(pool.range().start + kHugePage - kPage);
  char* const second = first + 2 * kPage;
  std::atomic<int> step{0};
  FakeCache cache;
  cache.before_register = [&](const pinwatch_region& region) {
    if (step == 0) {
      step = 1;
      EXPECT_TRUE(eventually([&] { return step == 2; }));
    }
    pinner->pin(static_cast<char*>(region.address), region.length);
    step = 2;
    return 0;
  };
  for (char* const buffer : {first, second}) {
    ASSERT_EQ(pinwatch_start_acquire(cache, buffer, 2 * kPage, PINWATCH_LOCAL_WRITE,
                                     PINWATCH_ALL_DOMAINS, nullptr, 0),
              0);
    ASSERT_TRUE(eventually([&] { return step != 0; }));
  }
  for (int request = 0; request < 2; ++request) {
    pinwatch_completion done{};
    ASSERT_TRUE(eventually([&] { return pinwatch_read_completions(cache, &done, 1) == 1; }));
    EXPECT_EQ(done.status, 0);
    pinwatch_release(&done.lease.lease);
  }
  cache.key(first, 2 * kPage);
  EXPECT_EQ(cache.registrations, 2U);
}

TEST_F(ModuleSource, AWatchThatIsRegisteredAfterwardsOutlivesAFailedMigration) {
  const Notifier notifier;
  const auto pinner = Oracle::open_plain();
  const Pages pages(4);
  std::memset(pages.at(), 1, pages.bytes());
  ASSERT_EQ(pinwatch_watch(notifier, pages.at(), pages.bytes(), 1), 0);
  pinner->pin(pages.at(), pages.bytes());
  try_to_migrate(pages.range());
  EXPECT_EQ(pinwatch_valid(notifier, 1), 1);
  sys::call(SYS_madvise, pages.at(2), kPage, MADV_DONTNEED);
  EXPECT_TRUE(notifier.readable(30000));
  const pinwatch_event event = notifier.only_event();
  EXPECT_EQ(std::tuple(event.start, event.end, event.causes, event.sources),
            std::tuple(address_of(pages.at(2)), address_of(pages.at(3)), PINWATCH_DISCARDED,
                       PINWATCH_FROM_KERNEL));
}

// With each kind of memory, and each time after other cached buffers have gone by every route.
TEST_F(ModuleSource, NoHitMakesASystemCall) {
  for (const char* strict : {"0", "1"}) {
    EXPECT_EQ(0, count_system_calls([&](auto mark) {
                setenv("PINWATCH_STRICT", strict, 1);
                std::thread([] {}).join();
                Oracle oracle(default_options());
                const auto use = [&](void* buffer) {
                  Lease(oracle.cache(), buffer, kPage, PINWATCH_LOCAL_WRITE);
                };
                std::array<char, 2 * kLargestPageSize> local{};
                const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
                const Pages going(3);
                void* block = std::malloc(kPage);
                void* const above = std::malloc(kPage);
                const std::array<void*, 4> buffers{
                    local.data(), shared.at(), above,
                    dlsym(dlopen(PLUGIN_PATH, RTLD_NOW), "plugin_buffer")};
                for (int round = 0; round < 3; ++round) {
                  for (void* buffer : buffers) use(buffer);
                  for (void* buffer :
                       {block, static_cast<void*>(going.at(0)), static_cast<void*>(going.at(2))}) {
                    use(buffer);
                  }
                }
                const uint64_t misses = oracle.stats().misses;
                const uintptr_t address = address_of(block);
                std::free(block);
                block = std::malloc(kPage);
                raw_munmap(going.at(0), kPage);
                sys::call(SYS_madvise, going.at(2), kPage, MADV_DONTNEED);
                mark();
                for (int round = 0; round < 100; ++round) {
                  for (void* buffer : buffers) use(buffer);
                  if (address_of(block) == address) use(block);
                }
                mark();
                if (oracle.stats().misses != misses || oracle.stats().invalidations != 2) _exit(1);
              }));
  }
}

TEST_F(ModuleSource, NorWhileAnotherThreadKeepsUnmappingCachedBuffers) {
  EXPECT_EQ(0, count_system_calls([](auto mark) {
              Oracle oracle(default_options());
              const Pages kept(1);
              const auto use = [&](void* buffer) {
                Lease(oracle.cache(), buffer, kPage, PINWATCH_LOCAL_WRITE);
              };
              for (int round = 0; round < 3; ++round) use(kept.at());
              std::atomic<int> rounds{0};
              const std::jthread unmaps([&] {
                const Pages page(1);
                for (; rounds < 500; ++rounds) {
                  use(page.at()), raw_munmap(page.at(), kPage), map_again(page.at(), kPage);
                }
              });
              mark();
              while (rounds < 500) use(kept.at());
              mark();
            }));
}

// The parent suspends our threads in the child, as a debugger might.
TEST_F(ModuleSource, NoUnmapWaitsForAThreadOfOursAndNoHitIsStaleWithoutThem) {
  const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
  auto& step = *new (shared.at()) std::atomic<int>(0);
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    Oracle oracle(default_options());
    const Pages pages(4);
    bool right = oracle.cache_delivers(pages.at(), pages.bytes());
    let_other_threads_finish();
    step = 1;
    must(eventually([&] { return step == 2; }), "waiting for the parent");
    for (int round = 0; round < 40; ++round) {
      if (round % 4 == 0) raw_munmap(pages.at(), kPage), map_again(pages.at(), kPage);
      if (round % 4 == 1) munmap(pages.at(), kPage), map_again(pages.at(), kPage);
      if (round % 4 == 2) sys::call(SYS_madvise, pages.at(1), kPage, MADV_DONTNEED);
      if (round % 4 == 3) madvise(pages.at(2), kPage, MADV_DONTNEED);
      right &= oracle.cache_delivers(pages.at(), pages.bytes());
    }
    _exit(right ? 0 : 1);
  }
  ASSERT_TRUE(eventually([&] { return step == 1; }));
  std::vector<pid_t> suspended;
  for (const auto& task :
       std::filesystem::directory_iterator("/proc/" + std::to_string(child) + "/task")) {
    const pid_t thread = std::stoi(task.path().filename());
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (!name.starts_with("pinwatch-")) continue;
    ASSERT_EQ(ptrace(PTRACE_SEIZE, thread, nullptr, nullptr), 0);
    ASSERT_EQ(ptrace(PTRACE_INTERRUPT, thread, nullptr, nullptr), 0);
    ASSERT_EQ(waitpid(thread, nullptr, __WALL), thread);
    suspended.push_back(thread);
  }
  EXPECT_GE(suspended.size(), 2U);
  step = 2;
  for (const pid_t thread : suspended) waitpid(thread, nullptr, __WALL);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(ModuleSource, ItSplitsNoMappingAndDeregistersWithNoCallOfTheProgram) {
  FakeCache cache;
  const Pages pages(8);
  const uint32_t key = cache.key(pages.at(3));
  EXPECT_EQ(count_mappings_in(pages.range()), 1U);
  raw_munmap(pages.at(3), kPage);
  EXPECT_TRUE(eventually([&] { return !cache.is_live(key); }));
}

TEST_F(ModuleSource, ALateEventDoesNotReachTheAddresssNextOwner) {
  const Notifier notifier;
  const Pages pages(2);
  ASSERT_EQ(pinwatch_watch(notifier, pages.at(), pages.bytes(), 1), 0);
  raw_munmap(pages.at(), kPage);
  map_again(pages.at(), kPage);
  EXPECT_EQ(*static_cast<volatile char*>(pages.at()), 0);  // so that the pin faults
  Oracle oracle(default_options());
  for (int round = 0; round < 3; ++round) EXPECT_TRUE(oracle.cache_delivers(pages.at(), kPage));
  EXPECT_EQ(oracle.stats().registrations, 1U);
}

TEST_F(ModuleSource, AWatchWhoseReportComesWhileItIsArmedIsValidOrHasAnEvent) {
  in_child([] {
    const Notifier notifier;
    const Pages pages(1);
    WatchRace race;
    for (int round = 0; round < 50; ++round) {
      const auto watches = static_cast<uint64_t>(race.run(
          [&](int cookie) {
            EXPECT_EQ(pinwatch_watch(notifier, pages.at(), kPage, static_cast<uint64_t>(cookie)),
                      0);
          },
          [&] {
            sys::call(SYS_madvise, pages.at(), kPage, MADV_DONTNEED);
            pinwatch_generation(notifier);
          }));
      const std::vector<pinwatch_event> events = notifier.read();
      for (uint64_t cookie = 0; cookie < watches; ++cookie) {
        ASSERT_EQ(pinwatch_valid(notifier, cookie) +
                      std::ranges::count(events, cookie, &pinwatch_event::cookie),
                  1)
            << "round " << round;
        ASSERT_EQ(pinwatch_unwatch(notifier, cookie), 0);
      }
    }
  });
}

TEST_F(ModuleSource, AtTheUsersLimitABufferIsRegisteredEachTime) {
  in_child([] {
    Oracle oracle(default_options());
    const Pages pages(1);
    const Parameter limit("max_user_watches", 1);
    for (int round = 0; round < 2; ++round) EXPECT_TRUE(oracle.cache_delivers(pages.at(), kPage));
    EXPECT_EQ(oracle.stats().uncached_registrations, 2U);
  });
}

// It may also give the number to another file, and may be unable to open the device again.
TEST_F(ModuleSource, AProgramThatClosesTheDescriptorGetsNoStaleHit) {
  for (const std::string_view then : {"", "reuses the number", "is refused", "waits"}) {
    SCOPED_TRACE(then);
    in_child([&] {
      const bool is_lost = then == "is refused";
      FakeCache cache;
      const Pages pages(1);
      uint32_t key = cache.key(pages.at());
      const Parameter limit("max_user_bytes", is_lost ? 1 : 0);
      for (int descriptor = 3; descriptor < 1024; ++descriptor) close(descriptor);
      for (int descriptor = 3; then == "reuses the number" && descriptor < 600; ++descriptor) {
        must(open("/dev/urandom", O_RDONLY) >= 0, "open");
      }
      if (!is_lost) {
        EXPECT_EQ(cache.key(pages.at()), key);
      }
      for (int round = 0; round < 4; ++round) {
        sys::call(SYS_madvise, pages.at(), kPage, MADV_DONTNEED);
        if (then == "waits") {
          EXPECT_TRUE(eventually([&] { return !cache.is_live(key); }));
        }
        const uint32_t stale = std::exchange(key, cache.key(pages.at()));
        EXPECT_NE(key, stale);
        EXPECT_EQ(cache.key(pages.at()) != key, is_lost);
      }
      EXPECT_EQ((pinwatch_features() & PINWATCH_HAS_MODULE) == 0, is_lost);
    });
  }
}

// The reader finds that it cannot open the device again, and only then invalidates the watches. It
// comes to the one with the highest address last.
TEST_F(ModuleSource, NorWhileTheReaderIsGivingTheModuleUp) {
  constexpr size_t kOthers = 2000;
  for (int round = 0; round < 5 && !HasFailure(); ++round) {
    in_child([] {
      FakeCache cache;
      const Pages pages(kOthers + 1);
      for (size_t page = 0; page <= kOthers; ++page) cache.key(pages.at(page));
      char* const last = pages.at(kOthers);
      const uint32_t stale = cache.key(last);
      const Parameter limit("max_user_bytes", 1);
      let_other_threads_finish();
      for (int descriptor = 3; descriptor < 1024; ++descriptor) close(descriptor);
      sys::call(SYS_madvise, last, kPage, MADV_DONTNEED);
      while ((pinwatch_features() & PINWATCH_HAS_MODULE) != 0) sys::relax();
      EXPECT_NE(cache.key(last), stale);
    });
  }
}

// The guest has a file system on a disk at /run/disk.
class ModuleDiskFile : public ModuleSource {
 protected:
  const Descriptor file{open("/run/disk/file", O_CREAT | O_TRUNC | O_RDWR, 0600)};
  const Descriptor direct = Descriptor::open("/run/disk/file", O_WRONLY | O_DIRECT);

  void write_directly(char byte) const {
    const Pages page(1);
    std::memset(page.at(), byte, kPage);
    must(pwrite(direct.get(), page.at(), kPage, 0) > 0, "writing with O_DIRECT");
  }
};

TEST_F(ModuleDiskFile, ItIsCachedUntilADirectWriteDropsItsPages) {
  const auto verbs = loopback::Verbs::open();
  pinwatch_cache* cache = nullptr;
  ASSERT_EQ(pinwatch_cache_open_verbs(verbs->domain(), nullptr, &cache), 0);
  write_directly('a');
  const Pages pages(1, MAP_SHARED, file.get());
  for (const char byte : {'b', 'c', 'd'}) {
    write_directly(byte);
    for (int round = 0; round < 3; ++round) {
      const Lease lease(cache, pages.at(), kPage);
      EXPECT_EQ(lease->kind, PINWATCH_KIND_PINNED);
      EXPECT_EQ(verbs->send(pages.at(), 1, lease->lkey), std::string(1, byte));
    }
  }
  EXPECT_EQ(stats_of(cache).registrations, 3U);
  EXPECT_EQ(pinwatch_cache_close(cache), 0);
}

TEST_F(ModuleDiskFile, ASharedMappingThatTheDeviceWritesToDoesNotStayPinned) {
  FakeCache cache;
  write_directly('a');
  const Pages pages(1, MAP_SHARED, file.get());
  EXPECT_EQ(Lease(cache, pages.at(), kPage, PINWATCH_LOCAL_WRITE)->kind, PINWATCH_KIND_UNCACHED);
}

}  // namespace
}  // namespace pinwatch::test
