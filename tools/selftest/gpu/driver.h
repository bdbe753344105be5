// Calls NVIDIA's CUDA driver by name, so that building needs no CUDA toolkit.
#pragma once

#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <string>
#include <type_traits>

#include "tools/selftest/cannot_run.h"

namespace pinwatch::selftest::cuda {

using Address = uint64_t;  // CUdeviceptr
using Handle = uint64_t;   // a context, a stream, a pool, a module or a physical allocation
using IpcHandle = std::array<char, 64>;

// The values that the driver's ABI gives these names.
enum Status : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidContext = 201,
  kNoCompiler = 221,  // for the PTX of a module
  kNotFound = 500,
  kIllegalAddress = 700,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
};
enum PointerAttribute : int {
  kContext = 1,
  kMemoryType = 2,
  kSyncMemops = 6,
  kBufferId = 7,
  kIsManaged = 8,
  kDeviceOrdinal = 9,
  kIsLegacyIpcCapable = 10,
  kRangeStart = 11,
  kRangeSize = 12,
  kHandleTypes = 14,
  kIsRdmaCapable = 15,
  kPool = 17,
  kMappingSize = 18,
  kMappingStart = 19,
  kBlockId = 20,
};
enum DeviceAttribute : int { kHasPageableAccess = 88, kHasDmaBuf = 124 };
enum MemoryType : uint64_t { kUnknownMemory = 0, kHostMemory = 1, kDeviceMemory = 2 };
inline constexpr unsigned kContextSyncMemops = 0x80;
inline constexpr uint64_t kPerThreadStream = 2;  // a flag of cuGetProcAddress

// The GPU that this process checks.
inline int ordinal = 0;

// Pinned memory on that GPU that a card may reach.
struct AllocationProperties {
  int type = 1;
  int handle_types = 0;
  std::array<int, 2> location{1, ordinal};
  void* windows_only = nullptr;
  uint8_t compression = 0;
  uint8_t rdma_capable = 1;
  std::array<uint8_t, 6> unused{};
};
struct ReadWriteAccess {
  std::array<int, 2> location{1, ordinal};
  int flags = 3;
};
struct PoolProperties {
  int type = 1;
  int handle_types = 0;
  std::array<int, 2> location{1, ordinal};
  std::array<uint64_t, 9> unused{};
};

inline void* driver() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return library;
}

// Integers go as whole words, so that a literal may stand for a size or a null pointer.
template <class Argument>
using Passed = std::conditional_t<std::is_integral_v<Argument> || std::is_enum_v<Argument>,
                                  uint64_t, Argument>;

template <class... Arguments>
int call_in(void* library, const char* name, Arguments... arguments) {
  void* function = dlsym(library, name);
  if (!function) throw CannotRun(std::string("the driver has no ") + name);
  return reinterpret_cast<int (*)(Passed<Arguments>...)>(function)(
      static_cast<Passed<Arguments>>(arguments)...);
}

template <class... Arguments>
int call(const char* name, Arguments... arguments) {
  return call_in(driver(), name, arguments...);
}

// For a call that is not what a check is about.
template <class... Arguments>
void run(const char* name, Arguments... arguments) {
  const int result = call(name, arguments...);
  if (result == kSuccess) return;
  if (result == kOutOfMemory) throw CannotRun(std::string(name) + " found no free memory");
  if (result == kNotSupported || result == kNoCompiler) {
    throw CannotRun(std::string(name) + " is not supported");
  }
  throw std::runtime_error(std::string(name) + " returned " + std::to_string(result));
}

// Runs a function whose first argument receives its result.
template <class Value = uint64_t, class... Arguments>
Value get(const char* name, Arguments... arguments) {
  Value value{};
  run(name, &value, arguments...);
  return value;
}

inline bool has_gpu() { return driver() != nullptr && call("cuInit", 0) == kSuccess; }

inline void use_primary_context() {
  run("cuCtxSetCurrent", get("cuDevicePrimaryCtxRetain", ordinal));
}

}  // namespace pinwatch::selftest::cuda
