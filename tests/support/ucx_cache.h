// A registration cache of UCX whose backend only counts. It is for 1.13, or with NEWER_UCX
// for 1.22.
#pragma once

#include <ucm/api/ucm.h>

extern "C" {
#include <ucs/memory/rcache.h>
}

#include "tests/support/memory.h"

namespace pinwatch::test {

class Ucx {
 public:
  explicit Ucx(int events = UCM_EVENT_VM_UNMAPPED, [[maybe_unused]] size_t alignment = kPage) {
    static ucs_rcache_ops_t operations{};
    operations.mem_reg = [](auto...) {
      ++registrations;
      return UCS_OK;
    };
    operations.mem_dereg = [](auto...) {};
    ucs_rcache_params_t parameters{};
    parameters.region_struct_size = sizeof(ucs_rcache_region_t);
#ifdef NEWER_UCX
    operations.merge = [](auto...) {};
#else
    parameters.alignment = parameters.max_alignment = alignment;
#endif
    parameters.ucm_events = events;
    parameters.ops = &operations;
    parameters.flags = UCS_RCACHE_FLAG_NO_PFN_CHECK;
    parameters.max_regions = parameters.max_size = parameters.max_unreleased = SIZE_MAX;
    must(ucs_rcache_create(&parameters, "test", nullptr, &cache_) == UCS_OK, "ucs_rcache_create");
  }
  ~Ucx() { ucs_rcache_destroy(cache_); }
  Ucx(const Ucx&) = delete;
  Ucx& operator=(const Ucx&) = delete;

  // `get` may be UCX's own function, which stands for the inline lookup of newer versions.
  bool hits(void* address, size_t bytes, decltype(ucs_rcache_get)* get = ucs_rcache_get) {
    const int before = registrations;
    ucs_rcache_region_t* region = nullptr;
#ifdef NEWER_UCX
    must(get(cache_, address, bytes, kPage, kReadWrite, nullptr, &region) == UCS_OK, "a lookup");
#else
    must(get(cache_, address, bytes, kReadWrite, nullptr, &region) == UCS_OK, "a lookup");
#endif
    ucs_rcache_region_put(cache_, region);
    return registrations == before;
  }

 private:
  static inline thread_local int registrations = 0;
  ucs_rcache_t* cache_ = nullptr;
};

}  // namespace pinwatch::test
