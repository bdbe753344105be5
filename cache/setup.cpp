#include "cache/setup.h"

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <bit>

#include "base/range.h"
#include "base/sized_struct.h"

namespace pinwatch::cache {
namespace {

constexpr size_t kDefaultRegions = 65536;
constexpr uint32_t kDefaultIdleMs = 10000;
constexpr uint64_t kDefaultQuarantineMs = 10000;
constexpr uint64_t kTransports =
    PINWATCH_TRANSPORT_RC | PINWATCH_TRANSPORT_UC | PINWATCH_TRANSPORT_UD | PINWATCH_TRANSPORT_XRC;

// The program's queues and its own registrations count against the same limit, so it keeps some.
size_t default_pinned_bytes() {
  rlimit locked{};
  getrlimit(RLIMIT_MEMLOCK, &locked);
  struct sysinfo machine {};
  sysinfo(&machine);
  return std::min<size_t>(locked.rlim_cur / 4 * 3, machine.totalram / 4 * machine.mem_unit);
}

}  // namespace

int Setup::read_options(const pinwatch_cache_options* theirs) {
  pinwatch_cache_options options;
  if (const int error = copy_in(theirs, offsetof(pinwatch_cache_options, alignment), options)) {
    return error;
  }
  if (options.odp > PINWATCH_ODP_COVER || (options.odp_transports & ~kTransports) != 0 ||
      std::popcount(options.alignment) > 1) {
    return -EINVAL;
  }
  max_regions = value_or(options.max_regions, kDefaultRegions);
  max_pinned_bytes = value_or(options.max_pinned_bytes, default_pinned_bytes());
  max_region_bytes = value_or(options.max_region_bytes, SIZE_MAX);
  alignment = std::max(options.alignment, page_size());
  idle_time = options.idle_ms == UINT32_MAX
                  ? sys::kNever
                  : value_or(options.idle_ms, kDefaultIdleMs) * sys::kMillisecond;
  odp = static_cast<pinwatch_odp>(options.odp);
  odp_transports = value_or<uint64_t>(options.odp_transports, PINWATCH_TRANSPORT_RC);
  if (options.quarantine_ms != UINT64_MAX) {
    if (options.quarantine_ms > UINT32_MAX) return -EINVAL;
    quarantine = static_cast<sys::Nanos>(value_or(options.quarantine_ms, kDefaultQuarantineMs)) *
                 sys::kMillisecond;
  }
  return 0;
}

int Setup::read_backend(const pinwatch_backend* theirs) {
  if (const int error = copy_in(theirs, offsetof(pinwatch_backend, supports_odp), backend)) {
    return error;
  }
  return backend.register_range != nullptr && backend.deregister != nullptr ? 0 : -EINVAL;
}

}  // namespace pinwatch::cache
