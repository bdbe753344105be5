// What the driver offers for registering GPU memory with a card. No test exports a dma-buf from a
// pool of managed memory, which is reported to crash the driver.

#include <sys/stat.h>

#include "tests/gpu/fixture.h"

namespace pinwatch::test::cuda {
namespace {

using RdmaCapable = Gpu;

TEST_F(RdmaCapable, MappedMemoryIsOnlyIfItsCreatorAsked) {
  const AllocationProperties plain{.rdma_capable = 0};
  EXPECT_EQ(
      attribute(map_at(reserve(kBlock), get("cuMemCreate", kBlock, &plain, 0)), kIsRdmaCapable), 0);
  EXPECT_EQ(attribute(map_blocks(1), kIsRdmaCapable), 1);
  EXPECT_EQ(attribute(allocate(), kIsRdmaCapable), 1);
}

TEST_F(RdmaCapable, TheDefaultPoolIsNot) {
  EXPECT_EQ(attribute(allocate_from_pool(), kIsRdmaCapable), 0);
}

class DmaBuf : public Gpu {
 protected:
  void SetUp() override {
    Gpu::SetUp();
    if (!IsSkipped() && !device_has(kHasDmaBuf)) GTEST_SKIP() << "the driver exports no dma-buf";
  }

  int export_range(Address address, size_t bytes) {
    return call("cuMemGetHandleForAddressRange", &descriptor_, address, bytes, 1, 0);
  }
  size_t exported_bytes() const { return static_cast<size_t>(lseek(descriptor_, 0, SEEK_END)); }

  int descriptor_ = -1;
};

TEST_F(DmaBuf, NeedsWholeHostPages) {
  const Address address = allocate();
  EXPECT_EQ(export_range(address + 256, kPage), kInvalidValue);
  EXPECT_EQ(export_range(address, kPage + 256), kInvalidValue);
  ASSERT_EQ(export_range(address + kPage, kPage), kSuccess);
  EXPECT_EQ(exported_bytes(), kPage);
}

TEST_F(DmaBuf, MayNotSpanPlainAllocations) {
  const Address first = allocate();
  ASSERT_EQ(allocate(), first + kBlock);
  EXPECT_EQ(export_range(first, 2 * kBlock), kInvalidValue);
}

TEST_F(DmaBuf, DoesNotSpoilACaptureInTheRelaxedMode) {
  const Address address = allocate();
  EXPECT_NO_THROW(capture(get("cuStreamCreate", 0), [&] {
    int relaxed = 2;
    run("cuThreadExchangeStreamCaptureMode", &relaxed);
    EXPECT_EQ(set_sync_memops(address), kSuccess);
    EXPECT_EQ(export_range(address, kBlock), kSuccess);
  }));
}

TEST_F(DmaBuf, IsRefusedForManagedMemory) {
  EXPECT_EQ(export_range(get("cuMemAllocManaged", kBlock, 1), kBlock), kInvalidValue);
}

TEST_F(DmaBuf, HoldsFreedMemoryUntilItIsClosed) {
  constexpr size_t kBytes = 256 * kMiB;
  const Address address = allocate(kBytes);
  ASSERT_EQ(export_range(address, kBytes), kSuccess);
  const size_t before = free_bytes();
  run("cuMemFree_v2", address);
  EXPECT_LT(free_bytes(), before + kBytes / 2);
  EXPECT_EQ(allocate(), address) << "the address is free again all the same";
  close(descriptor_);
  EXPECT_TRUE(eventually([&] { return free_bytes() > before + kBytes / 2; }));
}

}  // namespace
}  // namespace pinwatch::test::cuda
