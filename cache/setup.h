#pragma once

#include <pinwatch/pinwatch.h>

#include <cstddef>

#include "base/sys.h"

namespace pinwatch::cache {

// What a cache was opened with, checked and with the defaults filled in.
struct Setup {
  pinwatch_backend backend{};
  // Set by the built-in backends, whose devices and rings belong to the process that opened them.
  void (*close_backend)(void* context) = nullptr;
  // Null, or says whether a pinned region may outlive its leases. Called just before one is made.
  bool (*may_keep_pins)() = nullptr;

  size_t max_regions = 0;
  size_t max_pinned_bytes = 0;
  size_t max_region_bytes = 0;
  size_t alignment = 0;
  sys::Nanos idle_time = 0;
  bool shares_budget = false;  // max_pinned_bytes is that of pin_budget.h
  bool pins_expire = false;    // idle_time holds for every pinned region
  bool caches_disk_files = false;
  bool merges = false;
  bool follows_protection = false;
  pinwatch_odp odp = PINWATCH_ODP_FALLBACK;
  uint64_t odp_transports = 0;
  sys::Nanos quarantine = 0;
  ibv_pd* domain = nullptr;  // if the backend is libibverbs

  int read_options(const pinwatch_cache_options* theirs);
  int read_backend(const pinwatch_backend* theirs);
};

// A callback's result, whichever sign it gave its error.
inline int as_error(int result) { return result < 0 ? result : -result; }

// Each fills in the backend, and narrows the limits to its own.
int use_verbs(ibv_pd* domain, Setup& setup);
int use_io_uring(int ring, Setup& setup);

}  // namespace pinwatch::cache
