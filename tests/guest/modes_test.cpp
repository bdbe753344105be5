// The preload's settings. Like preload_test.cpp it does not link pinwatch, and each suite is run
// with its variable set.
#include "tests/guest/device_test.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class Mode : public DeviceTest {
 protected:
  loopback::Owned<ibv_mr> reg(size_t page, size_t count, unsigned access) {
    return device->register_buffer(pages.at(page), count * kPage, access);
  }
  ibv_wc_status write(size_t page, uint32_t rkey) {
    return device->write_as_peer(pages.at(page), rkey, "x");
  }

  Pages pages{16};
};

using Report = Mode;

TEST_F(Report, NothingIsCachedOrRevoked) {
  EXPECT_NE(reg(0, 1, kLocal)->lkey, reg(0, 1, kLocal)->lkey);
  const auto region = reg(0, 1, kRemote);
  munmap(pages.at(), kPage);
  EXPECT_EQ(write(0, region->rkey), IBV_WC_SUCCESS);
}

using Odp = Mode;

TEST_F(Odp, APartialUnmapIsLoudWhereTheDevicePages) {
  const auto region = reg(0, 2, kRemote);
  munmap(pages.at(1), kPage);
  EXPECT_EQ(write(0, region->rkey), IBV_WC_SUCCESS);
  EXPECT_EQ(write(1, region->rkey), device->has_odp() ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS);
}

TEST_F(Odp, ALateWriteDoesNotReachTheNextOwner) {
  const auto region = reg(0, 1, kRemote);
  munmap(pages.at(), kPage);
  map_again(pages.at(), kPage);
  EXPECT_EQ(write(0, region->rkey), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Odp, UnmappedMemoryIsStillRefused) {
  munmap(pages.at(), kPage);
  EXPECT_EQ(ibv_reg_mr(device->domain(), pages.at(), kPage, kRemote), nullptr);
}

using Linger = Mode;

TEST_F(Linger, ARemoteKeyOutlivesItsRegistrationButNotItsMemory) {
  const uint32_t rkey = reg(0, 1, kRemote)->rkey;
  EXPECT_EQ(reg(0, 1, kRemote)->rkey, rkey);
  EXPECT_EQ(write(0, rkey), IBV_WC_SUCCESS);
  munmap(pages.at(), kPage);
  EXPECT_TRUE(eventually([&] { return write(0, rkey) == IBV_WC_REM_ACCESS_ERR; }));
}

TEST_F(Linger, AKeyThatIsStillHeldIsRevokedToo) {
  const auto region = reg(0, 1, kRemote);
  munmap(pages.at(), kPage);
  EXPECT_EQ(write(0, region->rkey), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Linger, AKeyIsStillRevokedAfterARefusedChange) {
  munmap(pages.at(8), kPage);
  for (const int flags : {int{IBV_REREG_MR_CHANGE_TRANSLATION}, 1 << 20}) {
    const auto region = reg(0, 1, kRemote);
    EXPECT_EQ(
        ibv_rereg_mr(region.get(), flags, nullptr, pages.at(8), kPage, 0),
        flags == IBV_REREG_MR_CHANGE_TRANSLATION ? IBV_REREG_MR_ERR_CMD : IBV_REREG_MR_ERR_INPUT);
    EXPECT_EQ(write(0, region->rkey), IBV_WC_SUCCESS);
    munmap(pages.at(), kPage);
    EXPECT_EQ(write(0, region->rkey), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(ibv_rereg_mr(region.get(), flags, nullptr, pages.at(8), kPage, 0),
              IBV_REREG_MR_ERR_INPUT);
    map_again(pages.at(), kPage);
  }
}

TEST_F(Linger, RemoteWriteStillNeedsLocalWrite) {
  EXPECT_EQ(ibv_reg_mr(device->domain(), pages.at(), kPage, int{IBV_ACCESS_REMOTE_WRITE}), nullptr);
}

using Limit = Mode;

TEST_F(Limit, OfSixteenKibibytesHolds) {
  const size_t before = status_bytes("VmPin:");
  for (size_t page = 0; page < 16; page += 2) reg(page, 1, kLocal);
  EXPECT_EQ(status_bytes("VmPin:") - before, 16 * kKiB);
}

}  // namespace
}  // namespace pinwatch::test
