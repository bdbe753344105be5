// Debian's rcache/grdma under the preload, over a backend that pins through io_uring.
#include <gtest/gtest.h>

extern "C" {
#include <opal/mca/rcache/base/base.h>
#include <opal/runtime/opal.h>
#include <opal/runtime/opal_params.h>
}

#include "tests/support/pinned_cache.h"
#include "tests/support/pinning_verbs.h"
#include "tests/support/preloaded.h"

namespace pinwatch::test {
namespace {

using Entry = mca_rcache_base_registration_t;

ibv_mr* region_of(const Entry* entry) { return static_cast<ibv_mr*>(entry->rcache_context); }

class OpenMpi : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_IO_URING();
    static mca_rcache_base_module_t* const only = create();
    ASSERT_NE(cache = only, nullptr);
  }

  static mca_rcache_base_module_t* create() {
    must(opal_init(nullptr, nullptr) == OPAL_SUCCESS, "opal_init");
    opal_leave_pinned = 1;
    must(mca_base_framework_open(&opal_rcache_base_framework, MCA_BASE_OPEN_DEFAULT) == 0,
         "opening rcache");
    std::string name = "test";
    mca_rcache_base_resources_t backend{name.data(), pinning_verbs::open_domain(), sizeof(Entry),
                                        nullptr, nullptr};
    // With another iova the preload neither caches nor guards, so only the adapter is tested.
    backend.register_mem = [](void* domain, void* address, size_t bytes, Entry* entry) -> int {
      ++registrations;
      entry->rcache_context =
          ibv_reg_mr_iova2(static_cast<ibv_pd*>(domain), address, bytes, 0, IBV_ACCESS_LOCAL_WRITE);
      return entry->rcache_context != nullptr ? OPAL_SUCCESS : OPAL_ERROR;
    };
    backend.deregister_mem = [](void*, Entry* entry) { return ibv_dereg_mr(region_of(entry)); };
    return mca_rcache_base_module_create("grdma", nullptr, &backend);
  }

  Entry* look_up(char* address, size_t bytes) const {
    Entry* entry = nullptr;
    must(cache->rcache_register(cache, address, bytes, 0, MCA_RCACHE_ACCESS_ANY, &entry) == 0,
         "a lookup");
    return entry;
  }

  // Whether the key that the cache gives reaches what the buffer's last byte holds now.
  bool sends_right(char* address, size_t bytes) const {
    static char letter = 0;
    char* const last = address + bytes - 1;
    *last = letter = static_cast<char>(letter % 100 + 1);
    Entry* const entry = look_up(address, bytes);
    const std::string sent = pinning_verbs::read(last, 1, region_of(entry)->lkey);
    cache->rcache_deregister(cache, entry);
    return sent[0] == letter;
  }

  static inline size_t registrations = 0;
  mca_rcache_base_module_t* cache = nullptr;
  Pages pages{8};
};

TEST_F(OpenMpi, ABufferThatStaysIsRegisteredOnce) {
  const size_t before = registrations;
  for (int round = 0; round < 20; ++round) EXPECT_TRUE(sends_right(pages.at() + 100, 2 * kPage));
  EXPECT_EQ(registrations - before, 1U);
}

TEST_F(OpenMpi, NoEntryIsStaleAfterARawCall) {
  if (!has_kernel_source()) GTEST_SKIP() << "only the kernel source sees raw calls";
  for (int round = 0; round < 500; ++round) {
    ASSERT_TRUE(sends_right(pages.at(), 4 * kPage)) << "round " << round;
    const size_t first = static_cast<size_t>(round) % 4;
    raw_munmap(pages.at(first), (4 - first) * kPage);
    map_again(pages.at(first), (4 - first) * kPage);
  }
}

TEST_F(OpenMpi, TheEntriesBesideALostOneStay) {
  for (const size_t page : {0U, 1U, 2U}) EXPECT_TRUE(sends_right(pages.at(page), kPage));
  if (!has_kernel_source()) GTEST_SKIP() << "only the kernel source sees raw calls";
  raw_munmap(pages.at(1), kPage);
  map_again(pages.at(1), kPage);
  const size_t before = registrations;
  for (const size_t page : {0U, 1U, 2U}) EXPECT_TRUE(sends_right(pages.at(page), kPage));
  EXPECT_EQ(registrations - before, 1U);
}

// Open MPI ends a job that releases memory under an entry in use.
TEST_F(OpenMpi, AnEntryInUseIsDroppedWithoutEndingTheJob) {
  if (!has_kernel_source()) GTEST_SKIP() << "only the kernel source sees raw calls";
  Entry* const held = look_up(pages.at(), kPage);
  raw_munmap(pages.at(), kPage);
  map_again(pages.at(), kPage);
  EXPECT_TRUE(sends_right(pages.at(), kPage));
  EXPECT_EQ(cache->rcache_deregister(cache, held), OPAL_SUCCESS);
}

}  // namespace
}  // namespace pinwatch::test
