// The memory regions of an unmodified libibverbs program. Errors are negative errno values.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "base/function_ref.h"

namespace pinwatch::preload {

struct MemoryRequest {
  ibv_pd* domain = nullptr;
  void* address = nullptr;
  size_t length = 0;
  uint64_t iova = 0;
  unsigned access = 0;
  bool is_dmabuf = false;
  bool has_address = true;  // false for a dma-buf of unknown memory, whose `address` is its iova
};

// The commonest calls, which take no lock, leave errno alone and reach no point of cancellation.
// Where they do not apply, the next two decide.
ibv_mr* register_from_cache(const MemoryRequest& request);
bool deregister_to_cache(ibv_mr* region);

int register_memory(const MemoryRequest& request, ibv_mr*& region);
// For a call whose region is never cached. `make` calls the library, and leaves its error in errno.
int register_with(const MemoryRequest& request, FunctionRef<ibv_mr*()> make, ibv_mr*& region);
int deregister_memory(ibv_mr* region);
void unimport_memory(ibv_mr* region);

// Returns and sets errno as ibv_rereg_mr does.
int reregister_memory(ibv_mr* region, int flags, const MemoryRequest& changes);

// Whether the caller is inside register_memory() or deregister_memory(), as a signal handler can
// be. That call still needs its domain and its device, so they are left to the process's exit.
bool has_interrupted_a_call();

// Before the domain or the device goes, deregisters what is only cached.
int close_domain(ibv_pd* domain);
void close_device(ibv_context* device);
// devx.cpp. DEVX's user memory ends with its device too.
void end_user_memory_of(const ibv_context& device);

}  // namespace pinwatch::preload
