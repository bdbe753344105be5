// What is particular to UCX under the preload. It runs with each of UCX's hook modes, because its
// own hooks would hide an adapter that does nothing.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <pinwatch/pinwatch.h>

#include <string_view>

#include "tests/support/glibc_code.h"
#include "tests/support/preloaded.h"
#include "tests/support/ucx_cache.h"

namespace pinwatch::test {
namespace {

bool has_own_hooks() { return std::string_view(std::getenv("UCX_MEM_MMAP_HOOK_MODE")) == "bistro"; }

auto* unseen_lookup() {
  return reinterpret_cast<decltype(ucs_rcache_get)*>(
      dlsym(dlopen("libucs.so.0", RTLD_LAZY), "ucs_rcache_get"));
}

// It comes first, while pinwatch has not started.
TEST(UcxPreload, UcxPatchesGlibcInItsDefaultModeOnly) {
  EXPECT_EQ(glibcs_code_is_changed(), has_own_hooks());
}

TEST(UcxPreload, AFreeThatLeavesThePagesIsNoUnmap) {
  Ucx cache;
  const std::unique_ptr<void, void (*)(void*)> warm(std::malloc(100 * kKiB), std::free);
  cache.hits(warm.get(), 100 * kKiB);
  int misses = 0;
  for (size_t round = 0; round < 200; ++round) {
    const size_t bytes = 60 * kKiB - round % 7 * 5000;
    void* block = std::malloc(bytes);
    misses += cache.hits(block, bytes) ? 0 : 1;
    std::free(block);
  }
  EXPECT_LE(misses, 4);
}

TEST(UcxPreload, ALookupAcrossTwoThatUcxHasMergedIsAHit) {
  Ucx cache;
  const Pages pages(4);
  cache.hits(pages.at(0) + 100, 2 * kPage);
  cache.hits(pages.at(2), kPage + 100);
  EXPECT_TRUE(cache.hits(pages.at(), pages.bytes()));
}

TEST(UcxPreload, UcxKnowsOfARawUnmapWhenTheAddressComesBack) {
  Ucx cache;
  const Pages pages(1);
  for (int round = 0; round < 2000; ++round) {
    cache.hits(pages.at(), kPage);
    raw_munmap(pages.at(), kPage);
    map_again(pages.at(), kPage);
    ASSERT_FALSE(cache.hits(pages.at(), kPage, unseen_lookup())) << "round " << round;
  }
}

TEST(UcxPreload, UcxKnowsOfAHookedUnmapWhenItReturns) {
  Ucx cache;
  const Pages pages(1);
  for (int round = 0; round < 2000; ++round) {
    cache.hits(pages.at(), kPage);
    madvise(pages.at(), kPage, MADV_DONTNEED);
    ASSERT_FALSE(cache.hits(pages.at(), kPage, unseen_lookup())) << "round " << round;
  }
}

TEST(UcxPreload, ThePagesThatItsAlignmentAddsAreWatched) {
  Ucx cache(UCM_EVENT_VM_UNMAPPED, 4 * kPage);
  const Pages pages(8);
  char* const first = pointer_to<char>(round_up(pages.range().start, 4 * kPage));
  cache.hits(first, kPage);
  madvise(first + 3 * kPage, kPage, MADV_DONTNEED);
  EXPECT_FALSE(cache.hits(first + 3 * kPage, kPage));
}

// glibc discards it as the thread ends.
TEST(UcxPreload, AThreadsStackIsCachedAndNeverStale) {
  Ucx cache;
  for (int round = 0; round < 20; ++round) {
    std::thread([&] {
      std::array<char, 256 * kKiB> local{};
      EXPECT_FALSE(cache.hits(local.data(), kPage));
      EXPECT_TRUE(cache.hits(local.data(), kPage, unseen_lookup()));
    }).join();
  }
}

TEST(UcxPreload, ACacheOfAnotherProcesssAddressesIsLeftAlone) {
  static int events = 0;
  const auto count = [](ucm_event_type_t, ucm_event_t*, void*) { ++events; };
  const Ucx ordinary;
  Ucx xpmem(0);
  const Pages pages(1);
  munmap(pages.at(), kPage);
  ASSERT_EQ(ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED, 0, count, nullptr), UCS_OK);
  xpmem.hits(pages.at(), kPage);
  events = 0;
  EXPECT_TRUE(xpmem.hits(pages.at(), kPage));
  EXPECT_EQ(events, 0);
  ucm_unset_event_handler(UCM_EVENT_VM_UNMAPPED, count, nullptr);
}

}  // namespace
}  // namespace pinwatch::test
