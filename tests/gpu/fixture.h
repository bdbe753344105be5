// GPU memory of each kind for the conformance tests. Each test has a process of its own, and leaves
// what it allocated to the exit.
#pragma once

#include <gtest/gtest.h>

#include "tests/gpu/driver.h"
#include "tests/gpu/fake/controls.h"
#include "tests/support/memory.h"

namespace pinwatch::test::cuda {

inline constexpr size_t kBlock = 2 * kMiB;  // the granularity of cuMemCreate
inline constexpr uint64_t kNoBuffer = 0;

// The kernel `store` writes 42 to its argument. The module also has a variable, `table`.
inline constexpr const char* kModule = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .global .align 4 .b8 table[4194304];
.visible .entry store(.param .u64 target) {
  .reg .u64 to;
  ld.param.u64 to, [target];
  st.u32 [to], 42;
  ret;
})";

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "needs NVIDIA's driver and a GPU";
    use_primary_context();
  }
};

#define SKIP_ON_THE_FAKE(why) \
  if (fake_cuda::controls() != nullptr) GTEST_SKIP() << "needs the real driver: the fake " why

inline bool device_has(DeviceAttribute name) {
  return get<int>("cuDeviceGetAttribute", name, 0) != 0;
}

// Zero if the driver does not know the address.
inline uint64_t attribute(Address address, PointerAttribute name) {
  uint64_t value = 0;
  return call("cuPointerGetAttribute", &value, name, address) == kSuccess ? value : 0;
}

inline uint64_t buffer_id(Address address) { return attribute(address, kBufferId); }

inline Address allocate(size_t bytes = kBlock) { return get("cuMemAlloc_v2", bytes); }

inline Address allocate_from_pool(size_t bytes = kBlock) {
  const Address address = get("cuMemAllocAsync", bytes, 0);
  run("cuCtxSynchronize");
  return address;
}

inline Address reserve(size_t bytes) { return get("cuMemAddressReserve", bytes, 0, 0, 0); }

inline Handle create(size_t bytes = kBlock) {
  const AllocationProperties properties;
  return get("cuMemCreate", bytes, &properties, 0);
}

inline Address map_at(Address address, Handle memory, size_t bytes = kBlock) {
  const ReadWriteAccess access;
  run("cuMemMap", address, bytes, 0, memory, 0);
  run("cuMemSetAccess", address, bytes, &access, 1);
  return address;
}

// One buffer of several mappings, as PyTorch's expandable segments are.
inline Address map_blocks(size_t count) {
  const Address address = reserve(count * kBlock);
  for (size_t block = 0; block < count; ++block) map_at(address + block * kBlock, create());
  return address;
}

inline void write_word(Address address, uint32_t word) {
  run("cuMemcpyHtoD_v2", address, &word, sizeof word);
  run("cuCtxSynchronize");
}

inline uint32_t read_word(Address address) {
  return get<uint32_t>("cuMemcpyDtoH_v2", address, sizeof(uint32_t));
}

// Returns a graph that can be launched.
template <class Record>
Handle capture(Handle stream, Record record) {
  Handle graph = 0;
  run("cuStreamBeginCapture_v2", stream, 0);
  record();
  run("cuStreamEndCapture", stream, &graph);
  return get("cuGraphInstantiateWithFlags", graph, 0);
}

inline void launch(Handle graph, Handle stream) {
  run("cuGraphLaunch", graph, stream);
  run("cuCtxSynchronize");
}

inline size_t free_bytes() {
  size_t total = 0;
  return get("cuMemGetInfo_v2", &total);
}

}  // namespace pinwatch::test::cuda
