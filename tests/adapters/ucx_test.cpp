// What is particular to UCX under the preload. It runs with each of UCX's hook modes, because its
// own hooks would hide an adapter that does nothing.
#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <gtest/gtest.h>
#include <link.h>
#include <pinwatch/pinwatch.h>

#include <string_view>

#include "tests/support/preloaded.h"
#include "tests/support/ucx_cache.h"

namespace pinwatch::test {
namespace {

bool has_own_hooks() { return std::string_view(std::getenv("UCX_MEM_MMAP_HOOK_MODE")) == "bistro"; }

auto* unseen_lookup() {
  return reinterpret_cast<decltype(ucs_rcache_get)*>(
      dlsym(dlopen("libucs.so.0", RTLD_LAZY), "ucs_rcache_get"));
}

// UCX patches glibc as it is loaded, so only glibc's file shows what the code was.
TEST(UcxPreload, UcxPatchesGlibcInItsDefaultModeOnly) {
  const Ucx cache;
  const auto* code = static_cast<char*>(dlsym(dlopen(LIBC_SO, RTLD_LAZY), "getpid"));
  Dl_info loaded{};
  ASSERT_NE(dladdr(code, &loaded), 0);
  const auto* header = static_cast<const Elf64_Ehdr*>(loaded.dli_fbase);
  const auto* segment = pointer_to<Elf64_Phdr>(address_of(header) + header->e_phoff);
  while (segment->p_type != PT_LOAD || (segment->p_flags & PF_X) == 0) ++segment;
  std::string on_disk(segment->p_filesz, '\0');
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(loaded.dli_fname, "re"), std::fclose);
  ASSERT_EQ(pread(fileno(file.get()), on_disk.data(), on_disk.size(),
                  static_cast<off_t>(segment->p_offset)),
            static_cast<ssize_t>(on_disk.size()));
  const std::string_view in_memory(pointer_to<char>(address_of(header) + segment->p_vaddr),
                                   on_disk.size());
  EXPECT_EQ(in_memory != on_disk, has_own_hooks());
}

TEST(UcxPreload, AFreeThatLeavesThePagesIsNoUnmap) {
  if (!has_own_hooks() && !has_kernel_source()) {
    GTEST_SKIP() << "nothing would see glibc trim the heap";
  }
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

// With hooks alone a thread's stack cannot be watched: glibc discards it as the thread ends.
TEST(UcxPreload, MemoryThatCannotBeWatchedIsNeverStale) {
  Ucx cache;
  for (int round = 0; round < 20; ++round) {
    std::thread([&] {
      std::array<char, 256 * kKiB> local{};
      EXPECT_FALSE(cache.hits(local.data(), kPage));
      EXPECT_EQ(cache.hits(local.data(), kPage, unseen_lookup()),
                has_own_hooks() || has_kernel_source());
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
