#include "cache/handle.h"

#include <cerrno>

#include "base/sized_struct.h"
#include "runtime/pin_budget.h"

using namespace pinwatch;         // NOLINT(google-build-using-namespace)
using namespace pinwatch::cache;  // NOLINT(google-build-using-namespace)

static_assert(offsetof(pinwatch_cache, inherited) == pinwatch_cache::kWiped);

// The threads start here, and not at the first miss. pthread_create maps a stack, calls the
// program's malloc and takes a lock of the loader, and the caller of an acquire may be able to
// allow none of it.
int pinwatch_cache::run() {
  check_for_membarrier();  // while the process may have only one thread
  const auto hooks =
      inherited.setup.refuses_hooks ? notifier::Hooks::kRefused : notifier::Hooks::kAllowed;
  if (const int error = notifier::open(hooks)) return error;
  if (!worker::start()) {
    notifier::close();
    return -EAGAIN;
  }
  if (inherited.setup.caches_gpu_memory) {
    notifier::gpu::turn_on();
    if (!inherited.setup.registers_as_asked) notifier::gpu::order_copies_in_contexts();
  }
  std::unique_lock guard(starting);
  if (running.load()) {  // another thread of a child has come first
    guard.unlock();
    notifier::close();
    return 0;
  }
  new (storage.data()) Cache(inherited.setup, inherited.devices);
  worker::add(get());
  if (inherited.setup.shares_budget) pin_budget::limit.store(inherited.setup.max_pinned_bytes);
  running.store(true);
  return 0;
}

namespace pinwatch::cache {
namespace {

// Nothing tells us when such memory goes, so the request must say that it is not to be cached.
int read_description(const pinwatch_acquire_options& options, Request& request) {
  const bool has_dmabuf = (options.flags & PINWATCH_DMABUF) != 0;
  const bool is_described =
      has_dmabuf || options.memory != PINWATCH_MEMORY_HOST || options.device != 0;
  if (options.memory > PINWATCH_MEMORY_NEURON || options.reserved != 0 ||
      (!has_dmabuf && (options.dmabuf_fd > 0 || options.dmabuf_offset != 0)) ||
      (is_described && !request.is_owned() && !request.bypasses_cache())) {
    return -EINVAL;
  }
  if (has_dmabuf && options.dmabuf_fd < 0) return -EBADF;
  request.memory = static_cast<pinwatch_memory>(options.memory);
  request.device = options.device;
  request.dmabuf = has_dmabuf ? options.dmabuf_fd : -1;
  request.dmabuf_offset = options.dmabuf_offset;
  return 0;
}

}  // namespace

// A child may go on with the caller's own backends. It starts empty.
int start_in_child(pinwatch_cache& cache) {
  const Devices& devices = cache.inherited.devices;
  bool is_the_parents = false;
  for_each_domain(devices.present, [&](size_t domain) {
    is_the_parents |= devices.by_number[domain].close_backend != nullptr;
  });
  return is_the_parents ? -ESTALE : cache.run();
}

int open(const pinwatch_cache_options* options, const pinwatch_chunk_options* chunks,
         pinwatch_cache** cache, FirstDevice first) {
  if (cache == nullptr) return -EINVAL;
  *cache = nullptr;
  // Zeroed pages are a handle that is not running.
  auto* opened = static_cast<pinwatch_cache*>(
      map_private(sizeof(pinwatch_cache), sizeof(pinwatch_cache) - pinwatch_cache::kWiped));
  if (opened == nullptr) return -ENOMEM;
  auto& [setup, devices] = opened->inherited;
  Device& device = devices.by_number[0] = Device();
  int error = setup.read_options(options, chunks);
  if (error == 0) error = first(setup, device);
  if (device.backend.register_range != nullptr) devices.present = kFirstDomain;
  if (error == 0) error = opened->run();
  if (error == 0) {
    leak_checker::add_root(&opened->inherited, sizeof(opened->inherited));
    *cache = opened;
    return 0;
  }
  device.close();
  unmap_private(opened, sizeof(pinwatch_cache));
  return error;
}

int read_request(const Setup& setup, const void* address, size_t length, uint32_t access,
                 DomainSet domains, const pinwatch_acquire_options* theirs, Request& request) {
  constexpr uint64_t kMayShare = kNeverRegister | PINWATCH_WHILE_LEASED;
  constexpr uint64_t kKnown =
      kMayShare | PINWATCH_BYPASS_CACHE | PINWATCH_PREFETCH | PINWATCH_DMABUF;
  pinwatch_acquire_options options;
  if (const int error = copy_in(theirs, kFirstAcquireOptions, options)) return error;
  const std::optional<Range> bytes = Range::checked(address, length);
  const uint64_t flags = options.flags;
  if (!bytes || domains == 0 || (access & ~rights::kKnown) != 0 || (flags & ~kKnown) != 0 ||
      ((flags & kMayShare) != 0 && (flags & PINWATCH_BYPASS_CACHE) != 0)) {
    return -EINVAL;
  }
  request.bytes = *bytes;
  request.asked = access;
  request.access = rights::with_implied(access);
  request.flags = flags;
  request.domains = domains;
  request.takes_any_domains = domains == PINWATCH_ALL_DOMAINS;
  request.argument = options.argument;
  if (setup.remote_is_owned && (access & rights::kRemote) != 0 && !request.bypasses_cache()) {
    request.flags |= PINWATCH_WHILE_LEASED;
  }
  return read_description(options, request);
}

}  // namespace pinwatch::cache
