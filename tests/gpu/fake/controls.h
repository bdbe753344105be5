// What the fake libcuda.so.1 has beyond NVIDIA's functions: a card's view of GPU memory, and
// switches.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

namespace pinwatch::test::fake_cuda {

struct Pin;  // holds the memory that a range had when it was made

struct Controls {
  bool has_dmabuf = true;
  bool has_peer_memory = true;
  bool keeps_buffer_ids = false;  // of mapped memory, when other memory is mapped in its place
  bool keeps_all_buffer_ids = false;
  size_t bar_bytes = SIZE_MAX;  // the most that may be pinned
  // At the start and the end of a call that frees memory. No lock is held.
  void (*before_loss)() = nullptr;
  void (*before_return)() = nullptr;

  // As the peer-memory module and a dma-buf's importer do. Null, with errno set, for a failure.
  Pin* (*pin)(uint64_t address, size_t length);
  Pin* (*attach)(int dmabuf, uint64_t offset, size_t length);
  void (*unpin)(Pin* pin);
  void (*read)(const Pin* pin, size_t offset, void* into, size_t length);
  bool (*has)(uint64_t address);  // device memory there

  uint64_t (*calls_of_this_thread)();
  uint64_t (*questions_of_this_thread)();  // the calls that ask about a pointer
};

// Null unless the process has loaded the fake.
inline Controls* controls() {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return driver != nullptr ? static_cast<Controls*>(dlsym(driver, "fake_cuda_controls")) : nullptr;
}

}  // namespace pinwatch::test::fake_cuda
