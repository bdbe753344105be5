// UCX patches libc's code to see unmaps. Both it and pinwatch must go on seeing them.
#include <ucm/api/ucm.h>

#include "tests/support/fake_device.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

std::atomic<uintptr_t> wanted{0};
std::atomic<bool> ucx_saw_it{false};

void start_ucx() {
  const auto on_unmap = [](ucm_event_type_t, ucm_event_t* event, void*) {
    const Range gone =
        Range::clamped(address_of(event->vm_unmapped.address), event->vm_unmapped.size);
    if (gone.overlaps(Range::clamped(wanted, 1))) ucx_saw_it = true;
  };
  ASSERT_EQ(ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED, 0, on_unmap, nullptr), UCS_OK);
}

template <class Unmap>
void expect_both_see(const FakeCache& cache, char* buffer, Unmap unmap) {
  ASSERT_EQ(cache.key(buffer), cache.key(buffer));
  const uint64_t before = cache.stats().invalidations;
  wanted = address_of(buffer);
  ucx_saw_it = false;
  unmap();
  EXPECT_TRUE(ucx_saw_it);
  EXPECT_EQ(cache.stats().invalidations, before + 1);
}

class TwoHookers : public testing::TestWithParam<bool> {};

TEST_P(TwoHookers, BothSeeEveryUnmapAndTheBreakStaysRight) {
  if (GetParam()) start_ucx();
  const FakeCache cache;
  if (!GetParam()) start_ucx();
  const Pages pages(4);
  expect_both_see(cache, pages.at(0), [&] { munmap(pages.at(0), kPage); });
  expect_both_see(cache, pages.at(1), [&] { madvise(pages.at(1), kPage, MADV_DONTNEED); });
  expect_both_see(cache, pages.at(2), [&] { map(pages.at(2), kPage, kAnonymous | MAP_FIXED); });
  auto* block = static_cast<char*>(std::malloc(64 * kMiB));
  expect_both_see(cache, block, [&] { std::free(block); });
  auto* old_break = static_cast<char*>(sbrk(kMiB));
  expect_both_see(cache, old_break + kMiB / 2, [&] { sbrk(-static_cast<intptr_t>(kMiB)); });
  EXPECT_EQ(sbrk(0), old_break);
  EXPECT_EQ(sys::call(SYS_brk, 0), sys::word(old_break));
}

INSTANTIATE_TEST_SUITE_P(, TwoHookers, testing::Bool(), [](const auto& test) {
  return test.param ? "UcxStartsFirst" : "PinwatchStartsFirst";
});

}  // namespace
}  // namespace pinwatch::test
