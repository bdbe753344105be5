// The functions of the fake libcuda.so.1. They do what the conformance tests say of the real one.
#include <cstdio>
#include <string_view>

#include "tests/gpu/fake/gpu.h"

namespace pinwatch::test::fake_cuda {
namespace {

using enum cuda::Status;

constexpr Handle kDefaultPool = 3;
constexpr int kRelaxedCapture = 2;

thread_local std::vector<Handle> context_stack;
thread_local int capture_mode = 0;

Handle current() { return context_stack.empty() ? 0 : context_stack.back(); }
int current_device() { return gpu().contexts.at(current()).device; }
bool is_active(Handle context) {
  return gpu().contexts.contains(context) && gpu().contexts.at(context).active;
}

// A body that returns nothing has succeeded.
template <class Body>
int enter(Body body) {
  ++calls;
  if (gpu().initialised_in != getpid()) return kNotInitialized;
  const std::lock_guard guard(gpu().mutex);
  if constexpr (std::is_void_v<decltype(body())>) {
    return body(), kSuccess;
  } else {
    return body();
  }
}

template <class Body>
int in_context(Body body) {
  const int result = enter([] { return is_active(current()) ? kSuccess : kInvalidContext; });
  return result != kSuccess ? result : enter(body);
}

// For the calls that spoil a capture, unless the thread has said that it knows better.
template <class Body>
int outside_capture(Body body) {
  const int result = enter([] {
    if (!gpu().capture || capture_mode == kRelaxedCapture) return kSuccess;
    gpu().capture.reset();
    return kCaptureUnsupported;
  });
  return result != kSuccess ? result : in_context(body);
}

template <class Body>
int losing(Body body) {
  if (fake_cuda_controls.before_loss != nullptr) fake_cuda_controls.before_loss();
  const int result = enter(body);
  if (fake_cuda_controls.before_return != nullptr) fake_cuda_controls.before_return();
  return result;
}

cuda::Status allocate(Address* address, size_t bytes, Buffer::Kind kind, Handle owner = 0) {
  if (bytes == 0) return kInvalidValue;
  SharedBlock block;
  const auto reusable = std::ranges::find(gpu().in_pools, round_up(bytes, kGranule), &Block::bytes);
  if (kind == Buffer::kPool && reusable != gpu().in_pools.end()) {
    block = *reusable;
    gpu().in_pools.erase(reusable);
  } else if (kind < Buffer::kManaged && !(block = gpu().new_block(bytes, current_device()))) {
    return kOutOfMemory;
  }
  *address = gpu().reserve(bytes);
  if (!block) block = std::make_shared<Block>(Range::clamped(*address, round_up(bytes, kGranule)));
  block->rdma_capable = kind == Buffer::kPlain || kind == Buffer::kGlobal;
  gpu().add(Range::clamped(*address, bytes), kind, block, kind == Buffer::kPool ? 0 : current(),
            owner);
  return kSuccess;
}

// A small one goes behind another of its context, if that block has room.
cuda::Status allocate_plain(Address* address, size_t bytes) {
  for (const auto& [start, other] : gpu().buffers) {
    const Range room = Range::clamped(round_up(other.range.end, 512), bytes);
    const auto next = gpu().buffers.upper_bound(start);
    if (bytes != 0 && bytes <= kGranule / 2 && other.kind == Buffer::kPlain &&
        other.context == current() && room.end <= other.block_start + kGranule &&
        (next == gpu().buffers.end() || next->first >= room.end)) {
      *address = gpu().add(room, Buffer::kPlain, other.block, current()).range.start;
      return kSuccess;
    }
  }
  return allocate(address, bytes, Buffer::kPlain);
}

cuda::Status free_one_of(Address address, std::initializer_list<Buffer::Kind> kinds) {
  const auto found = gpu().buffers.find(address);
  if (found == gpu().buffers.end() || std::ranges::count(kinds, found->second.kind) == 0) {
    return kInvalidValue;
  }
  return gpu().remove(address), kSuccess;
}

cuda::Status free_in_stream(Address address) {
  const auto later = [address] { gpu().remove(address); };
  if (gpu().capture) return gpu().capture->emplace_back(later), kSuccess;
  const Buffer* const buffer = gpu().find(address);
  if (buffer == nullptr || buffer->kind != Buffer::kPlain) {
    return free_one_of(address, {Buffer::kPool, Buffer::kGraph});
  }
  return gpu().queued.emplace_back(later), kSuccess;
}

void add_allocation_node(Address address, size_t bytes) {
  gpu().capture->emplace_back([=, device = current_device()] {
    if (gpu().in_graphs.empty()) gpu().in_graphs.push_back(gpu().new_block(bytes, device));
    gpu().add(Range::clamped(address, bytes), Buffer::kGraph, gpu().in_graphs.back(), 0,
              kDefaultPool);
    gpu().in_graphs.pop_back();
  });
}

void end_context(Handle context) {
  gpu().remove_if([&](const Buffer& buffer) { return buffer.context == context; });
  gpu().contexts.at(context).active = false;
  gpu().contexts.at(context).flags = 0;
}

int destroy_context(Handle context) {
  return losing([&] {
    end_context(context);
    if (current() == context) context_stack.pop_back();
  });
}

Handle primary(int device) { return static_cast<Handle>(device) + 1; }

int reset_primary(int device) {
  return losing([&] { end_context(primary(device)); });
}

int release_primary(int device) {
  return losing([&] {
    if (--gpu().contexts.at(primary(device)).references == 0) end_context(primary(device));
  });
}

int load(Handle* module) {
  return in_context([&] {
    Address table = 0;
    return allocate(&table, 4 * kMiB, Buffer::kGlobal, *module = ++gpu().last_number);
  });
}

int get_global(Address* address, Handle module) {
  return enter([&] {
    for (const auto& [start, buffer] : gpu().buffers) {
      if (buffer.owner == module) *address = start;
    }
  });
}

int unload(Handle module) {
  return losing(
      [&] { gpu().remove_if([&](const Buffer& buffer) { return buffer.owner == module; }); });
}

void get_attribute(void* into, int name, const Buffer* buffer) {
  const auto give = [&](auto value) { std::memcpy(into, &value, sizeof(value)); };
  const bool is_wide = name == cuda::kContext || name == cuda::kBufferId ||
                       name == cuda::kRangeStart || name == cuda::kRangeSize || name >= cuda::kPool;
  if (buffer == nullptr) return is_wide ? give(uint64_t{0}) : give(0U);
  const auto& [reservation, reserved_bytes] = *--gpu().reserved.upper_bound(buffer->range.start);
  const bool is_mapped = buffer->kind == Buffer::kMapped;
  switch (name) {
    case cuda::kContext:
      return give(buffer->context);
    case cuda::kMemoryType:
      return give(static_cast<unsigned>(buffer->kind == Buffer::kHost ? cuda::kHostMemory
                                                                      : cuda::kDeviceMemory));
    case cuda::kSyncMemops:
      return give(static_cast<unsigned>(buffer->sync_memops));
    case cuda::kBufferId:
      return give(buffer->id);
    case cuda::kIsManaged:
      return give(static_cast<unsigned>(buffer->kind == Buffer::kManaged));
    case cuda::kDeviceOrdinal:
      return give(buffer->block->device);
    case cuda::kIsLegacyIpcCapable:
      return give(static_cast<unsigned>(buffer->kind == Buffer::kPlain));
    case cuda::kHandleTypes:
      return give(0U);
    case cuda::kRangeStart:
      return give(is_mapped ? reservation : buffer->range.start);
    case cuda::kRangeSize:
      return give(is_mapped ? reserved_bytes : buffer->range.size());
    case cuda::kIsRdmaCapable:
      return give(static_cast<unsigned>(buffer->block->rdma_capable));
    case cuda::kPool:
      return give(buffer->kind == Buffer::kPool || buffer->kind == Buffer::kGraph ? buffer->owner
                                                                                  : 0);
    case cuda::kMappingSize:
      return give(buffer->block->bytes);
    case cuda::kMappingStart:
      return give(buffer->block_start);
    default:
      return give(buffer->block->id);
  }
}

struct Shareable {
  int process;
  int file;
  uint64_t id;
  size_t bytes;
};

int look_up(std::string_view name, void** function, int version, uint64_t flags);

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuInit(unsigned /*flags*/) {
  const std::lock_guard guard(gpu().mutex);
  if (gpu().initialised_in != 0) {
    return gpu().initialised_in == getpid() ? kSuccess : kNotInitialized;
  }
  constexpr size_t kBytes = 16 * kTotalBytes;
  const char* const start =
      map(nullptr, kBytes + kGranule, kAnonymous | MAP_NORESERVE, -1, PROT_NONE);
  gpu().addresses = Range::clamped(round_up(address_of(start), kGranule), kBytes);
  gpu().initialised_in = getpid();
  return kSuccess;
}
int cuDriverGetVersion(int* version) { return *version = 13000, kSuccess; }
// cudart stops here, since the tables are not documented.
int cuGetExportTable(void** /*table*/, const void* /*name*/) { return kNotSupported; }
int cuGetProcAddress(const char* name, void** function, int version, uint64_t flags) {
  return look_up(name, function, version, flags);
}
int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                        int* status) {
  const int result = look_up(name, function, version, flags);
  if (status != nullptr) *status = result == kSuccess ? 0 : 1;
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int name, int /*device*/) {
  return enter([&] { *value = name == cuda::kHasDmaBuf && fake_cuda_controls.has_dmabuf ? 1 : 0; });
}
int cuDeviceGetName(char* name, int room, int /*device*/) {
  return enter([&] { std::snprintf(name, static_cast<size_t>(room), "fake GPU"); });
}
int cuDeviceGetCount(int* count) {
  return enter([&] { *count = 2; });
}
int cuMemGetInfo_v2(size_t* free_bytes, size_t* total) {
  return enter([&] { *free_bytes = gpu().free_bytes(), *total = kTotalBytes; });
}

// Contexts.

int cuDevicePrimaryCtxRetain(Handle* context, int device) {
  return enter([&] {
    Context& known = gpu().contexts.at(*context = primary(device));
    known.active = true;
    ++known.references;
  });
}
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return enter([&] { *flags = 0, *active = is_active(primary(device)) ? 1 : 0; });
}
int cuDevicePrimaryCtxReset(int device) { return reset_primary(device); }
int cuDevicePrimaryCtxReset_v2(int device) { return reset_primary(device); }
int cuDevicePrimaryCtxRelease(int device) { return release_primary(device); }
int cuDevicePrimaryCtxRelease_v2(int device) { return release_primary(device); }
int cuCtxCreate_v2(Handle* context, unsigned /*flags*/, int device) {
  return enter([&] {
    gpu().contexts[*context = ++gpu().last_number] = {device};
    context_stack.push_back(*context);
  });
}
int cuCtxDestroy_v2(Handle context) { return destroy_context(context); }
int cuCtxDetach(Handle context) { return destroy_context(context); }
int cuCtxSetCurrent(Handle context) {
  return enter([&] { context_stack = {context}; });
}
int cuCtxGetCurrent(Handle* context) {
  return enter([&] { *context = current(); });
}
int cuCtxPushCurrent_v2(Handle context) {
  return enter([&] { context_stack.push_back(context); });
}
int cuCtxPopCurrent_v2(Handle* context) {
  return enter([&] { *context = current(), context_stack.pop_back(); });
}
int cuCtxGetDevice(int* device) {
  return in_context([&] { *device = current_device(); });
}
int cuCtxGetFlags(unsigned* flags) {
  return in_context([&] { *flags = gpu().contexts.at(current()).flags; });
}
int cuCtxSetFlags(unsigned flags) {
  return outside_capture([&] { gpu().contexts.at(current()).flags = flags; });
}
int cuCtxSynchronize() {
  return in_context([] {
    for (const auto& step : std::exchange(gpu().queued, {})) step();
    gpu().in_pools.clear();
  });
}

// Allocations.

int cuMemAlloc_v2(Address* address, size_t bytes) {
  return in_context([&] { return allocate_plain(address, bytes); });
}
int cuMemAllocPitch_v2(Address* address, size_t* pitch, size_t width, size_t height,
                       unsigned /*element*/) {
  return in_context(
      [&] { return allocate_plain(address, (*pitch = round_up(width, 512)) * height); });
}
int cuMemAllocManaged(Address* address, size_t bytes, unsigned /*flags*/) {
  return in_context([&] { return allocate(address, bytes, Buffer::kManaged); });
}
int cuMemAllocHost_v2(Address* address, size_t bytes) {
  return in_context([&] { return allocate(address, bytes, Buffer::kHost); });
}
int cuMemFree_v2(Address address) {
  return losing([&] {
    return free_one_of(address, {Buffer::kPlain, Buffer::kPool, Buffer::kGraph, Buffer::kManaged});
  });
}
int cuMemFreeHost(Address address) {
  return losing([&] { return free_one_of(address, {Buffer::kHost}); });
}

// Pools and graphs.

int cuMemPoolCreate(Handle* pool, const void* /*properties*/) {
  return enter([&] { *pool = ++gpu().last_number; });
}
int cuMemAllocFromPoolAsync(Address* address, size_t bytes, Handle pool, Handle /*stream*/) {
  return in_context([&] {
    if (!gpu().capture) return allocate(address, bytes, Buffer::kPool, pool);
    return add_allocation_node(*address = gpu().reserve(bytes), bytes), kSuccess;
  });
}
int cuMemAllocAsync(Address* address, size_t bytes, Handle stream) {
  return cuMemAllocFromPoolAsync(address, bytes, kDefaultPool, stream);
}
int cuMemFreeAsync(Address address, Handle /*stream*/) {
  return losing([&] { return free_in_stream(address); });
}
int cuMemFreeAsync_ptsz(Address address, Handle /*stream*/) {
  return losing([&] { return free_in_stream(address); });
}
int cuMemPoolTrimTo(Handle /*pool*/, size_t /*bytes*/) {
  return losing([] { gpu().in_pools.clear(); });
}
int cuMemPoolDestroy(Handle /*pool*/) {
  return losing([] { gpu().in_pools.clear(); });
}
int cuStreamCreate(Handle* stream, unsigned /*flags*/) {
  return enter([&] { *stream = ++gpu().last_number; });
}
int cuStreamBeginCapture_v2(Handle /*stream*/, int /*mode*/) {
  return enter([] { gpu().capture.emplace(); });
}
int cuStreamEndCapture(Handle /*stream*/, Handle* graph) {
  return enter([&] {
    const std::optional<Work> work = std::exchange(gpu().capture, {});
    if (work) gpu().graphs[*graph = ++gpu().last_number] = *work;
    return work ? kSuccess : kCaptureUnsupported;
  });
}
int cuThreadExchangeStreamCaptureMode(int* mode) {
  return enter([&] { std::swap(*mode, capture_mode); });
}
int cuGraphInstantiateWithFlags(Handle* executable, Handle graph, uint64_t /*flags*/) {
  return *executable = graph, kSuccess;
}
int cuGraphLaunch(Handle graph, Handle /*stream*/) {
  return enter([&] {
    for (const auto& step : gpu().graphs.at(graph)) step();
  });
}
int cuDeviceGraphMemTrim(int /*device*/) {
  return losing([] { gpu().in_graphs.clear(); });
}
int cuDeviceGetGraphMemAttribute(int /*device*/, int /*name*/, uint64_t* bytes) {
  return enter([&] {
    *bytes = 0;
    for (const SharedBlock& block : gpu().in_graphs) *bytes += block->bytes;
    for (const auto& [start, buffer] : gpu().buffers) {
      if (buffer.kind == Buffer::kGraph) *bytes += buffer.block->bytes;
    }
  });
}

// Mapped memory.

int cuMemAddressReserve(Address* address, size_t bytes, size_t /*alignment*/, Address /*hint*/,
                        uint64_t /*flags*/) {
  return enter([&] { *address = gpu().reserve(bytes); });
}
int cuMemAddressFree(Address address, size_t /*bytes*/) {
  return enter([&] {
    return gpu().find(address) == nullptr && gpu().reserved.erase(address) != 0 ? kSuccess
                                                                                : kInvalidValue;
  });
}
int cuMemCreate(Handle* memory, size_t bytes, const cuda::AllocationProperties* properties,
                uint64_t /*flags*/) {
  return enter([&] {
    const SharedBlock block = gpu().new_block(bytes, properties->location[1]);
    if (!block) return kOutOfMemory;
    block->rdma_capable = properties->rdma_capable != 0;
    gpu().handles[*memory = ++gpu().last_number] = block;
    return kSuccess;
  });
}
int cuMemRelease(Handle memory) {
  return enter([&] { gpu().handles.erase(memory); });
}
int cuMemRetainAllocationHandle(Handle* memory, Address address) {
  return enter([&] {
    const Buffer* const buffer = gpu().find(address);
    if (buffer == nullptr || buffer->kind != Buffer::kMapped) return kInvalidValue;
    gpu().handles[*memory = ++gpu().last_number] = buffer->block;
    return kSuccess;
  });
}
int cuMemMap(Address address, size_t bytes, size_t /*offset*/, Handle memory, uint64_t /*flags*/) {
  return enter([&] {
    if (gpu().find(address) != nullptr) return kInvalidValue;
    gpu().add(Range::clamped(address, bytes), Buffer::kMapped, gpu().handles.at(memory), 0);
    return kSuccess;
  });
}
int cuMemSetAccess(Address /*address*/, size_t /*bytes*/, const void* /*access*/,
                   size_t /*count*/) {
  return kSuccess;
}
int cuMemUnmap(Address address, size_t bytes) {
  return losing([&] {
    const Range range = Range::clamped(address, bytes);
    const Buffer* const last = gpu().find(range.end - 1);
    if (!gpu().buffers.contains(address) || last == nullptr || last->kind != Buffer::kMapped ||
        last->range.end != range.end) {
      return kInvalidValue;
    }
    gpu().remove_if([&](const Buffer& buffer) { return range.contains(buffer.range); });
    return kSuccess;
  });
}

// Modules, of which each has one variable.

int cuModuleLoadData(Handle* module, const void* /*image*/) { return load(module); }
int cuLibraryLoadData(Handle* library, const void* /*image*/) { return load(library); }
int cuModuleGetGlobal_v2(Address* address, size_t* /*bytes*/, Handle module) {
  return get_global(address, module);
}
int cuLibraryGetGlobal(Address* address, size_t* /*bytes*/, Handle library) {
  return get_global(address, library);
}
int cuModuleUnload(Handle module) { return unload(module); }
int cuLibraryUnload(Handle library) { return unload(library); }

// Other processes' memory.

int cuIpcGetMemHandle(cuda::IpcHandle* handle, Address address) {
  return enter([&] {
    const Buffer& buffer = gpu().buffers.at(address);
    const Shareable facts{getpid(), buffer.block->file.get(), buffer.id, buffer.block->bytes};
    *handle = {};
    std::memcpy(handle->data(), &facts, sizeof(facts));
  });
}
int cuIpcOpenMemHandle_v2(Address* address, cuda::IpcHandle handle, unsigned /*flags*/) {
  return in_context([&] {
    Shareable facts{};
    std::memcpy(&facts, handle.data(), sizeof(facts));
    const std::string path =
        "/proc/" + std::to_string(facts.process) + "/fd/" + std::to_string(facts.file);
    Descriptor file = Descriptor::open(path.c_str(), O_RDWR);
    if (!file.valid()) return kInvalidValue;
    *address = gpu().reserve(facts.bytes);
    gpu().add(Range::clamped(*address, facts.bytes), Buffer::kImported,
              std::make_shared<Block>(facts.bytes, std::move(file)), current());
    return kSuccess;
  });
}
int cuIpcCloseMemHandle(Address address) {
  return losing([&] { return free_one_of(address, {Buffer::kImported}); });
}

// Addresses and their contents.

int cuPointerGetAttribute(void* value, int name, Address address) {
  ++questions;
  return enter([&] {
    const Buffer* const buffer = gpu().find(address);
    return buffer != nullptr ? (get_attribute(value, name, buffer), kSuccess) : kInvalidValue;
  });
}
int cuPointerGetAttributes(unsigned count, const int* names, void** values, Address address) {
  ++questions;
  return enter([&] {
    for (unsigned index = 0; index < count; ++index) {
      get_attribute(values[index], names[index], gpu().find(address));
    }
  });
}
int cuPointerSetAttribute(const unsigned* value, int /*name*/, Address address) {
  return outside_capture([&] {
    Buffer* const buffer = gpu().find(address);
    if (buffer == nullptr) return kInvalidValue;
    return buffer->kind == Buffer::kMapped ? kNotSupported
                                           : (buffer->sync_memops = *value != 0, kSuccess);
  });
}
int cuMemGetAddressRange_v2(Address* start, size_t* bytes, Address address) {
  return in_context([&] {
    const Buffer* const buffer = gpu().find(address);
    return buffer != nullptr
               ? (*start = buffer->range.start, *bytes = buffer->range.size(), kSuccess)
               : kInvalidValue;
  });
}
int cuMemcpyHtoD_v2(Address to, const void* from, size_t bytes) {
  return in_context([&] {
    const Buffer* const buffer = gpu().find(to);
    if (buffer == nullptr || to + bytes > buffer->range.end) return kInvalidValue;
    return std::memcpy(buffer->block->view + (to - buffer->block_start), from, bytes), kSuccess;
  });
}
int cuMemcpyDtoH_v2(void* to, Address from, size_t bytes) {
  return in_context([&] {
    const Buffer* const buffer = gpu().find(from);
    if (buffer == nullptr || from + bytes > buffer->range.end) return kInvalidValue;
    return std::memcpy(to, buffer->block->view + (from - buffer->block_start), bytes), kSuccess;
  });
}
int cuMemGetHandleForAddressRange(int* descriptor, Address address, size_t bytes, int /*type*/,
                                  uint64_t /*flags*/) {
  return outside_capture([&] {
    if (!fake_cuda_controls.has_dmabuf) return kNotSupported;
    const Buffer* const first = gpu().find(address);
    std::optional<Pin> held = gpu().hold(Range::clamped(address, bytes));
    if ((address | bytes) % kPage != 0 || first == nullptr || first->kind >= Buffer::kManaged ||
        !held || (held->parts.size() > 1 && first->kind != Buffer::kMapped)) {
      return kInvalidValue;
    }
    if (gpu().dmabufs.size() % 64 == 63) gpu().free_bytes();
    *descriptor = memfd_create("fake dma-buf", MFD_CLOEXEC);
    must(sys::call(SYS_ftruncate, *descriptor, bytes) == 0, "making a dma-buf");
    gpu().dmabufs[inode_of(*descriptor)] = std::move(*held);
    return kSuccess;
  });
}

}  // extern "C"
#pragma GCC visibility pop

namespace {

int look_up(std::string_view name, void** function, int version, uint64_t flags) {
  const auto is = [&](std::string_view known, auto* candidate) {
    if (name == known) *function = reinterpret_cast<void*>(candidate);
  };
  *function = nullptr;
  is("cuInit", cuInit);
  is("cuDriverGetVersion", cuDriverGetVersion);
  is("cuGetExportTable", cuGetExportTable);
  is("cuGetProcAddress", cuGetProcAddress);
  if (version >= 12000) is("cuGetProcAddress", cuGetProcAddress_v2);
  is("cuMemFree", cuMemFree_v2);
  is("cuMemFreeAsync", flags == cuda::kPerThreadStream ? cuMemFreeAsync_ptsz : cuMemFreeAsync);
  is("cuMemFreeHost", cuMemFreeHost);
  is("cuMemUnmap", cuMemUnmap);
  is("cuIpcCloseMemHandle", cuIpcCloseMemHandle);
  is("cuCtxDestroy", cuCtxDestroy_v2);
  is("cuCtxDetach", cuCtxDetach);
  is("cuDevicePrimaryCtxReset",
     version < 11000 ? cuDevicePrimaryCtxReset : cuDevicePrimaryCtxReset_v2);
  is("cuDevicePrimaryCtxRelease",
     version < 11000 ? cuDevicePrimaryCtxRelease : cuDevicePrimaryCtxRelease_v2);
  is("cuModuleUnload", cuModuleUnload);
  is("cuLibraryUnload", cuLibraryUnload);
  is("cuMemPoolTrimTo", cuMemPoolTrimTo);
  is("cuMemPoolDestroy", cuMemPoolDestroy);
  is("cuDeviceGraphMemTrim", cuDeviceGraphMemTrim);
  is("cuMemGetHandleForAddressRange", cuMemGetHandleForAddressRange);
  return *function != nullptr ? kSuccess : kNotFound;
}

}  // namespace
}  // namespace pinwatch::test::fake_cuda
