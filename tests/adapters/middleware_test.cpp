// UCX's and libfabric's own caches, kept right by pinwatch. Their backends only count.
#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <gtest/gtest.h>
#include <malloc.h>
#include <pinwatch/pinwatch.h>

#include "tests/support/fabric_domain.h"
#include "tests/support/idle_verbs.h"
#include "tests/support/memory.h"
#include "tests/support/preloaded.h"
#include "tests/support/ucx_cache.h"

namespace pinwatch::test {
namespace {

class Libfabric {
 public:
  Libfabric() { must(domain_.is_open(), "opening a domain"); }

  bool hits(void* address, size_t bytes) {
    const uint64_t before = idle_verbs_registrations;
    fid_mr* region = nullptr;
    must(domain_.register_buffer(address, bytes, region) == 0, "fi_mr_reg");
    fi_close(&region->fid);
    return idle_verbs_registrations == before;
  }

 private:
  static bool attach_unless_preloaded() {
    return dlsym(RTLD_DEFAULT, "__open64_2") != dlsym(dlopen(LIBC_SO, RTLD_LAZY), "__open64_2") ||
           call_preloaded("pinwatch_attach_libfabric") == 0;
  }

  bool attached_ = attach_unless_preloaded();
  FabricDomain domain_;
};

template <class Cache>
class Middleware : public testing::Test {
 protected:
  // After a change a range may go uncached for a moment.
  static void warm(Cache& target, void* address, size_t bytes = kPage) {
    ASSERT_TRUE(eventually([&] {
      if (!target.hits(address, bytes)) return false;
      sys::sleep_for(5 * sys::kMillisecond);
      return target.hits(address, bytes);
    }));
  }

  Pages pages{4};
  Cache cache;
};

struct Name {
  template <class Cache>
  static std::string GetName(int /*index*/) {
    return std::is_same_v<Cache, Ucx> ? "Ucx" : "Libfabric";
  }
};
using Caches = testing::Types<Ucx, Libfabric>;
TYPED_TEST_SUITE(Middleware, Caches, Name);

TYPED_TEST(Middleware, MissesAfterEachKindOfUnmap) {
  char* page = this->pages.at();
  std::vector<std::function<void()>> unmaps{[&] { munmap(page, kPage), map_again(page, kPage); },
                                            [&] { madvise(page, kPage, MADV_DONTNEED); },
                                            [&] { map(page, kPage, kAnonymous | MAP_FIXED); }};
  if (has_kernel_source()) {
    unmaps.emplace_back([&] { sys::call(SYS_madvise, page, kPage, MADV_DONTNEED); });
    unmaps.emplace_back([&] { raw_munmap(page, kPage), map_again(page, kPage); });
  }
  for (const auto& unmap : unmaps) {
    this->warm(this->cache, page);
    this->warm(this->cache, this->pages.at(2));
    unmap();
    EXPECT_FALSE(this->cache.hits(page, kPage));
    EXPECT_TRUE(this->cache.hits(this->pages.at(2), kPage));
  }
}

TYPED_TEST(Middleware, MissesAfterTheHeapWasTrimmed) {
  mallopt(M_MMAP_THRESHOLD, 16 * kMiB);
  void* block = std::malloc(4 * kMiB);
  const uintptr_t address = address_of(block);
  this->warm(this->cache, block, 4 * kMiB);
  std::free(block);
  malloc_trim(0);
  const std::unique_ptr<void, void (*)(void*)> again(std::malloc(4 * kMiB), std::free);
  ASSERT_TRUE(
      Range::clamped(address, kMiB).overlaps(Range::clamped(address_of(again.get()), kMiB)));
  EXPECT_FALSE(this->cache.hits(pointer_to(std::max(address, address_of(again.get()))), 2 * kMiB));
}

TYPED_TEST(Middleware, OneCachesNewEntryDoesNotMakeAnothersOldOneValid) {
  TypeParam other;
  for (int round = 0; round < 20; ++round) {
    this->warm(this->cache, this->pages.at());
    this->warm(other, this->pages.at());
    madvise(this->pages.at(), kPage, MADV_DONTNEED);
    ASSERT_FALSE(this->cache.hits(this->pages.at(), kPage));
    ASSERT_FALSE(other.hits(this->pages.at(), kPage));
  }
}

TYPED_TEST(Middleware, ThreadsThatReuseEachOthersAddressesNeverHit) {
  const auto work = [&] {
    for (int round = 0; round < 2000; ++round) {
      char* buffer = map(nullptr, 4 * kPage);
      ASSERT_FALSE(this->cache.hits(buffer, 4 * kPage));
      munmap(buffer, 4 * kPage);
    }
  };
  const std::array threads{std::jthread(work), std::jthread(work), std::jthread(work)};
}

// A buffer of glibc's keeps its pages, so that it is still a hit after its free.
TEST(LibfabricCache, KeepsItsHitsOverAFree) {
  Libfabric cache;
  int misses = 0;
  for (int round = 0; round < 100; ++round) {
    void* block = std::malloc(8 * kKiB);
    misses += cache.hits(block, 8 * kKiB) ? 0 : 1;
    std::free(block);
  }
  EXPECT_LE(misses, 4);
}

}  // namespace
}  // namespace pinwatch::test
