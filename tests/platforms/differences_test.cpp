// What differs between releases of glibc, and between processors.
#include <cxxabi.h>
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <link.h>

#include <future>

#include "base/huge_pages.h"
#include "base/mappings.h"
#include "tests/support/fake_device.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

// From glibc 2.34 the variables are still there, and have no effect.
class MallocHooks : public testing::Test {
 protected:
  void SetUp() override {
    if (kSanitized || strverscmp(gnu_get_libc_version(), "2.34") >= 0) {
      GTEST_SKIP() << "needs glibc's allocator, before 2.34";
    }
  }

  template <class Function>
  static Function*& variable(const char* name) {
    return *static_cast<Function**>(dlsym(RTLD_DEFAULT, name));
  }

  // Blocks of this size come from another allocator, and have no readable byte in front of them.
  static constexpr size_t kBytes = 12345;
  static inline char* own_block = nullptr;

  static void* allocate(size_t bytes, const void* /*caller*/) {
    if (bytes != kBytes) return call_glibc("__malloc_hook", [&] { return std::malloc(bytes); });
    own_block = pointer_to<char>(static_cast<uintptr_t>(
        sys::call(SYS_mmap, own_block, kMiB, kReadWrite, kAnonymous, -1, 0)));
    sys::call(SYS_mprotect, own_block, kPage, PROT_NONE);
    return own_block + kPage;
  }

  static void give_back(void* block, const void* /*caller*/) {
    if (block == own_block + kPage) return raw_munmap(own_block, kMiB);
    call_glibc("__free_hook", [&] { return std::free(block), nullptr; });
  }

  template <class Call>
  static void* call_glibc(const char* hook, Call call) {
    static auto& allocating = variable<void>("__malloc_hook");
    static auto& freeing = variable<void>("__free_hook");
    void*& own = hook[2] == 'm' ? allocating : freeing;
    void* const saved = std::exchange(own, nullptr);
    void* const result = call();
    own = saved;
    return result;
  }
};

TEST_F(MallocHooks, AnAllocatorThatComesLaterEndsTheTrustInOurs) {
  with_sources("hooks", [] {
    FakeCache cache;
    ASSERT_NE(pinwatch_features() & PINWATCH_HAS_HOOKS, 0);
    call_glibc("__free_hook", [] { return nullptr; });
    must(eventually(other_threads_sleep), "waiting for the worker thread");
    auto& freeing = variable<decltype(give_back)>("__free_hook");
    variable<decltype(allocate)>("__malloc_hook") = allocate;
    freeing = give_back;
    void* block = std::malloc(kBytes);
    const uint32_t key = cache.key(block);
    std::free(block);
    ASSERT_EQ(std::malloc(kBytes), own_block + kPage);
    EXPECT_NE(cache.key(own_block + kPage), key);
    EXPECT_EQ(pinwatch_features() & PINWATCH_HAS_HOOKS, 0);
  });
}

// ctest also runs it with libdl or libpthread ahead of the library.
TEST(LinkOrder, TheHooksCountOnlyIfThoseOfTheLoaderAndOfThreadsAreInEffectToo) {
  if (kSanitized) GTEST_SKIP() << "needs the hooks";
  const auto is_hooked = [](const char* name) {
    Dl_info found{};
    return dladdr(dlsym(RTLD_DEFAULT, name), &found) != 0 &&
           std::strstr(found.dli_fname, "libpinwatch") != nullptr;
  };
  const bool hooked = is_hooked("dlopen") && is_hooked("pthread_create");
  in_child([&] { EXPECT_EQ((pinwatch_features() & PINWATCH_HAS_HOOKS) != 0, hooked); });
}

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

// On AArch64 the thread-local variables of libraries lie at the top of it.
TEST(ThreadStacks, TheWholeBlockOfAnotherThreadIsKnownAndNoMore) {
  with_sources("hooks", [] {
    SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
    const Pages block(2 * kMiB / kPage + 1);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, block.at(), 2 * kMiB);
    static std::atomic<bool> running{false};
    pthread_t thread{};
    const auto wait_for_ever = [](void*) -> void* {
      for (running = true;;) pause();
    };
    ASSERT_EQ(pthread_create(&thread, &attributes, wait_for_ever, nullptr), 0);
    ASSERT_TRUE(eventually([] { return running.load(); }));
    FakeCache cache;
    EXPECT_EQ(Lease(cache, block.at() + 2 * kMiB - 1, 1)->kind, PINWATCH_KIND_UNCACHED);
    EXPECT_EQ(Lease(cache, block.at() + 2 * kMiB, 1)->kind, PINWATCH_KIND_PINNED);
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);  // before the stack is unmapped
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
