// The cache's C interface.
#include <pinwatch/pinwatch.h>

#include <cerrno>
#include <new>

#include "base/sized_struct.h"
#include "cache/cache.h"

using namespace pinwatch;         // NOLINT(google-build-using-namespace)
using namespace pinwatch::cache;  // NOLINT(google-build-using-namespace)

// In the child of a fork, all but the last part is zero. A hit then finds empty tables.
struct pinwatch_cache {
  alignas(Cache) std::array<std::byte, sizeof(Cache)> storage;
  std::atomic<bool> running;  // pairs with the store in run()
  Lock<LockRank::kStartUp> starting;

  // The handle is aligned to a page, so this lies at the start of one, whatever their size.
  static constexpr size_t kWiped = round_up(sizeof(Cache) + 64, kLargestPageSize);
  std::array<std::byte, kWiped - sizeof(Cache) - sizeof(uint64_t)> padding;
  struct Inherited {
    Setup setup;
  } inherited;

  Cache& get() { return *std::launder(reinterpret_cast<Cache*>(storage.data())); }
  int run();
};

static_assert(offsetof(pinwatch_cache, inherited) == pinwatch_cache::kWiped);

int pinwatch_cache::run() {
  if (const int error = notifier::start()) return error;
  const std::lock_guard guard(starting);
  if (running.load()) return 0;
  prepare_barrier();
  new (storage.data()) Cache(inherited.setup);
  if (!worker::add(get())) {
    get().abandon();
    return -EAGAIN;
  }
  notifier::use_worker();
  if (inherited.setup.shares_budget) pin_budget::limit.store(inherited.setup.max_pinned_bytes);
  running.store(true);
  return 0;
}

namespace {

// A child may go on with the caller's own backend. It starts empty.
int check(pinwatch_cache* cache) {
  if (cache == nullptr) return -EINVAL;
  if (cache->running.load()) return 0;
  return cache->inherited.setup.close_backend != nullptr ? -ESTALE : cache->run();
}

template <class UseBackend>
int open(const pinwatch_cache_options* options, pinwatch_cache** cache, UseBackend use_backend) {
  if (cache == nullptr) return -EINVAL;
  *cache = nullptr;
  Setup setup;
  if (const int error = setup.read_options(options)) return error;
  if (const int error = use_backend(setup)) return error;
  // Zeroed pages are a handle that is not running.
  auto* opened = static_cast<pinwatch_cache*>(
      map_private(sizeof(pinwatch_cache), sizeof(pinwatch_cache) - pinwatch_cache::kWiped));
  int error = -ENOMEM;
  if (opened != nullptr) {
    opened->inherited.setup = setup;
    error = opened->run();
  }
  if (error == 0) {
    *cache = opened;
    return 0;
  }
  if (setup.close_backend != nullptr) setup.close_backend(setup.backend.context);
  if (opened != nullptr) unmap_private(opened, sizeof(pinwatch_cache));
  return error;
}

[[gnu::noinline]] int acquire_slowly(pinwatch_cache* cache, const void* address, size_t length,
                                     uint32_t access, pinwatch_lease* lease,
                                     const pinwatch_acquire_options* theirs) {
  constexpr uint64_t kOpposites = PINWATCH_LOOKUP_ONLY | PINWATCH_BYPASS_CACHE;
  if (lease == nullptr) return -EINVAL;
  *lease = {};
  pinwatch_acquire_options options;
  if (const int error = copy_in(theirs, sizeof(options), options)) return error;
  const std::optional<Range> bytes = Range::checked(address, length);
  if (!bytes || (access & ~rights::kKnown) != 0 ||
      (options.flags & ~uint64_t{PINWATCH_PREFETCH}) >= kOpposites) {
    return -EINVAL;
  }
  if (const int error = check(cache)) return error;
  return cache->get().acquire(
      {*bytes, access, rights::with_implied(access), options.flags, options.argument}, *lease);
}

[[gnu::noinline]] int acquire_in_any_slot(pinwatch_cache* cache, const void* address, size_t length,
                                          uint32_t access, pinwatch_lease* lease,
                                          const pinwatch_acquire_options* options) {
  if (cache != nullptr && lease != nullptr &&
      cache->get().try_any_slot(address_of(address), length, access, *lease)) {
    return 0;
  }
  return acquire_slowly(cache, address, length, access, lease, options);
}

[[gnu::always_inline]] inline int acquire(pinwatch_cache* cache, const void* address, size_t length,
                                          uint32_t access, pinwatch_lease* lease,
                                          const pinwatch_acquire_options* options) {
  // Neither is null if they have a bit in common, as nearly all pairs of pointers do.
  if ((address_of(cache) & address_of(lease)) != 0 &&
      cache->get().try_next_slot(address_of(address), length, access, *lease)) [[likely]] {
    return 0;
  }
  return acquire_in_any_slot(cache, address, length, access, lease, options);
}

[[gnu::noinline]] void release_counted(pinwatch_lease& lease) {
  auto* region =
      static_cast<Region*>(const_cast<pinwatch_region*>(std::exchange(lease, {}).region));
  // A region that was inherited through fork is all zero.
  if (region != nullptr && region->cache() != nullptr) region->cache()->release_counted(*region);
}

}  // namespace

int ClientInterface::of(pinwatch_cache* handle, ClientInterface*& found) {
  const int error = check(handle);
  if (error == 0) found = &handle->get();
  return error;
}

extern "C" {

PINWATCH_EXPORT int pinwatch_features() {
  if (const int error = notifier::start()) return error;
  prepare_barrier();
  return notifier::features() | (has_membarrier() ? PINWATCH_HAS_MEMBARRIER : 0);
}

PINWATCH_EXPORT int pinwatch_cache_open(const pinwatch_backend* backend,
                                        const pinwatch_cache_options* options,
                                        pinwatch_cache** cache) {
  return open(options, cache, [&](Setup& setup) { return setup.read_backend(backend); });
}

PINWATCH_EXPORT int pinwatch_cache_open_verbs(ibv_pd* pd, const pinwatch_cache_options* options,
                                              pinwatch_cache** cache) {
  return open(options, cache, [&](Setup& setup) { return use_verbs(pd, setup); });
}

PINWATCH_EXPORT int pinwatch_cache_open_io_uring(int ring_fd, const pinwatch_cache_options* options,
                                                 pinwatch_cache** cache) {
  return open(options, cache, [&](Setup& setup) { return use_io_uring(ring_fd, setup); });
}

PINWATCH_EXPORT int pinwatch_cache_close(pinwatch_cache* cache) {
  if (cache == nullptr) return -EINVAL;
  if (cache->running.load()) {
    if (cache->get().clients.load() != 0) return -EBUSY;
    if (const int error = cache->get().close()) return error;
    const Setup& setup = cache->inherited.setup;
    if (setup.close_backend != nullptr) setup.close_backend(setup.backend.context);
  }
  unmap_private(cache, sizeof(pinwatch_cache));
  return 0;
}

PINWATCH_EXPORT int pinwatch_acquire(pinwatch_cache* cache, const void* address, size_t length,
                                     uint32_t access, pinwatch_lease* lease) {
  return acquire(cache, address, length, access, lease, nullptr);
}

PINWATCH_EXPORT int pinwatch_acquire_ex(pinwatch_cache* cache, const void* address, size_t length,
                                        uint32_t access, const pinwatch_acquire_options* options,
                                        pinwatch_lease* lease) {
  const bool may_hit = options == nullptr || (options->size == sizeof(*options) &&
                                              options->flags <= PINWATCH_LOOKUP_ONLY);
  return may_hit ? acquire(cache, address, length, access, lease, options)
                 : acquire_slowly(cache, address, length, access, lease, options);
}

PINWATCH_EXPORT void(pinwatch_release)(pinwatch_lease* lease) {
  if (lease == nullptr) return;
  auto* slot = pointer_to<Slot>(lease->opaque[0]);
  if (slot == nullptr) [[unlikely]] {
    return release_counted(*lease);
  }
  *lease = {};
  slot->release();
}

PINWATCH_EXPORT void pinwatch_released_slot(uintptr_t slot) {
  pointer_to<Slot>(slot)->wake_worker();
}

PINWATCH_EXPORT int pinwatch_invalidate(pinwatch_cache* cache, const void* address, size_t length) {
  const std::optional<Range> bytes = Range::checked(address, length);
  if (!bytes) return -EINVAL;
  if (const int error = check(cache)) return error;
  notifier::request_invalidation(*bytes);
  return 0;
}

PINWATCH_EXPORT int pinwatch_fence(pinwatch_cache* cache) {
  const int error = check(cache);
  return error != 0 ? error : cache->get().fence();
}

PINWATCH_EXPORT int pinwatch_flush(pinwatch_cache* cache) {
  const int error = check(cache);
  return error != 0 ? error : cache->get().flush();
}

PINWATCH_EXPORT int pinwatch_cache_stats(pinwatch_cache* cache, pinwatch_stats* stats) {
  const int error = check(cache);
  return error != 0
             ? error
             : copy_out(cache->get().stats(), offsetof(pinwatch_stats, repeated_keys), stats);
}

}  // extern "C"
