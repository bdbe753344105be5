// What a pinwatch_cache is, and the checks that its calls share.
#pragma once

#include <pinwatch/pinwatch.h>

#include <new>

#include "cache/cache.h"

// In the child of a fork, all but the last part is zero. A hit then finds empty tables.
struct pinwatch_cache {
  using Cache = pinwatch::cache::Cache;

  alignas(Cache) std::array<std::byte, sizeof(Cache)> storage;
  std::atomic<bool> running;  // pairs with the store in run()
  pinwatch::Lock<pinwatch::LockRank::kStartUp> starting;

  // The handle is aligned to a page, so this lies at the start of one, whatever their size.
  static constexpr size_t kWiped =
      pinwatch::round_up(sizeof(Cache) + 64, pinwatch::kLargestPageSize);
  std::array<std::byte, kWiped - sizeof(Cache) - 2 * sizeof(uint64_t)> padding;
  struct Inherited {
    pinwatch::cache::Setup setup;
    pinwatch::cache::Devices devices;
  } inherited;

  Cache& get() { return *std::launder(reinterpret_cast<Cache*>(storage.data())); }
  int run();
};

namespace pinwatch::cache {

int start_in_child(pinwatch_cache& cache);

// Returns 0 if the cache can be used, and starts it in a child.
inline int check(pinwatch_cache* cache) {
  if (cache == nullptr) return -EINVAL;
  return cache->running.load() ? 0 : start_in_child(*cache);
}

// Fills in domain 0, or leaves the device as it is for a cache with none.
using FirstDevice = FunctionRef<int(Setup&, Device&)>;
int open(const pinwatch_cache_options* options, const pinwatch_chunk_options* chunks,
         pinwatch_cache** cache, FirstDevice first);

inline constexpr uint64_t kNeverRegister = PINWATCH_LOOKUP_ONLY | PINWATCH_NO_WAIT;

int read_request(const Setup& setup, const void* address, size_t length, uint32_t access,
                 DomainSet domains, const pinwatch_acquire_options* theirs, Request& request);

inline constexpr size_t kFirstAcquireOptions = offsetof(pinwatch_acquire_options, memory);

// Whether the options have a released size, and only such flags as make no difference to a hit. The
// size is read again for the older one, so that the compiler keeps that out of the usual path.
[[gnu::always_inline]] inline bool may_hit_inline(const pinwatch_acquire_options* options,
                                                  uint64_t for_misses) {
  if (options == nullptr) return true;
  if (options->size != sizeof(*options)) [[unlikely]] {
    if (__atomic_load_n(&options->size, __ATOMIC_RELAXED) != kFirstAcquireOptions) return false;
  }
  return (options->flags & ~for_misses) == 0;
}

}  // namespace pinwatch::cache
