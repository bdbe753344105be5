// With libibverbs' fork protection on, a child has the memory that is not registered. The suite
// turns it on by each of its switches. This program links pinwatch, and also runs under the
// preload.
#include "tests/guest/device_test.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

[[maybe_unused]] const bool kCalledForkInit =
    std::getenv("CALL_IBV_FORK_INIT") != nullptr && ibv_fork_init() == 0;

class ForkProtection : public DeviceTest {
 protected:
  static bool child_has(char* page) {
    const pid_t child = fork();
    if (child == 0) _exit(is_mapped(page) ? 0 : 1);
    int status = 0;
    return waitpid(child, &status, 0) == child && status == 0;
  }

  Pages pages{8};
};

TEST_F(ForkProtection, AChildLacksExactlyWhatTheProgramHasRegistered) {
  device->register_buffer(pages.at(), pages.bytes(), kLocal);
  EXPECT_TRUE(child_has(pages.at()));
  const auto held = device->register_buffer(pages.at(2), kPage, kLocal);
  EXPECT_FALSE(child_has(pages.at(2)));
  EXPECT_TRUE(child_has(pages.at(1)));
  EXPECT_TRUE(child_has(pages.at(3)));
}

TEST_F(ForkProtection, AChildHasWhatACacheKeepsAndTheParentsRegionStaysRight) {
  // Linux 6.1 never merges the pieces that fork protection makes of an untouched mapping.
  *pages.at() = 1;
  pinwatch_cache* cache = nullptr;
  ASSERT_EQ(pinwatch_cache_open_verbs(device->domain(), nullptr, &cache), 0);
  Lease held(cache, pages.at(2), kPage, kLocal);  // or the fork would deregister it
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(
        arrives(*device, pages.at(2), kPage, Lease(cache, pages.at(2), kPage, kLocal)->lkey));
    EXPECT_TRUE(child_has(pages.at(2)));
    EXPECT_EQ(count_mappings_in(pages.range()), 1U);
  }
  EXPECT_EQ(stats_of(cache).hits, 2U);
  held.release();
  EXPECT_EQ(pinwatch_cache_close(cache), 0);
}

}  // namespace
}  // namespace pinwatch::test
