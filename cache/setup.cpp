#include "cache/setup.h"

#include <bit>

#include "base/sized_struct.h"
#include "notifier/gpu/gpu.h"
#include "runtime/pin_budget.h"
#include "runtime/settings.h"

namespace pinwatch::cache {
namespace {

constexpr size_t kDefaultRegions = 65536;
constexpr size_t kDefaultChunkBytes = size_t{256} << 20;
constexpr size_t kDefaultGpuBytes = size_t{64} << 30;
constexpr size_t kDefaultThreads = 8;
constexpr size_t kMostThreads = 64;
constexpr uint32_t kDefaultIdleMs = 10000;
constexpr uint64_t kDefaultQuarantineMs = 10000;
constexpr uint64_t kTransports = PINWATCH_TRANSPORT_RC | PINWATCH_TRANSPORT_UC |
                                 PINWATCH_TRANSPORT_UD | PINWATCH_TRANSPORT_XRC |
                                 PINWATCH_TRANSPORT_SRQ;
constexpr uint64_t kFlags = PINWATCH_CACHE_DISK_FILES | PINWATCH_NO_MERGING |
                            PINWATCH_FOLLOW_MPROTECT | PINWATCH_CACHE_CUDA |
                            PINWATCH_CACHE_SHARED_MEMORY | PINWATCH_MANUAL_PROGRESS |
                            PINWATCH_NO_HOOKS | PINWATCH_REMOTE_WHILE_LEASED;

}  // namespace

int Setup::read_options(const pinwatch_cache_options* theirs,
                        const pinwatch_chunk_options* chunks) {
  pinwatch_cache_options options;
  if (const int error = copy_in(theirs, offsetof(pinwatch_cache_options, alignment), options)) {
    return error;
  }
  if (options.odp > PINWATCH_ODP_COVER || (options.odp_transports & ~kTransports) != 0 ||
      std::popcount(options.alignment) > 1 || (options.flags & ~kFlags) != 0 ||
      options.odp_transports == PINWATCH_TRANSPORT_SRQ) {
    return -EINVAL;
  }
  // A covering region would be a hit for GPU memory too.
  const bool covers = options.odp == PINWATCH_ODP_COVER;
  const bool asks_for_gpu = (options.flags & PINWATCH_CACHE_CUDA) != 0;
  if (covers && asks_for_gpu) return -EINVAL;
  const Settings settings = Settings::from_environment();
  caches_gpu_memory = asks_for_gpu || (settings.cuda && !covers);
  max_gpu_bytes =
      value_or(options.max_gpu_bytes, value_or(settings.max_gpu_bytes, kDefaultGpuBytes));
  max_regions = value_or(options.max_regions, kDefaultRegions);
  max_pinned_bytes = value_or(options.max_pinned_bytes, pin_budget::default_bytes());
  shares_budget = options.max_pinned_bytes == 0;
  pins_expire = sys::limit_of(RLIMIT_MEMLOCK) != SIZE_MAX;
  caches_disk_files = (options.flags & PINWATCH_CACHE_DISK_FILES) != 0;
  caches_shared_memory = (options.flags & PINWATCH_CACHE_SHARED_MEMORY) != 0;
  follows_protection = (options.flags & PINWATCH_FOLLOW_MPROTECT) != 0;
  has_manual_progress = (options.flags & PINWATCH_MANUAL_PROGRESS) != 0;
  refuses_hooks = (options.flags & PINWATCH_NO_HOOKS) != 0;
  remote_is_owned = (options.flags & PINWATCH_REMOTE_WHILE_LEASED) != 0;
  // No eviction frees what has been added to a leased region, and others need the window too.
  if (caches_gpu_memory && (options.flags & PINWATCH_NO_MERGING) == 0) {
    gpu_bytes_for_widening = notifier::gpu::window_bytes() / 8;
  }
  // No eviction frees what a merge has added to a leased region, so later leases could fail.
  const size_t memlock = pin_budget::enforced_memlock();
  const bool can_reach_memlock = memlock != SIZE_MAX && max_pinned_bytes <= memlock;
  merges = (options.flags & PINWATCH_NO_MERGING) == 0 && !can_reach_memlock;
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
  return read_chunk_options(chunks);
}

int Setup::read_chunk_options(const pinwatch_chunk_options* theirs) {
  pinwatch_chunk_options options;
  if (const int error = copy_in(theirs, sizeof(options), options)) return error;
  chunk_bytes = value_or(options.chunk_bytes, kDefaultChunkBytes);
  if (!std::has_single_bit(chunk_bytes) || chunk_bytes < page_size() ||
      options.threads > kMostThreads) {
    return -EINVAL;
  }
  // The call fails only where the machine has more cores than the set has room for.
  const bool is_known = sys::call(SYS_sched_getaffinity, 0, sizeof(cores), &cores) > 0;
  const size_t usable = is_known ? static_cast<size_t>(CPU_COUNT(&cores)) : SIZE_MAX;
  threads = value_or<size_t>(options.threads, std::min(usable, kDefaultThreads));
  return 0;
}

}  // namespace pinwatch::cache
