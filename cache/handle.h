#pragma once

#include <cerrno>
#include <new>

#include "cache/cache.h"

// In the child of a fork, all but the last part is zero. A hit then finds empty tables.
struct pinwatch_cache {
  using Cache = pinwatch::cache::Cache;

  alignas(Cache) std::array<std::byte, sizeof(Cache)> storage;
  std::atomic<bool> running;  // pairs with the store in run()
  std::atomic<size_t> pools;  // of grants
  pinwatch::Lock starting;

  struct alignas(pinwatch::kLargestPageSize) Inherited {
    pinwatch::cache::Setup setup;
  } inherited;

  Cache& get() { return *std::launder(reinterpret_cast<Cache*>(storage.data())); }
  int run();
};

namespace pinwatch::cache {

// A child may go on with the caller's own backend. It starts empty.
inline int check(pinwatch_cache* cache) {
  if (cache == nullptr) return -EINVAL;
  if (cache->running.load()) return 0;
  return cache->inherited.setup.close_backend != nullptr ? -ESTALE : cache->run();
}

}  // namespace pinwatch::cache
