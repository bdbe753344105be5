// What differs between releases of glibc, and between processors.
#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

#include <future>

#include "base/linux/huge_pages.h"
#include "base/linux/mappings.h"
#include "tests/support/fake_device.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

// Before glibc 2.35 a miss wants the lock of the loader's list. Another thread holds it in these
// tests.
class LoadersLock : public testing::Test {
 protected:
  void SetUp() override {
    if (kSanitized) GTEST_SKIP() << "a sanitizer needs that lock";
    holder = std::thread([this] {
      dl_iterate_phdr(
          [](dl_phdr_info*, size_t, void* given) {
            static_cast<LoadersLock*>(given)->inside.set_value();
            static_cast<LoadersLock*>(given)->go_on.get_future().wait();
            return 1;
          },
          this);
    });
    inside.get_future().wait();
  }

  void TearDown() override {
    go_on.set_value();
    if (holder.joinable()) holder.join();
  }

  static void register_twice() {
    const Pages pages(1);
    FakeCache cache;
    const uint32_t key = cache.key(pages.at());
    map(pages.at(), kPage, kAnonymous | MAP_FIXED);
    EXPECT_NE(cache.key(pages.at()), key);
  }

  std::promise<void> inside, go_on;
  std::thread holder;
};

TEST_F(LoadersLock, AChildThatFindsItHeldStillRegistersAndHasNoThreadWaitingForIt) {
  in_child([] {
    register_twice();
    EXPECT_LE(count_entries("/proc/self/task"), 4U)
        << "itself, the reader, the worker and the status";
  });
}

TEST(LoadersLockInOneProcess, AMissDoesNotWaitForACallbackThatWaitsForIt) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer needs that lock";
  in_child([] {
    FakeCache cache;
    const Pages pages(1);
    std::function<void()> miss = [&] { std::thread([&] { cache.key(pages.at()); }).join(); };
    dl_iterate_phdr([](dl_phdr_info*, size_t,
                       void* given) { return (*static_cast<decltype(miss)*>(given))(), 1; },
                    &miss);
    EXPECT_EQ(cache.stats().registrations, 1U);
  });
}

// glibc does not reset the lock of its exit handlers in a child.
TEST(ExitHandlers, AChildRegistersNone) {
  if (kSanitized) GTEST_SKIP() << "a child inherits the locks of a sanitizer's allocator";
  in_child([] {
    FakeCache cache;
    const Pages pages(1);
    static int handle = 0;
    const std::jthread busy([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        __cxxabiv1::__cxa_atexit([](void*) {}, nullptr, &handle);
        __cxxabiv1::__cxa_finalize(&handle);
      }
    });
    for (int round = 0; round < 30 && !testing::Test::HasFailure(); ++round) {
      in_child([&] { alarm(20), cache.key(pages.at()); });
    }
  });
}

// It needs no free huge page, because none is touched.
TEST(HugePages, OneThatIsMappedOverWatchedPagesInvalidatesAllThatItReplaces) {
  with_sources("hooks", [] {
    SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
    const size_t huge = default_huge_page_size();
    char* const start = pointer_to<char>(
        round_up(address_of(map(nullptr, 2 * huge, kAnonymous | MAP_NORESERVE)), huge));
    FakeCache cache;
    cache.key(start + huge - kPage);
    if (mmap(start, 1, kReadWrite, kAnonymous | MAP_FIXED | MAP_HUGETLB | MAP_NORESERVE, -1, 0) !=
        start) {
      GTEST_SKIP() << "the kernel has no hugetlbfs";
    }
    Mapping mapping;
    ASSERT_EQ(MappingReader().find(address_of(start), mapping), 0);
    EXPECT_EQ(mapping.range.size(), huge);
    EXPECT_EQ(cache.stats().invalidations, 1U);
  });
}

#if defined(__aarch64__)
TEST(TaggedPointers, AnUnmapThroughOneInvalidates) {
  with_sources("hooks", [] {
    const Pages pages(1);
    FakeCache cache;
    cache.key(pages.at());
    ASSERT_EQ(munmap(pointer_to(address_of(pages.at()) | uintptr_t{0x5a} << 56), kPage), 0);
    EXPECT_EQ(cache.stats().invalidations, 1U);
  });
}
#endif

}  // namespace
}  // namespace pinwatch::test
