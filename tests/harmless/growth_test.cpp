// A mapping that grows in place stays whole, even while another thread registers or unregisters it.
#include "base/descriptor.h"
#include "tests/support/fake_device.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

const size_t kSmall = 8 * kPage;
const size_t kGrown = 16 * kPage;

bool grow(char* start) { return mremap(start, kSmall, kGrown, 0) == start; }
bool grow_raw(char* start) {
  return sys::call(SYS_mremap, start, kSmall, kGrown, 0) == sys::word(start);
}

void grow_again(char* start) {
  munmap(start + kGrown, kPage);
  EXPECT_EQ(mremap(start, kGrown, kGrown + kPage, 0), start);
}

// The parameter says whether the mapping is of a memfd.
class GrowingMapping : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override { SKIP_WITHOUT(kBothSources); }

  // Another thread acquires the mapping, or ends its only region. Each round grows it a little
  // later.
  static void race(FakeCache& cache, bool acquires, bool (*grows)(char*),
                   void (*afterwards)(char*) = nullptr) {
    const Descriptor file(memfd_create("growing", 0));
    ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(kGrown)), 0);
    for (sys::Nanos round = 0; round < 1500; ++round) {
      const Pages pages(kGrown / kPage, GetParam() ? MAP_SHARED : kAnonymous,
                        GetParam() ? file.get() : -1);
      munmap(pages.at() + kSmall, kGrown - kSmall);
      *pages.at() = 1;
      if (!acquires) cache.key(pages.at());
      std::atomic<bool> started{false};
      std::thread other([&] {
        started = true;
        acquires ? void(cache.key(pages.at())) : void(pinwatch_flush(cache));
      });
      while (!started) sched_yield();
      spin_for(round % 100 * 300);
      const bool grew = grows(pages.at());
      other.join();
      ASSERT_TRUE(grew);
      if (afterwards != nullptr) afterwards(pages.at());
      ASSERT_EQ(count_mappings_in(pages.range()), 1U) << "round " << round;
    }
  }

  FakeCache keeping{options_with(PINWATCH_CACHE_SHARED_MEMORY)};
};

TEST_P(GrowingMapping, StaysWholeWhileItIsUnregistered) { race(keeping, false, grow); }
TEST_P(GrowingMapping, StaysWholeWhileItIsUnregisteredAndTheCallIsRaw) {
  race(keeping, false, grow_raw);
}
TEST_P(GrowingMapping, StaysWholeWhileItIsRegistered) { race(keeping, true, grow); }

// A miss does not look again after it has registered, so this race can leave a boundary.
TEST_P(GrowingMapping, CanGrowAgainAfterARawCallWhileItWasRegistered) {
  race(keeping, true, grow_raw, grow_again);
}

// By default, a region of a memfd is unregistered again at its release.
TEST_P(GrowingMapping, CanGrowAgainAfterARawCallBesideAnUncachedRegion) {
  FakeCache by_default;
  race(by_default, true, grow_raw, grow_again);
}

INSTANTIATE_TEST_SUITE_P(Memory, GrowingMapping, testing::Bool(),
                         [](const auto& test) { return test.param ? "Memfd" : "Anonymous"; });

}  // namespace
}  // namespace pinwatch::test
