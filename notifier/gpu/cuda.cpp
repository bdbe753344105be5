// NVIDIA's driver. tools/selftest/gpu/ and tests/gpu/ check each fact that this file relies on.
#include <array>
#include <atomic>

#include "base/loader/search_order.h"
#include "base/scoped.h"
#include "notifier/gpu/driver.h"

namespace pinwatch::notifier::driver {
namespace {

using enum GpuFunction::Effect;

// cuMemRelease and cuMemAddressFree are not here, since neither ends a mapping.
constexpr auto kIntercepted = std::to_array<GpuFunction>({
    {"cuMemFree", kFrees},
    {"cuMemFreeAsync", kFreesLater},
    {"cuIpcCloseMemHandle", kCloses},
    {"cuMemUnmap", kUnmaps},
    {"cuMemFreeHost", kFreesHost},
    {"cuCtxCreate", kCreatesContext},
    {"cuCtxDestroy", kEndsContext},
    {"cuCtxDetach", kEndsContext},
    {"cuGreenCtxDestroy", kEndsContext},
    {"cuDevicePrimaryCtxReset", kEndsContext},
    {"cuDevicePrimaryCtxRetain", kRetainsContext},
    {"cuDevicePrimaryCtxRelease", kReleasesContext},
    {"cuModuleUnload", kMayFreeAny},
    {"cuLibraryUnload", kMayFreeAny},
    {"cuMemPoolTrimTo", kMayFreeAny},
    {"cuMemPoolDestroy", kMayFreeAny},
    {"cuDeviceGraphMemTrim", kMayFreeAny},
    {"cuDestroyExternalMemory", kMayFreeAny},
    {"cuGraphicsUnmapResources", kMayFreeAny},
    {"cuGraphicsUnregisterResource", kMayFreeAny},
    {"cuGLUnmapBufferObject", kMayFreeAny},
    {"cuGLUnmapBufferObjectAsync", kMayFreeAny},
    {"cuGLUnregisterBufferObject", kMayFreeAny},
    {"cuEGLStreamConsumerReleaseFrame", kMayFreeAny},
    {"cuMulticastUnbind", kMayFreeAny},
    {"cuGetProcAddress", kLooksUp},
    {"cuMemGetHandleForAddressRange", kExports},
});

constexpr auto kCalled = std::to_array<std::string_view>(
    {"cuPointerGetAttribute", "cuPointerGetAttributes", "cuPointerSetAttribute",
     "cuMemGetHandleForAddressRange", "cuDeviceGetAttribute", "cuDeviceGetCount", "cuCtxGetCurrent",
     "cuCtxGetDevice", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuCtxGetFlags",
     "cuCtxSetFlags", "cuDevicePrimaryCtxGetState", "cuDevicePrimaryCtxRetain",
     "cuDevicePrimaryCtxRelease_v2", "cuThreadExchangeStreamCaptureMode"});

// The values that the driver's ABI gives these names.
enum Attribute : int {
  kContext = 1,
  kMemoryType = 2,
  kSyncMemops = 6,
  kBufferId = 7,
  kIsManaged = 8,
  kDevice = 9,
  kIsPlain = 10,  // it is "legacy IPC capable", as only the memory of cuMemAlloc is
  kRangeStart = 11,
  kRangeSize = 12,
  kHandleTypes = 14,
  kPool = 17,
  kMappingSize = 18,
  kMappingStart = 19,
  kBlockId = 20,
};
constexpr int kInvalidValue = 1;
constexpr int kNotInitialised = 3;
constexpr int kNotSupported = 801;
constexpr uint64_t kDeviceMemory = 2;
constexpr unsigned kContextSyncMemops = 0x80;
constexpr int kDeviceHasDmaBuf = 124;
constexpr int kDmaBufHandle = 1;
constexpr int kRelaxedCapture = 2;

constinit std::array<std::atomic<void*>, kCalled.size()> functions{};  // open() pairs with call()

// A name from that list. Any other does not compile.
struct Called {
  consteval Called(const char* name) {  // NOLINT(google-explicit-constructor)
    while (kCalled.at(index) != name) ++index;
  }
  size_t index = 0;
};

// An older driver lacks some of the functions.
template <class... Arguments>
int call(Called which, Arguments... arguments) {
  auto* function = reinterpret_cast<int (*)(Arguments...)>(functions[which.index].load());
  return function != nullptr ? function(arguments...) : kNotSupported;
}

// Unlike the call for one attribute, this one is fast on host memory. It gives zeroes there.
template <size_t kCount>
bool ask(uintptr_t address, std::array<Attribute, kCount> names,
         std::array<uint64_t, kCount>& values) {
  values = {};
  std::array<void*, kCount> places{};
  for (size_t index = 0; index < kCount; ++index) places[index] = &values[index];
  return call("cuPointerGetAttributes", unsigned{kCount}, names.data(), places.data(), address) ==
         0;
}

// For the attributes that the other call is not documented to have. Zero after an error.
uint64_t ask(uintptr_t address, Attribute name) {
  uint64_t value = 0;
  return call("cuPointerGetAttribute", &value, name, address) == 0 ? value : 0;
}

// CUDA does not promise that a buffer id changes when other memory is mapped at its address. So the
// id of the physical block counts too, except for plain allocations, which keep theirs.
std::optional<uint64_t> identity_of(uintptr_t address, uint64_t buffer_id, bool is_plain) {
  if (buffer_id == 0 || is_plain) return buffer_id;
  uint64_t block = 0;
  const int result = call("cuPointerGetAttribute", &block, kBlockId, address);
  if (result == kInvalidValue || result == kNotSupported) return buffer_id;
  return result == 0 ? std::optional(buffer_id ^ block * 0x9e3779b97f4a7c15) : std::nullopt;
}

// The buffer's own context, or else the calling thread's if that is of the same GPU, or zero.
uint64_t context_for(const GpuBuffer& buffer) {
  uint64_t context = buffer.context;
  if (int current = -1;
      context == 0 && call("cuCtxGetDevice", &current) == 0 && current == buffer.device) {
    call("cuCtxGetCurrent", &context);
  }
  return context;
}

// Makes a context current, and lets the thread call the driver while a stream is being captured.
// Zero stands for the primary context of the GPU. It never creates that, which would take hundreds
// of MiB.
class InContext : Immovable {
 public:
  InContext(uint64_t context, int device) : device_(device) {
    call("cuThreadExchangeStreamCaptureMode", &capture_mode_);
    if (context == 0 && has_primary_context(device)) {
      retained_ = call("cuDevicePrimaryCtxRetain", &context, device_) == 0;
    }
    pushed_ = context != 0 && call("cuCtxPushCurrent_v2", context) == 0;
  }

  ~InContext() {
    if (uint64_t context = 0; pushed_) call("cuCtxPopCurrent_v2", &context);
    if (retained_) call("cuDevicePrimaryCtxRelease_v2", device_);
    call("cuThreadExchangeStreamCaptureMode", &capture_mode_);
  }

  // The flags that it should have, if it lacks the one that orders copies.
  [[nodiscard]] std::optional<unsigned> wanted_flags() const {
    unsigned flags = 0;
    if (!pushed_ || call("cuCtxGetFlags", &flags) != 0 || (flags & kContextSyncMemops) != 0) {
      return {};
    }
    return flags | kContextSyncMemops;
  }

  void order_copies() const {
    if (const std::optional<unsigned> flags = wanted_flags()) call("cuCtxSetFlags", *flags);
  }

 private:
  int device_;
  int capture_mode_ = kRelaxedCapture;
  bool retained_ = false;
  bool pushed_ = false;
};

}  // namespace

bool is_called(std::string_view file_name) { return file_name.starts_with("libcuda.so"); }

// A suffix such as _v2 or _ptsz selects a version or a default stream.
const GpuFunction* function_named(std::string_view symbol) {
  if (!symbol.starts_with("cu")) return nullptr;
  symbol = {symbol.data(), std::min(symbol.find('_'), symbol.size())};
  const auto* found = std::ranges::find_if(
      kIntercepted, [&](const GpuFunction& function) { return symbol == function.name; });
  return found != kIntercepted.end() ? found : nullptr;
}

void open(const LoadedObject& object) {
  for (size_t index = 0; index < kCalled.size(); ++index) {
    functions[index].store(object.definition(kCalled[index]));
  }
}

const char* device_folders() { return "/sys/bus/pci/drivers/nvidia/*:*"; }

bool is_in_use() {
  void* context = nullptr;
  return call("cuCtxGetCurrent", &context) != kNotInitialised;
}

bool is_gpu_memory(uintptr_t address) {
  auto* const function = reinterpret_cast<int (*)(uint64_t*, Attribute, uintptr_t)>(
      search_order::definition_for(nullptr, "cuPointerGetAttribute"));
  uint64_t type = 0;
  return function != nullptr && function(&type, kMemoryType, address) == 0 && type == kDeviceMemory;
}

std::optional<GpuBuffer> find(uintptr_t address) {
  std::array<uint64_t, 10> values{};
  if (!ask(address,
           {kBufferId, kMemoryType, kIsManaged, kDevice, kIsPlain, kPool, kRangeStart, kRangeSize,
            kContext, kSyncMemops},
           values)) {
    return std::nullopt;
  }
  const auto [id, type, is_managed, device, is_plain, pool, start, size, context, is_ordered] =
      values;
  GpuBuffer buffer{.range = Range::clamped(start, size),
                   .identity = identity_of(address, id, is_plain != 0).value_or(0),
                   .device = static_cast<int>(device),
                   .context = context,
                   .has_ordered_copies = is_ordered != 0};
  if (type == kDeviceMemory) buffer.kind = PINWATCH_MEMORY_CUDA;
  if (is_managed != 0) buffer.kind = PINWATCH_MEMORY_CUDA_MANAGED;
  buffer.shared = pool != 0 && ask(address, kHandleTypes) != 0;  // it may be another process's
  // The range of mapped memory is its whole reservation.
  if (buffer.kind == PINWATCH_MEMORY_CUDA && is_plain == 0 && pool == 0) {
    buffer.shared = true;
    buffer.range = buffer.range.intersection(
        Range::clamped(ask(address, kMappingStart), ask(address, kMappingSize)));
  }
  if (buffer.identity == 0 || !buffer.range.contains(Range::clamped(address, 1))) {
    return std::nullopt;
  }
  return buffer;
}

std::optional<uint64_t> identity_at(uintptr_t address) {
  std::array<uint64_t, 2> values{};
  if (!ask(address, {kBufferId, kIsPlain}, values)) return std::nullopt;
  return identity_of(address, values[0], values[1] != 0);
}

Ordered order_copies(const GpuBuffer& buffer) {
  if (buffer.has_ordered_copies) return Ordered::kByBuffer;
  const InContext context(context_for(buffer), buffer.device);
  const unsigned on = 1;
  if (call("cuPointerSetAttribute", &on, kSyncMemops, buffer.range.start) != kNotSupported) {
    return Ordered::kByBuffer;
  }
  return context.wanted_flags() ? Ordered::kNo : Ordered::kByContext;
}

void order_copies_in(uint64_t context) {
  if (context != 0) InContext(context, 0).order_copies();
}

void order_copies_in_all_contexts() {
  uint64_t current = 0;
  if (call("cuCtxGetCurrent", &current) != 0) return;
  order_copies_in(current);
  int devices = 0;
  call("cuDeviceGetCount", &devices);
  for (int device = 0; device < devices; ++device) InContext(0, device).order_copies();
}

bool has_primary_context(int device) {
  unsigned flags = 0;
  int active = 0;
  return call("cuDevicePrimaryCtxGetState", device, &flags, &active) == 0 && active != 0;
}

// An export from a pool of managed memory crashes the driver.
Descriptor export_dmabuf(const GpuBuffer& first, Range pages) {
  int is_supported = 0;
  call("cuDeviceGetAttribute", &is_supported, kDeviceHasDmaBuf, first.device);
  if (is_supported == 0 || first.kind != PINWATCH_MEMORY_CUDA) return Descriptor();
  const InContext context(context_for(first), first.device);
  int descriptor = -1;
  const int result = call("cuMemGetHandleForAddressRange", &descriptor, pages.start, pages.size(),
                          kDmaBufHandle, uint64_t{0});
  return Descriptor(result == 0 ? descriptor : -1);
}

}  // namespace pinwatch::notifier::driver
