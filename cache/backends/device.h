#pragma once

#include <pinwatch/pinwatch.h>

#include <cstddef>

#include "base/linux/sys.h"

namespace pinwatch::cache {

struct Setup;

inline constexpr sys::Nanos kLateUnpinning = 2 * sys::kSecond;

// The backend of one domain, and its limits.
struct Device {
  pinwatch_backend backend{};
  // Set by the built-in backends, whose devices and rings belong to the process that opened them.
  void (*close_backend)(void* context) = nullptr;
  // Null, or says whether a pinned region may outlive its leases. Called just before one is made.
  bool (*may_keep_pins)() = nullptr;
  // Null, or fills in what a pinwatch_region has no room for.
  void (*complete_key)(void* context, const pinwatch_region& region, pinwatch_key& key) = nullptr;
  // Null, or gives what the kernel has counted for a key, which may be whole huge pages.
  size_t (*counted_bytes)(void* context, const pinwatch_key& key) = nullptr;
  bool takes_no_lock = false;      // so any thread can try to deregister, whatever that holds
  bool serves_one_thread = false;  // so its cache needs manual progress
  bool unpins_late = false;        // up to kLateUnpinning after the deregistration has returned
  // What it does with GPU memory for which the caller has given no dma-buf.
  enum class Export : uint8_t { kNotWanted, kWanted, kWantedOrElseAddress };
  Export dmabuf = Export::kNotWanted;
  bool adds_remote_rights = false;  // a peer may reach a region that has only local ones
  size_t max_regions = SIZE_MAX;
  size_t max_region_bytes = SIZE_MAX;
  ibv_pd* protection_domain = nullptr;  // if the backend is libibverbs
  int ring = -1;                        // if it is io_uring

  // Call one of these. After a success, close() must follow.
  int use_callbacks(const pinwatch_backend* theirs);
  int use_verbs(ibv_pd* pd, const Setup& setup);
  int use_io_uring(int descriptor);
  int use_libfabric(fid_domain* domain, const fi_info* info, fid_ep* endpoint,
                    bool has_manual_progress);

  void close() const {
    if (close_backend != nullptr) close_backend(backend.context);
  }
};

// For Device::max_regions. A card's table of keys is for all of its processes. So a cache takes its
// part of one half, as if each core had a rank.
size_t share_of_keys(size_t of_the_card);

// A callback's result, whichever sign it gave its error.
inline int as_error(int result) { return result < 0 ? result : -result; }

// Whether the region's pages are not in the process's page tables.
inline bool is_in_a_device(const pinwatch_region& region) {
  return region.memory != PINWATCH_MEMORY_HOST && region.memory != PINWATCH_MEMORY_CUDA_MANAGED;
}

// For pinwatch_region::rkey, where 0 stands for none.
inline uint32_t narrow_key(uint64_t key) {
  return key <= UINT32_MAX ? static_cast<uint32_t>(key) : 0;
}

// Whether the caller is one of the threads that register for a cache.
bool is_background_thread();

// For the backends that register through libibverbs. A cached region outlives its buffer, and with
// fork protection a child must not lack whatever comes to lie there.
bool verbs_may_keep_pins();
void give_back_to_children(const pinwatch_region& region);

}  // namespace pinwatch::cache
