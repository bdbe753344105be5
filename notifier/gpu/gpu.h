// GPU memory, as the owners of watches use it. Most of these call the driver, so the caller must
// hold no cache's lock. While the GPU source is off, none does.
#pragma once

#include <optional>
#include <vector>

#include "base/export.h"
#include "base/linux/descriptor.h"
#include "notifier/gpu/driver.h"
#include "notifier/watch.h"

namespace pinwatch::notifier::gpu {

// For the process and its children, for good. It loads nothing.
void turn_on();
// The same without a call of the driver, whose constructors may not have run.
void turn_on_at_load();

// Whether some code is known to free GPU memory past the hooks. A hit does not depend on it.
bool is_bypassed();

// The smallest window on the PCI bus (BAR1) that a GPU of this machine has, as far as can be told.
size_t window_bytes();

// What the driver has said of some bytes. The functions that take it do not ask again.
struct Memory {
  pinwatch_memory kind = PINWATCH_MEMORY_HOST;
  int device = 0;
  Range buffers{};          // the whole allocations or mappings that the bytes lie in, up to a hole
  bool all_mapped = false;  // and all of one kind and one GPU
  bool shared = false;      // see GpuBuffer
  std::vector<GpuBuffer> each{};  // in the order of their addresses, up to a hole, of any kind

  explicit operator bool() const { return kind != PINWATCH_MEMORY_HOST; }
};

// The first byte decides whether it is GPU memory. Afterwards a valid watch is right for the bytes,
// as after check().
PINWATCH_EXPORT Memory find(Range bytes);

// In place of notifier::arm(), with the same errors. The range need not be whole pages, since
// several buffers can share a page.
int arm(Watch& watch, Range range, const Memory& memory);

// Asks the driver about the watched buffers in the range, and notifies the watches of those that
// have gone. Afterwards a valid watch is right for the bytes that the caller
// owns.
void check(Range range);

// Before a registration, on the thread that asks for it. See driver::order_copies().
void order_copies(const Memory& memory);
// As a cache opens. Does the same for mapped memory, in the contexts of now and in those to come.
void order_copies_in_contexts();

// The dma-buf starts at the page of the first byte. The result is not valid if the driver refuses.
Descriptor export_dmabuf(const Memory& memory, Range bytes);

// The address at which a dma-buf starts, if the program has lately exported it by an intercepted
// call, and its memory is still there.
PINWATCH_EXPORT std::optional<uintptr_t> address_of_dmabuf(int descriptor);

// For the sanitizer. It is called before an intercepted call that frees or unmaps bytes at once.
using BeforeRelease = void(Range bytes, uint32_t cause, const char* call);
PINWATCH_EXPORT void set_before_release(BeforeRelease* callback);

}  // namespace pinwatch::notifier::gpu
