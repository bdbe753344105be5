// GPU memory of each kind. What is allocated here is left to the exit.
#pragma once

#include <map>

#include "tools/selftest/gpu/driver.h"
#include "tools/selftest/memory.h"

namespace pinwatch::selftest::cuda {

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

inline bool device_has(DeviceAttribute name) {
  return get<int>("cuDeviceGetAttribute", name, ordinal) != 0;
}

// Zero if the driver does not know the address.
inline uint64_t attribute(Address address, PointerAttribute name) {
  uint64_t value = 0;
  return call("cuPointerGetAttribute", &value, name, address) == kSuccess ? value : 0;
}

inline uint64_t buffer_id(Address address) { return attribute(address, kBufferId); }

// Whether the address has a buffer before the call, and none after it.
template <class... Arguments>
bool is_lost_by(Address address, const char* name, Arguments... arguments) {
  if (buffer_id(address) == kNoBuffer) {
    throw std::runtime_error("the driver gives the buffer no id");
  }
  run(name, arguments...);
  return buffer_id(address) == kNoBuffer;
}

inline int set_sync_memops(Address address) {
  const unsigned on = 1;
  return call("cuPointerSetAttribute", &on, kSyncMemops, address);
}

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

// Maps the memory of each block a second time, which keeps it as a registration would. It is for
// mappings of one block each, and gives nothing for other memory.
inline std::map<Address, Address> aliases_for(Range range) {
  std::map<Address, Address> aliases;
  for (Address block = round_down(range.start, kBlock); block < range.end; block += kBlock) {
    Handle memory = 0;
    if (call("cuMemRetainAllocationHandle", &memory, block) != kSuccess) break;
    aliases[block] = map_at(reserve(kBlock), memory);
  }
  return aliases;
}

inline std::optional<uint32_t> read_alias(const std::map<Address, Address>& aliases,
                                          Address address) {
  const auto alias = aliases.find(round_down(address, kBlock));
  if (alias == aliases.end()) return std::nullopt;
  return read_word(alias->second + address % kBlock);
}

}  // namespace pinwatch::selftest::cuda
