#include "tools/selftest/gpu/assumptions.h"

#include <future>
#include <set>

#include "base/linux/descriptor.h"
#include "tools/selftest/gpu/memory.h"

// The report quotes the condition, since its reader is whoever corrects pinwatch.
#define ASSUME(condition) assume(condition, #condition)

namespace pinwatch::selftest::cuda {
namespace {

void assume(bool holds, const char* condition) {
  if (!holds) throw std::runtime_error(std::string("this does not hold: ") + condition);
}

template <class Work>
void on_new_thread(Work work) {
  std::async(std::launch::async, work).get();
}

// Through the call for several attributes.
uint64_t listed_attribute(Address address, int name) {
  uint64_t value = 0;
  void* into = &value;
  run("cuPointerGetAttributes", 1, &name, &into, address);
  return value;
}

// The size of the dma-buf, which is closed again.
size_t exported_bytes(Address address, size_t bytes) {
  if (!device_has(kHasDmaBuf)) throw CannotRun("the driver exports no dma-buf");
  const Descriptor dmabuf(get<int>("cuMemGetHandleForAddressRange", address, bytes, 1, 0));
  return static_cast<size_t>(lseek(dmabuf.get(), 0, SEEK_END));
}

void a_buffer_id_is_never_used_again() {
  std::set<uint64_t> ids{kNoBuffer};
  for (int round = 0; round < 1000; ++round) {
    const Address address = allocate();
    ASSUME(ids.insert(buffer_id(address)).second);
    run("cuMemFree_v2", address);
  }
}

void every_byte_gives_its_allocations_id_and_bounds() {
  const Address start = allocate(3 * kBlock);
  const Address last = start + 3 * kBlock - 1;
  ASSUME(buffer_id(start) != kNoBuffer);
  ASSUME(buffer_id(last) == buffer_id(start));
  ASSUME(attribute(last, kRangeStart) == start);
  ASSUME(attribute(last, kRangeSize) == 3 * kBlock);
}

void a_thread_without_a_context_may_ask() {
  const Address address = allocate();
  const uint64_t id = buffer_id(address);
  on_new_thread([&] { ASSUME(id != kNoBuffer && buffer_id(address) == id); });
}

void host_memory_is_an_error_for_one_attribute_and_zero_for_several() {
  const Pages pages(1);
  uint64_t type = 0;
  ASSUME(call("cuPointerGetAttribute", &type, kMemoryType, pages.at()) == kInvalidValue);
  const int name = kMemoryType;
  uint32_t listed = 7;
  void* into = &listed;
  run("cuPointerGetAttributes", 1, &name, &into, pages.at());
  ASSUME(listed == kUnknownMemory);
}

void one_call_tells_the_kinds_of_memory_apart() {
  const Address plain = allocate();
  const Address pooled = allocate_from_pool();
  const Address mapped = map_blocks(1);
  for (const Address address : {plain, pooled, mapped}) {
    ASSUME((listed_attribute(address, kIsLegacyIpcCapable) != 0) == (address == plain));
    ASSUME((listed_attribute(address, kPool) != 0) == (address == pooled));
    ASSUME(listed_attribute(address, kMemoryType) == kDeviceMemory);
    ASSUME(listed_attribute(address, kBufferId) == buffer_id(address));
    ASSUME(listed_attribute(address + 1, kRangeStart) == address);
    ASSUME(listed_attribute(address + 1, kRangeSize) == kBlock);
    ASSUME(listed_attribute(address, kDeviceOrdinal) == static_cast<uint64_t>(ordinal));
  }
  run("cuMemFree_v2", plain);
  ASSUME(listed_attribute(plain, kBufferId) == kNoBuffer);
}

void every_byte_of_mapped_or_pooled_memory_gives_one_block_id() {
  for (const Address address : {map_blocks(1), allocate_from_pool()}) {
    ASSUME(attribute(address, kBlockId) != 0);
    ASSUME(attribute(address + kBlock - 1, kBlockId) == attribute(address, kBlockId));
  }
}

void managed_memory_claims_to_be_device_memory() {
  const Address managed = get("cuMemAllocManaged", kBlock, 1);
  ASSUME(attribute(managed, kMemoryType) == kDeviceMemory);
  ASSUME(attribute(managed, kIsManaged) == 1);
  ASSUME(attribute(managed, kIsRdmaCapable) == 0);
  ASSUME(attribute(allocate(), kIsManaged) == 0);
}

void a_free_ends_the_id() {
  const Address address = allocate();
  ASSUME(is_lost_by(address, "cuMemFree_v2", address));
}

void an_asynchronous_free_ends_the_id() {
  const Address address = allocate();
  run("cuMemFreeAsync", address, 0);
  run("cuCtxSynchronize");
  ASSUME(buffer_id(address) == kNoBuffer);
}

void a_free_of_host_memory_ends_the_id() {
  const Address address = get("cuMemAllocHost_v2", kBlock);
  ASSUME(attribute(address, kMemoryType) == kHostMemory);
  ASSUME(is_lost_by(address, "cuMemFreeHost", address));
}

void the_end_of_a_context_ends_the_id() {
  const Handle context = get("cuCtxCreate_v2", 0, ordinal);
  ASSUME(is_lost_by(allocate(), "cuCtxDestroy_v2", context));
}

void a_reset_ends_the_id_and_ids_go_on() {
  const Address address = allocate();
  const uint64_t before = buffer_id(address);
  ASSUME(is_lost_by(address, "cuDevicePrimaryCtxReset_v2", ordinal));
  use_primary_context();
  ASSUME(buffer_id(allocate()) > before);
}

void unloading_a_module_ends_the_id() {
  const Handle module = get("cuModuleLoadData", kModule);
  const Address address = get("cuModuleGetGlobal_v2", 0, module, "table");
  ASSUME(is_lost_by(address, "cuModuleUnload", module));
}

void mapped_memory_outlives_its_handle_and_goes_with_the_unmap() {
  const Handle memory = create();
  const Address address = map_at(reserve(kBlock), memory);
  write_word(address, 7);
  ASSUME(!is_lost_by(address, "cuMemRelease", memory));
  ASSUME(read_word(address) == 7);
  ASSUME(is_lost_by(address, "cuMemUnmap", address, kBlock));
}

void a_mapping_has_its_own_bounds_inside_the_reservation() {
  const Address address = map_blocks(3);
  const Address inside = address + kBlock + 1;
  size_t bytes = 0;
  ASSUME(get("cuMemGetAddressRange_v2", &bytes, inside) == address + kBlock);
  ASSUME(bytes == kBlock);
  ASSUME(attribute(inside, kMappingStart) == address + kBlock);
  ASSUME(attribute(inside, kMappingSize) == kBlock);
  ASSUME(attribute(inside, kRangeStart) == address);
  ASSUME(attribute(inside, kRangeSize) == 3 * kBlock);
}

// So an alias can stand in for a card's view of a stale registration.
void an_alias_keeps_the_old_memory() {
  const Address address = map_blocks(1);
  const Address alias = map_at(reserve(kBlock), get("cuMemRetainAllocationHandle", address));
  write_word(address, 7);
  run("cuMemUnmap", address, kBlock);
  write_word(map_at(address, create()), 8);
  ASSUME(read_word(alias) == 7);
}

void a_pools_address_comes_back_with_another_id_at_once() {
  const Address address = allocate_from_pool();
  const uint64_t before = buffer_id(address);
  ASSUME(attribute(address, kPool) != 0);
  ASSUME(is_lost_by(address, "cuMemFreeAsync", address, 0));
  if (get("cuMemAllocAsync", kBlock, 0) != address) {
    throw CannotRun("the address did not come back");
  }
  ASSUME(buffer_id(address) > before);
}

void sync_memops_is_set_for_a_whole_allocation_and_goes_with_it() {
  const Address address = allocate();
  ASSUME(attribute(address, kSyncMemops) == 0);
  ASSUME(set_sync_memops(address + kPage) == kSuccess);
  ASSUME(attribute(address, kSyncMemops) == 1);
  run("cuMemFree_v2", address);
  ASSUME(attribute(allocate(), kSyncMemops) == 0);
}

void one_call_gives_sync_memops_and_the_context() {
  const Address address = allocate();
  ASSUME(listed_attribute(address, kContext) == get("cuCtxGetCurrent"));
  ASSUME(listed_attribute(address, kSyncMemops) == 0);
  ASSUME(set_sync_memops(address) == kSuccess);
  ASSUME(listed_attribute(address, kSyncMemops) == 1);
}

void sync_memops_is_set_for_memory_of_a_pool() {
  ASSUME(set_sync_memops(allocate_from_pool()) == kSuccess);
}

void sync_memops_is_a_flag_of_the_context_for_mapped_memory() {
  ASSUME(set_sync_memops(map_blocks(1)) == kNotSupported);
  run("cuCtxSetFlags", kContextSyncMemops);
  ASSUME((get<unsigned>("cuCtxGetFlags") & kContextSyncMemops) != 0);
}

void a_dmabuf_may_be_longer_than_a_small_allocation() {
  ASSUME(exported_bytes(round_down(allocate(256), kPage), kPage) == kPage);
}

void a_dmabuf_may_span_mappings() {
  ASSUME(exported_bytes(map_blocks(3), 3 * kBlock) == 3 * kBlock);
}

void a_thread_that_pushes_the_buffers_context_may_export_it() {
  const Address address = allocate();
  on_new_thread([&] {
    run("cuCtxPushCurrent_v2", attribute(address, kContext));
    ASSUME(exported_bytes(address, kBlock) == kBlock);
  });
}

#define NAMED(check) \
  { #check, check }

constexpr auto kAssumptions = std::to_array<Assumption>({
    NAMED(a_buffer_id_is_never_used_again),
    NAMED(every_byte_gives_its_allocations_id_and_bounds),
    NAMED(a_thread_without_a_context_may_ask),
    NAMED(host_memory_is_an_error_for_one_attribute_and_zero_for_several),
    NAMED(one_call_tells_the_kinds_of_memory_apart),
    NAMED(every_byte_of_mapped_or_pooled_memory_gives_one_block_id),
    NAMED(managed_memory_claims_to_be_device_memory),
    NAMED(a_free_ends_the_id),
    NAMED(an_asynchronous_free_ends_the_id),
    NAMED(a_free_of_host_memory_ends_the_id),
    NAMED(the_end_of_a_context_ends_the_id),
    NAMED(a_reset_ends_the_id_and_ids_go_on),
    NAMED(unloading_a_module_ends_the_id),
    NAMED(mapped_memory_outlives_its_handle_and_goes_with_the_unmap),
    NAMED(a_mapping_has_its_own_bounds_inside_the_reservation),
    NAMED(an_alias_keeps_the_old_memory),
    NAMED(a_pools_address_comes_back_with_another_id_at_once),
    NAMED(sync_memops_is_set_for_a_whole_allocation_and_goes_with_it),
    NAMED(one_call_gives_sync_memops_and_the_context),
    NAMED(sync_memops_is_set_for_memory_of_a_pool),
    NAMED(sync_memops_is_a_flag_of_the_context_for_mapped_memory),
    NAMED(a_dmabuf_may_be_longer_than_a_small_allocation),
    NAMED(a_dmabuf_may_span_mappings),
    NAMED(a_thread_that_pushes_the_buffers_context_may_export_it),
});

}  // namespace

std::span<const Assumption> assumptions() { return kAssumptions; }

}  // namespace pinwatch::selftest::cuda
