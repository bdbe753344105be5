// A plain libibverbs program under the preload: which events revoke a key, over the module.
#include "tests/guest/device_test.h"
#include "tests/module/device.h"
#include "tests/module/harmless_events.h"

namespace pinwatch::test {
namespace {

class ModuleKeys : public DeviceTest {
 protected:
  // Freeing a protection domain waits for every revocation that is due.
  ibv_wc_status write(void* address, const ibv_mr& region) {
    ibv_dealloc_pd(ibv_alloc_pd(device->domain()->context));
    return device->write_as_peer(address, region.rkey, "x");
  }
};

TEST_F(ModuleKeys, AnEventThatLosesNoPageRevokesNone) {
  for_each_harmless_event([&](Range pages, const std::function<void()>& cause) {
    const auto region = device->register_buffer(pages.pointer(), pages.size(), kRemote);
    cause();
    char* const last = pointer_to<char>(pages.end - 1);
    *last = 0;
    EXPECT_EQ(write(last, *region), IBV_WC_SUCCESS);
    EXPECT_EQ(*last, 'x');
  });
}

TEST_F(ModuleKeys, ARawCallRevokesOneOnlyOnceAllItsPagesAreGone) {
  const Pages pages(3);
  const auto region = device->register_buffer(pages.at(), pages.bytes(), kRemote);
  raw_munmap(pages.at(0), kPage);
  raw_munmap(pages.at(2), kPage);
  EXPECT_EQ(write(pages.at(1), *region), IBV_WC_SUCCESS);
  sys::call(SYS_madvise, pages.at(1), kPage, MADV_DONTNEED);
  EXPECT_EQ(write(pages.at(1), *region), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(ModuleKeys, ThatNeedsNoFurtherCallOfTheProgram) {
  const Pages pages(1);
  const auto region = device->register_buffer(pages.at(), kPage, kRemote);
  raw_munmap(pages.at(), kPage);
  EXPECT_TRUE(eventually([&] {
    return device->write_as_peer(pages.at(), region->rkey, "x") == IBV_WC_REM_ACCESS_ERR;
  }));
}

TEST_F(ModuleKeys, TheUnmapOfAnEarlierRegistrationLeavesTheNextOneAlone) {
  const Pages pages(1);
  for (int round = 0; round < 50; ++round) {
    const auto earlier = device->register_buffer(pages.at(), kPage, kRemote);
    raw_munmap(pages.at(), kPage);
    map_again(pages.at(), kPage);
    const auto next = device->register_buffer(pages.at(), kPage, kRemote);
    ASSERT_EQ(write(pages.at(), *next), IBV_WC_SUCCESS);
  }
}

}  // namespace
}  // namespace pinwatch::test
