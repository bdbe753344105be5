// How the driver's memory looks to the CPU, and what the driver makes of a userfaultfd.

#include "base/linux/mappings.h"
#include "base/linux/nvidia.h"
#include "base/linux/userfaultfd.h"
#include "tests/gpu/fixture.h"

namespace pinwatch::test::cuda {
namespace {

using HostView = Gpu;

Mapping mapping_at(Address address) {
  Mapping mapping;
  must(MappingReader().find(address, mapping) == 0 && mapping.range.start <= address,
       "finding a mapping");
  return mapping;
}

TEST_F(HostView, DeviceMemoryIsInaccessibleAnonymousMemory) {
  for (const Address address : {allocate(), map_blocks(1), allocate_from_pool()}) {
    EXPECT_FALSE(mapping_at(address).readable);
    EXPECT_EQ(mapping_at(address).backing, Backing::kAnonymous);
  }
}

TEST_F(HostView, ManagedMemoryIsAMappingOfADevice) {
  SKIP_ON_THE_FAKE("has no device file");
  EXPECT_EQ(mapping_at(get("cuMemAllocManaged", kBlock, 1)).backing, Backing::kDevice);
}

TEST_F(HostView, PinnedHostMemoryIsSharedAnonymousMemoryThatIsMappedOverWhenFreed) {
  const Address address = get("cuMemAllocHost_v2", kBlock);
  EXPECT_EQ(mapping_at(address).backing, Backing::kSharedAnonymous);
  run("cuMemFreeHost", address);
  EXPECT_FALSE(mapping_at(address).readable);
}

TEST_F(HostView, TheCheckForHmmAgreesWithTheDriver) {
  SKIP_ON_THE_FAKE("has no kernel module");
  EXPECT_EQ(gpu_shares_page_tables(), device_has(kHasPageableAccess));
}

class WithUserfaultfd : public Gpu {
 protected:
  void SetUp() override {
    Gpu::SetUp();
    if (IsSkipped()) return;
    SKIP_ON_THE_FAKE("runs no kernels");
    if (descriptor_.get() < 0) GTEST_SKIP() << "needs userfaultfd";
  }
  // An unmap would wait for a reader.
  void TearDown() override { userfaultfd::remove(descriptor_.get(), pages_.range()); }

  void watch() { must(userfaultfd::add(descriptor_.get(), pages_.range()) == 0, "registering"); }

  static int store_from_gpu(void* target) {
    const Handle kernel = get("cuModuleGetFunction", get("cuModuleLoadData", kModule), "store");
    void* argument = &target;
    run("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, 0, &argument, 0);
    return call("cuCtxSynchronize");
  }

  Pages pages_{1024};
  Descriptor descriptor_ = userfaultfd::open();
};

TEST_F(WithUserfaultfd, HostMemoryCanBeRegisteredWithTheDriver) {
  watch();
  run("cuMemHostRegister_v2", pages_.at(), pages_.bytes(), 2);
  EXPECT_EQ(store_from_gpu(pointer_to(get("cuMemHostGetDevicePointer_v2", pages_.at(), 0))),
            kSuccess);
  EXPECT_EQ(*pages_.at(), 42);
}

TEST_F(WithUserfaultfd, AKernelFaultsOnOrdinaryMemoryThatHmmWouldServe) {
  if (!device_has(kHasPageableAccess)) GTEST_SKIP() << "needs HMM";
  const Pages unwatched(1);
  ASSERT_EQ(store_from_gpu(unwatched.at()), kSuccess);
  EXPECT_EQ(*unwatched.at(), 42);
  watch();
  EXPECT_EQ(store_from_gpu(pages_.at()), kIllegalAddress);
}

}  // namespace
}  // namespace pinwatch::test::cuda
