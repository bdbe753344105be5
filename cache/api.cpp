// The cache's C interface, for one domain.
#include "base/sized_struct.h"
#include "cache/handle.h"

using namespace pinwatch;         // NOLINT(google-build-using-namespace)
using namespace pinwatch::cache;  // NOLINT(google-build-using-namespace)

namespace {

[[gnu::noinline]] int acquire_slowly(pinwatch_cache* cache, const void* address, size_t length,
                                     uint32_t access, pinwatch_lease* lease,
                                     const pinwatch_acquire_options* theirs) {
  if (lease == nullptr) return -EINVAL;
  *lease = {};
  if (const int error = check(cache)) return error;
  Request request;
  const int refusal =
      read_request(cache->get().setup(), address, length, access, kFirstDomain, theirs, request);
  if (refusal != 0) return refusal;
  if ((request.flags & PINWATCH_NO_WAIT) != 0) return -EINVAL;
  return cache->get().acquire(request, *lease);
}

[[gnu::noinline]] int acquire_in_any_slot(pinwatch_cache* cache, const void* address, size_t length,
                                          uint32_t access, pinwatch_lease* lease,
                                          const pinwatch_acquire_options* options) {
  if (cache != nullptr && lease != nullptr &&
      cache->get().try_any_slot(address_of(address), length, access, kFirstDomain, *lease)) {
    return 0;
  }
  return acquire_slowly(cache, address, length, access, lease, options);
}

[[gnu::always_inline]] inline int acquire(pinwatch_cache* cache, const void* address, size_t length,
                                          uint32_t access, pinwatch_lease* lease,
                                          const pinwatch_acquire_options* options) {
  const auto is_ready = [&](const Region& region) {
    return region.ready_for(address_of(address), length, access);
  };
  // Neither is null if they have a bit in common, as nearly all pairs of pointers do.
  if ((address_of(cache) & address_of(lease)) != 0 &&
      cache->get().try_next_slot(address_of(address), access, *lease, is_ready)) [[likely]] {
    return 0;
  }
  return acquire_in_any_slot(cache, address, length, access, lease, options);
}

}  // namespace

int cache::open_for_preload(ibv_pd* pd, const pinwatch_cache_options& options,
                            pinwatch_cache** cache) {
  return open(&options, nullptr, cache, [&](Setup& setup, Device& device) {
    setup.registers_as_asked = true;
    return device.use_verbs(pd, setup);
  });
}

bool cache::acquire_exclusive(pinwatch_cache* handle, Range bytes, uint32_t access,
                              bool may_register, pinwatch_lease& lease) {
  const auto is_ready = [&](const Region& region) {
    return region.ready_for(bytes.start, bytes.size(), access) && region.has_only_pages_of(bytes);
  };
  if (!handle->get().try_next_slot(bytes.start, access, lease, is_ready)) {
    Request request{.bytes = bytes,
                    .asked = access,
                    .access = rights::with_implied(access),
                    .flags = may_register ? 0 : uint64_t{PINWATCH_LOOKUP_ONLY},
                    .is_exact = true};
    if (handle->get().acquire(request, lease) != 0) return false;
  }
  if (!region_of(lease)->is_taken.exchange(true)) return true;
  release(lease);
  return false;
}

void cache::release_exclusive(pinwatch_lease& lease) {
  if (lease.region != nullptr) region_of(lease)->is_taken.store(false, std::memory_order_release);
  release(lease);
}

extern "C" {

PINWATCH_EXPORT int pinwatch_version() { return PINWATCH_VERSION; }

PINWATCH_EXPORT int pinwatch_features() {
  if (const int error = notifier::open(notifier::Hooks::kUnlessRefused)) return error;
  check_for_membarrier();
  const int features = notifier::features() | (has_membarrier() ? PINWATCH_HAS_MEMBARRIER : 0);
  notifier::close();
  return features;
}

PINWATCH_EXPORT int pinwatch_cache_open(const pinwatch_backend* backend,
                                        const pinwatch_cache_options* options,
                                        pinwatch_cache** cache) {
  return open(options, nullptr, cache,
              [&](const Setup&, Device& device) { return device.use_callbacks(backend); });
}

PINWATCH_EXPORT int pinwatch_cache_open_verbs(ibv_pd* pd, const pinwatch_cache_options* options,
                                              pinwatch_cache** cache) {
  return open(options, nullptr, cache,
              [&](const Setup& setup, Device& device) { return device.use_verbs(pd, setup); });
}

PINWATCH_EXPORT int pinwatch_cache_open_io_uring(int ring_fd, const pinwatch_cache_options* options,
                                                 pinwatch_cache** cache) {
  return open(options, nullptr, cache,
              [&](const Setup&, Device& device) { return device.use_io_uring(ring_fd); });
}

PINWATCH_EXPORT int pinwatch_cache_open_libfabric(fid_domain* domain, const fi_info* info,
                                                  fid_ep* endpoint,
                                                  const pinwatch_cache_options* options,
                                                  pinwatch_cache** cache) {
  return open(options, nullptr, cache, [&](const Setup& setup, Device& device) {
    return device.use_libfabric(domain, info, endpoint, setup.has_manual_progress);
  });
}

PINWATCH_EXPORT int pinwatch_cache_close(pinwatch_cache* cache) {
  if (cache == nullptr) return -EINVAL;
  if (cache->running.load()) {
    if (cache->get().pools.load() != 0) return -EBUSY;
    if (const int error = cache->get().close()) return error;
    notifier::close();
  }
  leak_checker::remove_root(&cache->inherited, sizeof(cache->inherited));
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
  return may_hit_inline(options, PINWATCH_LOOKUP_ONLY)
             ? acquire(cache, address, length, access, lease, options)
             : acquire_slowly(cache, address, length, access, lease, options);
}

PINWATCH_EXPORT void(pinwatch_release)(pinwatch_lease* lease) {
  if (lease != nullptr) release(*lease);
}

PINWATCH_EXPORT void pinwatch_released_slot(uintptr_t slot) {
  pointer_to<Slot>(slot)->finish_release();
}

PINWATCH_EXPORT int pinwatch_is_stale(const pinwatch_lease* lease, const void* address,
                                      size_t length) {
  const std::optional<Range> bytes = Range::checked(address, length);
  if (lease == nullptr || lease->region == nullptr || !bytes) return -EINVAL;
  if (region_of(*lease)->cache() == nullptr) return -ESTALE;
  const CallerState caller;
  Range held;
  int result = 0;
  for_each_region(*lease, [&](Region& region, Range part) {
    held = held.hull(part);
    if (result == 1 || !part.overlaps(*bytes)) return;
    result = value_or(region.is_stale(part.intersection(*bytes)), result);
  });
  return held.contains(*bytes) ? result : -EINVAL;
}

PINWATCH_EXPORT const char* pinwatch_why_not_cached(const pinwatch_lease* lease) {
  const char* why = nullptr;
  if (lease == nullptr || lease->region == nullptr) return why;
  for_each_region(*lease, [&](const Region& region, Range /*part*/) {
    if (why == nullptr) why = region.why_not_cached();
  });
  return why;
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

PINWATCH_EXPORT int pinwatch_progress(pinwatch_cache* cache) {
  const int error = check(cache);
  return error != 0 ? error : cache->get().make_progress();
}

PINWATCH_EXPORT int pinwatch_progress_fd(pinwatch_cache* cache) {
  const int error = check(cache);
  return error != 0 ? error : cache->get().progress_descriptor();
}

PINWATCH_EXPORT int pinwatch_cache_stats(pinwatch_cache* cache, pinwatch_stats* stats) {
  const int error = check(cache);
  return error != 0
             ? error
             : copy_out(cache->get().stats(), offsetof(pinwatch_stats, repeated_keys), stats);
}

}  // extern "C"
