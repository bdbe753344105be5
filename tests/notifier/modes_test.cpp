#include <malloc.h>

#include "base/linux/userfaultfd.h"
#include "tests/support/fake_device.h"
#include "tests/support/heaps.h"
#include "tests/support/notifier.h"
#include "tests/support/process.h"
#include "tests/support/syscall_counter.h"

namespace pinwatch::test {
namespace {

class Modes : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT(kBothSources | PINWATCH_HAS_MEMBARRIER); }

  static int mode() { return pinwatch_features() & ~PINWATCH_HAS_MEMBARRIER; }

  // System calls made by a hundred hits, after `prepare` and with `between` before each. One
  // more comes first and is not counted.
  template <class Prepare, class Between>
  static long cost_of_hits(Prepare prepare, Between between) {
    return count_system_calls([&](auto mark) {
      void* buffer = prepare();
      FakeCache cache;
      const uint32_t key = cache.key(buffer, 100);
      cache.key(buffer = between(buffer), 100);
      mark();
      for (int hit = 0; hit < 100; ++hit) {
        buffer = between(buffer);
        if (cache.key(buffer, 100) != key) _exit(1);
      }
      mark();
    });
  }

  static void* new_page() { return map(nullptr, kPage); }
  static void* same(void* buffer) { return buffer; }
};

TEST_F(Modes, TheEnvironmentTurnsSourcesOff) {
  with_sources("both", [] { EXPECT_EQ(mode(), kBothSources); });
  with_sources("hooks", [] { EXPECT_EQ(mode(), PINWATCH_HAS_HOOKS); });
  with_sources("kernel", [] { EXPECT_EQ(mode(), PINWATCH_HAS_KERNEL | PINWATCH_ALWAYS_PROBES); });
  with_sources("none", [] {
    EXPECT_EQ(mode(), 0);
    EXPECT_EQ(pinwatch_watch(Notifier(), Pages(1).at(), 1, 1), -EOPNOTSUPP);
  });
}

TEST_F(Modes, ABadVariableIsNamedAndNothingOpens) {
  for (const char* name : {"PINWATCH_SOURCES", "PINWATCH_STRICT"}) {
    in_child([&] {
      setenv(name, "maybe", 1);
      pinwatch_notifier* notifier = nullptr;
      testing::internal::CaptureStderr();
      EXPECT_EQ(pinwatch_notifier_open(&notifier), -EINVAL);
      EXPECT_NE(testing::internal::GetCapturedStderr().find(name), std::string::npos);
      EXPECT_THROW(FakeCache(), std::system_error);
    });
  }
}

TEST_F(Modes, AHitMakesNoSystemCall) { EXPECT_EQ(cost_of_hits(new_page, same), 0); }

TEST_F(Modes, AHitOnStaticDataOrTheMainStackMakesNoneEither) {
  static std::array<char, 100000> data;
  EXPECT_EQ(cost_of_hits([] { return &data[50000]; }, same), 0);
  std::array<char, 100> local{};
  EXPECT_EQ(cost_of_hits([&] { return local.data(); }, same), 0);
}

TEST_F(Modes, AHitAfterAFreeMakesNoneInAnyOfGlibcsHeaps) {
  const auto recycle = [](void* old) {
    // With room in the thread's cache of blocks, malloc gives the last one back.
    static std::array<void* volatile, 64> taken;
    if (taken[0] == nullptr) std::ranges::generate(taken, [] { return std::malloc(100); });
    std::free(old);
    return std::malloc(100);
  };
  EXPECT_EQ(cost_of_hits(small_block_of_a_later_heap, recycle), 0);
  EXPECT_EQ(cost_of_hits([] { return std::malloc(100); }, recycle), 0);
}

TEST_F(Modes, ARawDiscardMakesNoHitProbe) {
  const auto after_a_discard = [] {
    FakeCache cache;
    char* page = map(nullptr, kPage);
    const uint32_t key = cache.key(page);
    sys::call(SYS_madvise, page, kPage, MADV_DONTNEED);
    if (cache.key(page) == key || mode() != kBothSources) _exit(1);
    return new_page();
  };
  EXPECT_EQ(cost_of_hits(after_a_discard, same), 0);
}

TEST_F(Modes, ARawDiscardEndsTheCachingOfMemoryThatOnlyTheHooksWatch) {
  in_child([] {
    const Pages theirs(1);
    const Pages ours(1);
    const Descriptor programs = userfaultfd::open();
    ASSERT_EQ(userfaultfd::add(programs.get(), theirs.range()), 0);
    FakeCache cache;
    EXPECT_EQ(Lease(cache, theirs.at(), 1)->kind, PINWATCH_KIND_PINNED);
    cache.key(ours.at());
    sys::call(SYS_madvise, ours.at(), kPage, MADV_DONTNEED);
    EXPECT_EQ(pinwatch_fence(cache), 0);  // waits for the event, as a hit on other pages does not
    EXPECT_EQ(Lease(cache, theirs.at(), 1)->kind, PINWATCH_KIND_UNCACHED);
    userfaultfd::remove(programs.get(), theirs.range());
  });
}

TEST_F(Modes, StrictAlwaysProbes) {
  const auto strictly = [] {
    setenv("PINWATCH_STRICT", "1", 1);
    return new_page();
  };
  EXPECT_EQ(cost_of_hits(strictly, same), 100);
}

TEST_F(Modes, ARawUnmapTurnsProbingOnAndGlibcsOwnDoNot) {
  in_child([] {
    FakeCache cache;
    for (const size_t bytes : {100 * kKiB, 2 * kMiB, 64 * kMiB}) {
      void* block = std::malloc(bytes);
      cache.key(block, std::min(bytes, kMiB));
      std::free(block);
      malloc_trim(0);
    }
    const Pages pages(2000);
    cache.key(pages.at(), 2 * kPage);
    munmap(pages.at(1), 1999 * kPage);
    EXPECT_EQ(cache.stats().invalidations, 4U);
    EXPECT_EQ(mode(), kBothSources);
    cache.key(pages.at());
    raw_munmap(pages.at(), kPage);
    EXPECT_EQ(cache.stats().invalidations, 5U);
    EXPECT_EQ(mode(), kBothSources | PINWATCH_ALWAYS_PROBES);
  });
}

TEST_F(Modes, AThreadsStackIsCachedWithOrWithoutTheKernelSource) {
  const auto kind_of_other_threads_stack = [] {
    FakeCache cache;
    std::atomic<char*> buffer{nullptr};
    std::thread owner([&] {
      std::array<char, 100> local{};
      buffer = local.data();
      eventually([&] { return buffer == nullptr; });
    });
    eventually([&] { return buffer != nullptr; });
    const uint32_t kind = Lease(cache, buffer, 100)->kind;
    buffer = nullptr;
    owner.join();
    return kind;
  };
  EXPECT_EQ(kind_of_other_threads_stack(), PINWATCH_KIND_PINNED);
  with_sources("hooks", [&] { EXPECT_EQ(kind_of_other_threads_stack(), PINWATCH_KIND_PINNED); });
}

TEST_F(Modes, AFileIsCachedOnlyWithHooks) {
  const auto kind_of_file = [] {
    const int file = memfd_create("test", 0);
    must(ftruncate(file, static_cast<off_t>(kPage)) == 0, "ftruncate");
    const Pages pages(1, MAP_SHARED, file);
    close(file);
    return Lease(FakeCache(options_with(PINWATCH_CACHE_SHARED_MEMORY)), pages.at(), 1)->kind;
  };
  EXPECT_EQ(kind_of_file(), PINWATCH_KIND_PINNED);
  with_sources("kernel", [&] { EXPECT_EQ(kind_of_file(), PINWATCH_KIND_UNCACHED); });
}

TEST_F(Modes, WithoutHooksAFileCannotBeWatchedButALeaseOnItIsShared) {
  with_sources("kernel", [] {
    const int file = memfd_create("test", 0);
    must(ftruncate(file, static_cast<off_t>(kPage)) == 0, "ftruncate");
    const Pages pages(1, MAP_SHARED, file);
    EXPECT_EQ(pinwatch_watch(Notifier(), pages.at(), 1, 1), -EOPNOTSUPP);
    const FakeCache cache(options_with(PINWATCH_CACHE_SHARED_MEMORY));
    const Lease first(cache, pages.at(), kPage);
    EXPECT_EQ(cache.key(pages.at()), first->lkey);
  });
}

}  // namespace
}  // namespace pinwatch::test
