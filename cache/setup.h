#pragma once

#include <pinwatch/pinwatch.h>
#include <sched.h>

#include <cstddef>

#include "base/linux/sys.h"
#include "cache/domains/domain_set.h"

namespace pinwatch::cache {

// What a cache was opened with, checked and with the defaults filled in.
struct Setup {
  size_t max_regions = 0;
  size_t max_pinned_bytes = 0;
  size_t max_gpu_bytes = 0;
  size_t max_region_bytes = 0;
  size_t alignment = 0;
  sys::Nanos idle_time = 0;
  bool shares_budget = false;  // max_pinned_bytes is that of pin_budget.h
  bool pins_expire = false;    // idle_time holds for every pinned region
  bool caches_disk_files = false;
  bool caches_shared_memory = false;
  bool caches_gpu_memory = false;
  // For the preload. A program's registration must succeed or fail as it would without us, so GPU
  // memory is registered just as it was asked for. And no region takes the place of a smaller one.
  bool registers_as_asked = false;
  bool merges = false;
  // A miss registers a GPU's whole allocation only while the process stays within this.
  size_t gpu_bytes_for_widening = 0;
  bool has_manual_progress = false;  // as asked for; a ring can turn it on too
  bool refuses_hooks = false;
  bool remote_is_owned = false;
  bool follows_protection = false;
  pinwatch_odp odp = PINWATCH_ODP_FALLBACK;
  uint64_t odp_transports = 0;
  sys::Nanos quarantine = 0;
  size_t chunk_bytes = 0;
  size_t threads = 0;
  cpu_set_t cores{};  // where those threads run; empty if they inherit that

  int read_options(const pinwatch_cache_options* theirs, const pinwatch_chunk_options* chunks);

  // How often a page counts that these domains have pinned. RLIMIT_MEMLOCK counts it once for each,
  // so the budget does too.
  [[nodiscard]] size_t times_counted(DomainSet domains) const {
    return shares_budget && pins_expire ? count_of(domains) : static_cast<size_t>(domains != 0);
  }
  [[nodiscard]] bool wants_paging() const {
    return odp == PINWATCH_ODP_PREFER || odp == PINWATCH_ODP_COVER;
  }

 private:
  int read_chunk_options(const pinwatch_chunk_options* theirs);
};

}  // namespace pinwatch::cache
