// The cache's C interface for several domains, chunks and background registration.
#include <climits>

#include "base/sized_struct.h"
#include "cache/handle.h"

using namespace pinwatch;         // NOLINT(google-build-using-namespace)
using namespace pinwatch::cache;  // NOLINT(google-build-using-namespace)

namespace {

int add_domain(pinwatch_cache* cache, FunctionRef<int(Device&)> use_backend) {
  if (const int error = check(cache)) return error;
  Device device;
  if (const int error = use_backend(device)) return error;
  const int domain = cache->get().add_domain(device);
  if (domain < 0) device.close();
  return domain;
}

[[gnu::always_inline]] inline DomainSet wanted_of(pinwatch_cache& cache, uint64_t domains) {
  return domains == PINWATCH_ALL_DOMAINS ? cache.get().open_domains() : domains;
}

[[gnu::noinline]] int acquire_slowly(pinwatch_cache* cache, const void* address, size_t length,
                                     uint32_t access, uint64_t domains,
                                     const pinwatch_acquire_options* options,
                                     pinwatch_multi_lease* lease) {
  if (lease == nullptr) return -EINVAL;
  // If the last domain has gone since the fast path, that may still have a slot for this to free.
  const DomainSet wanted = cache != nullptr ? value_or(wanted_of(*cache, domains), domains) : 0;
  if (wanted != 0 && may_hit_inline(options, kNeverRegister) &&
      cache->get().try_any_slot(address_of(address), length, access, wanted, lease->lease)) {
    describe_piece(*region_of(lease->lease), address, length, lease->first);
    lease->domains = wanted;
    return 0;
  }
  *lease = {};
  if (const int error = check(cache)) return error;
  Request request;
  const int refusal =
      read_request(cache->get().setup(), address, length, access, domains, options, request);
  if (refusal != 0) return refusal;
  return cache->get().acquire(request, *lease);
}

}  // namespace

extern "C" {

PINWATCH_EXPORT int pinwatch_cache_open_empty(const pinwatch_cache_options* options,
                                              const pinwatch_chunk_options* chunks,
                                              pinwatch_cache** cache) {
  return open(options, chunks, cache, [](const Setup&, Device&) { return 0; });
}

PINWATCH_EXPORT int pinwatch_add_domain(pinwatch_cache* cache, const pinwatch_backend* backend) {
  return add_domain(cache, [&](Device& device) { return device.use_callbacks(backend); });
}

PINWATCH_EXPORT int pinwatch_add_domain_verbs(pinwatch_cache* cache, ibv_pd* pd) {
  return add_domain(cache,
                    [&](Device& device) { return device.use_verbs(pd, cache->get().setup()); });
}

PINWATCH_EXPORT int pinwatch_add_domain_io_uring(pinwatch_cache* cache, int ring_fd) {
  return add_domain(cache, [&](Device& device) { return device.use_io_uring(ring_fd); });
}

PINWATCH_EXPORT int pinwatch_add_domain_libfabric(pinwatch_cache* cache, fid_domain* domain,
                                                  const fi_info* info, fid_ep* endpoint) {
  return add_domain(cache, [&](Device& device) {
    return device.use_libfabric(domain, info, endpoint, cache->get().setup().has_manual_progress);
  });
}

PINWATCH_EXPORT int pinwatch_remove_domain(pinwatch_cache* cache, int domain) {
  if (const int error = check(cache)) return error;
  const auto number = static_cast<size_t>(domain);
  return number < kMostDomains ? cache->get().remove_domain(number) : -ENODEV;
}

PINWATCH_EXPORT int pinwatch_acquire_multi(pinwatch_cache* cache, const void* address,
                                           size_t length, uint32_t access, uint64_t domains,
                                           const pinwatch_acquire_options* options,
                                           pinwatch_multi_lease* lease) {
  if ((address_of(cache) & address_of(lease)) != 0 && may_hit_inline(options, kNeverRegister))
      [[likely]] {
    const DomainSet wanted = wanted_of(*cache, domains);
    const auto take = [&](const Region& region) {
      if (!region.ready_for(address_of(address), length, access, wanted)) return false;
      describe_piece(region, address, length, lease->first);
      lease->domains = wanted;
      return true;
    };
    if (wanted != 0 && cache->get().try_next_slot(address_of(address), access, lease->lease, take))
        [[likely]] {
      return 0;
    }
  }
  return acquire_slowly(cache, address, length, access, domains, options, lease);
}

PINWATCH_EXPORT int pinwatch_start_acquire(pinwatch_cache* cache, const void* address,
                                           size_t length, uint32_t access, uint64_t domains,
                                           const pinwatch_acquire_options* options,
                                           uint64_t cookie) {
  if (const int error = check(cache)) return error;
  Request request;
  const int refusal =
      read_request(cache->get().setup(), address, length, access, domains, options, request);
  if (refusal != 0) return refusal;
  if (request.error_of_a_miss() != 0) return -EINVAL;
  return cache->get().start(request, cookie);
}

PINWATCH_EXPORT int pinwatch_cancel(pinwatch_cache* cache, uint64_t cookie) {
  if (const int error = check(cache)) return error;
  return cache->get().cancel(cookie) ? 0 : -ENOENT;
}

PINWATCH_EXPORT int pinwatch_read_completions(pinwatch_cache* cache,
                                              pinwatch_completion* completions, size_t capacity) {
  if (completions == nullptr && capacity != 0) return -EINVAL;
  if (const int error = check(cache)) return error;
  const CallerState caller;
  size_t count = 0;
  while (count < std::min<size_t>(capacity, INT_MAX) && cache->get().read(completions[count])) {
    ++count;
  }
  return static_cast<int>(count);
}

PINWATCH_EXPORT int pinwatch_completion_fd(pinwatch_cache* cache) {
  const int error = check(cache);
  return error != 0 ? error : cache->get().completion_descriptor();
}

}  // extern "C"
