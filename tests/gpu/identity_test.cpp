// How the driver names the memory at an address, and each way in which that memory goes. What
// pinwatch itself relies on is in tools/selftest/gpu/assumptions.cpp.

#include "tests/gpu/fixture.h"
#include "tests/support/process.h"

namespace pinwatch::test::cuda {
namespace {

using Identity = Gpu;
using Loss = Gpu;
using Mapped = Gpu;
using Pool = Gpu;

TEST_F(Identity, SmallAllocationsShareAPageAndABlockButNotAnId) {
  const Address first = allocate(256);
  const Address second = allocate(256);
  EXPECT_EQ(first / kPage, second / kPage);
  EXPECT_EQ(attribute(first, kBlockId), attribute(second, kBlockId));
  EXPECT_NE(buffer_id(first), buffer_id(second));
}

TEST_F(Identity, AChildOfAForkIsRefusedAndDoesNotHang) {
  const Address address = allocate();
  in_child([&] { EXPECT_EQ(buffer_id(address), kNoBuffer); });
}

TEST_F(Identity, IpcHandlesDifferWhenAnAddressComesBack) {
  const Address address = allocate();
  const auto before = get<IpcHandle>("cuIpcGetMemHandle", address);
  EXPECT_EQ(get<IpcHandle>("cuIpcGetMemHandle", address), before);
  run("cuMemFree_v2", address);
  ASSERT_EQ(allocate(), address);
  EXPECT_NE(get<IpcHandle>("cuIpcGetMemHandle", address), before);
}

TEST_F(Loss, ByDetachingTheContext) {
  const Handle context = get("cuCtxCreate_v2", 0, 0);
  EXPECT_TRUE(is_lost_by(allocate(), "cuCtxDetach", context));
}

TEST_F(Loss, ByTheLastReleaseOfThePrimaryContextOnly) {
  use_primary_context();
  const Address address = allocate();
  EXPECT_FALSE(is_lost_by(address, "cuDevicePrimaryCtxRelease_v2", 0));
  EXPECT_TRUE(is_lost_by(address, "cuDevicePrimaryCtxRelease_v2", 0));
}

TEST_F(Loss, ByUnloadingALibrary) {
  const Handle library = get("cuLibraryLoadData", kModule, 0, 0, 0, 0, 0, 0);
  EXPECT_TRUE(
      is_lost_by(get("cuLibraryGetGlobal", 0, library, "table"), "cuLibraryUnload", library));
}

// Starts this test again, as the process that opens the handle.
TEST_F(Loss, ByClosingAnIpcHandle) {
  if (const char* inherited = getenv("IPC_HANDLE_FD")) {
    IpcHandle handle;
    ASSERT_EQ(pread(std::stoi(inherited), handle.data(), handle.size(), 0), handle.size());
    const Address address = get("cuIpcOpenMemHandle_v2", handle, 1);
    EXPECT_EQ(read_word(address), 7);
    EXPECT_TRUE(is_lost_by(address, "cuIpcCloseMemHandle", address));
    return;
  }
  const Address address = allocate();
  write_word(address, 7);
  const auto handle = get<IpcHandle>("cuIpcGetMemHandle", address);
  const int file = memfd_create("handle", 0);
  ASSERT_EQ(write(file, handle.data(), handle.size()), handle.size());
  const std::string again = "IPC_HANDLE_FD=" + std::to_string(file) + " /proc/" +
                            std::to_string(getpid()) + "/exe --gtest_filter=*ByClosingAnIpcHandle";
  EXPECT_EQ(system(again.c_str()), 0);
}

// The free is a node of a graph, so no call names the address when the memory goes.
TEST_F(Loss, ByTrimmingAfterAGraphHasFreed) {
  const Handle stream = get("cuStreamCreate", 0);
  Address address = 0;
  const Handle allocating =
      capture(stream, [&] { address = get("cuMemAllocAsync", 64 * kMiB, stream); });
  const Handle freeing = capture(stream, [&] { run("cuMemFreeAsync", address, stream); });
  const auto reserved_for_graphs = [] {
    uint64_t bytes = 0;
    run("cuDeviceGetGraphMemAttribute", 0, 2, &bytes);
    return bytes;
  };
  launch(allocating, stream);
  EXPECT_NE(reserved_for_graphs(), 0);
  EXPECT_EQ(attribute(address, kIsLegacyIpcCapable), 0);
  const uint64_t id = buffer_id(address);
  const uint64_t block = attribute(address, kBlockId);
  const size_t before = free_bytes();
  launch(freeing, stream);
  run("cuDeviceGraphMemTrim", 0);
  EXPECT_GE(free_bytes(), before + 64 * kMiB);
  EXPECT_EQ(reserved_for_graphs(), 0);
  launch(allocating, stream);
  EXPECT_NE(id, kNoBuffer);
  EXPECT_NE(buffer_id(address), id);
  EXPECT_NE(attribute(address, kBlockId), block);
}

TEST_F(Mapped, OtherMemoryAtTheSameAddressHasAnotherId) {
  const Address address = map_blocks(1);
  const uint64_t before = buffer_id(address);
  run("cuMemUnmap", address, kBlock);
  EXPECT_GT(buffer_id(map_at(address, create())), before);
}

TEST_F(Mapped, TheSameMemoryMappedAgainHasAnotherIdToo) {
  const Handle memory = create();
  const Address address = map_at(reserve(kBlock), memory);
  const uint64_t before = buffer_id(address);
  run("cuMemUnmap", address, kBlock);
  EXPECT_GT(buffer_id(map_at(address, memory)), before);
}

TEST_F(Mapped, TheFirstBytesIdMissesAChangeFurtherOn) {
  const Address address = map_blocks(2);
  const uint64_t first = buffer_id(address);
  const uint64_t second = buffer_id(address + kBlock);
  EXPECT_NE(first, second);
  run("cuMemUnmap", address + kBlock, kBlock);
  map_at(address + kBlock, create());
  EXPECT_EQ(buffer_id(address), first);
  EXPECT_NE(buffer_id(address + kBlock), second);
}

TEST_F(Mapped, OneUnmapMayTakeSeveralMappingsButNoPartOfOne) {
  const Address several = map_blocks(2);
  EXPECT_TRUE(is_lost_by(several + kBlock, "cuMemUnmap", several, 2 * kBlock));
  const Address one = map_at(reserve(2 * kBlock), create(2 * kBlock), 2 * kBlock);
  EXPECT_EQ(call("cuMemUnmap", one, kBlock), kInvalidValue);
}

TEST_F(Mapped, MemoryOutlivesAResetOfTheContext) {
  const Address address = map_blocks(1);
  write_word(address, 7);
  EXPECT_FALSE(is_lost_by(address, "cuDevicePrimaryCtxReset_v2", 0));
  use_primary_context();
  EXPECT_EQ(read_word(address), 7);
}

TEST_F(Pool, TheDefaultOneCannotBeShared) {
  EXPECT_EQ(attribute(allocate_from_pool(), kHandleTypes), 0);
}

TEST_F(Pool, FreedMemoryGoesBackAtASynchronisation) {
  run("cuMemFreeAsync", allocate_from_pool(64 * kMiB), 0);
  const size_t before = free_bytes();
  run("cuCtxSynchronize");
  EXPECT_GE(free_bytes(), before + 64 * kMiB);
}

TEST_F(Pool, ALiveAllocationOutlivesTrimmingAndThePool) {
  const PoolProperties properties;
  const Handle pool = get("cuMemPoolCreate", &properties);
  const Address address = get("cuMemAllocFromPoolAsync", kBlock, pool, 0);
  write_word(address, 7);
  EXPECT_FALSE(is_lost_by(address, "cuMemPoolTrimTo", pool, 0));
  EXPECT_FALSE(is_lost_by(address, "cuMemPoolDestroy", pool));
  EXPECT_EQ(read_word(address), 7);
}

TEST_F(Pool, ALiveAllocationOutlivesAResetOfTheContext) {
  EXPECT_FALSE(is_lost_by(allocate_from_pool(), "cuDevicePrimaryCtxReset_v2", 0));
}

}  // namespace
}  // namespace pinwatch::test::cuda
