// What the notifier needs of a GPU's driver. cuda.cpp defines it for NVIDIA's.
//
// No driver reports that memory has gone. So that file names the functions that free memory,
// for the hooks to intercept, and says which buffer is at an address now.
#pragma once

#include <pinwatch/pinwatch.h>

#include <optional>
#include <string_view>

#include "base/linux/descriptor.h"
#include "base/loader/loaded_object.h"
#include "base/range.h"

namespace pinwatch::notifier {

// An allocation, or one mapping of a reserved range. It is lost only as a whole.
struct GpuBuffer {
  Range range;
  uint64_t identity = 0;  // no other buffer of the process ever has it
  pinwatch_memory kind = PINWATCH_MEMORY_HOST;
  int device = 0;
  uint64_t context = 0;  // that owns it, if one does
  bool shared = false;   // its memory can outlive it, at another address or in another process
  bool has_ordered_copies = false;
};

// A function of the driver. It takes up to six integers or pointers, and returns 0 for success.
struct GpuFunction {
  enum class Effect : uint8_t {
    kFrees,       // (address)
    kFreesLater,  // (address), once a stream gets there
    kCloses,      // (address) of another process's memory, which stays
    kUnmaps,      // (address, length)
    kFreesHost,   // (address) of pinned host memory
    kMayFreeAny,
    kCreatesContext,   // (place for it)
    kEndsContext,      // which may free any, too
    kRetainsContext,   // (place for it, device), of the GPU's primary one
    kReleasesContext,  // (device), which ends it if that was the last reference
    kLooksUp,          // (name, place for a function)
    kExports,          // (place for a dma-buf, address, length)
  };

  const char* name;
  Effect effect;
};

// find() and the functions after it call the driver, and so must not be called under a cache's or
// the registry's lock.
namespace driver {

// Whether a loaded object of this file name is the driver.
bool is_called(std::string_view file_name);
// Null unless the symbol, in any of its versions, is one to intercept.
const GpuFunction* function_named(std::string_view symbol);

// Finds the functions that we call, and calls none yet. Several threads may call it.
void open(const LoadedObject& driver);

// The folders in sysfs of the GPUs' PCI devices, as a pattern for glob.
const char* device_folders();

// Whether the program has begun to use the driver, and so has looked its functions up.
bool is_in_use();
// It needs no open(), and loads no driver.
bool is_gpu_memory(uintptr_t address);
// Also finds the driver's host memory, which has PINWATCH_MEMORY_HOST.
std::optional<GpuBuffer> find(uintptr_t address);
// Zero if no buffer is there. Nothing if the driver does not answer.
std::optional<uint64_t> identity_at(uintptr_t address);
Descriptor export_dmabuf(const GpuBuffer& first, Range pages);

// Makes the driver's synchronous copies to the buffer complete before they return, so that a card
// sees them. Mapped memory takes that from a context, which this only looks at.
enum class Ordered : uint8_t { kByBuffer, kByContext, kNo };
Ordered order_copies(const GpuBuffer& buffer);
// These do it for a context, and for each one that can be found. They take the context's lock for
// writing. That can deadlock with the launch of a kernel, so no miss may call them.
void order_copies_in(uint64_t context);
void order_copies_in_all_contexts();
bool has_primary_context(int device);

}  // namespace driver

}  // namespace pinwatch::notifier
