#include <ucm/api/ucm.h>
#include <valgrind/valgrind.h>

extern "C" {
#include <ucs/memory/rcache.h>
}

#include "tests/bench/workloads/workloads.h"

namespace pinwatch::bench {
namespace {

class Ucx {
 public:
  using Lease = ucs_rcache_region_t*;
  static constexpr bool kGivesHandles = false;

  Ucx() {
    static ucs_rcache_ops_t operations{};
    operations.mem_reg = [](void*, ucs_rcache_t*, void*, ucs_rcache_region_t* region, auto...) {
      Device::add(pointer_to(region->super.start), region->super.end - region->super.start);
      return UCS_OK;
    };
    operations.mem_dereg = [](void*, ucs_rcache_t*, ucs_rcache_region_t* region) {
      Device::remove(pointer_to(region->super.start), region->super.end - region->super.start);
    };
    operations.dump_region = [](auto...) {};
    ucs_rcache_params_t parameters{};
    parameters.region_struct_size = sizeof(ucs_rcache_region_t);
    // It installs no hooks under valgrind, which counts only rounds that unmap nothing.
    parameters.ucm_events = RUNNING_ON_VALGRIND != 0 ? 0 : UCM_EVENT_VM_UNMAPPED;
    parameters.ucm_event_priority = 1000;
    parameters.ops = &operations;
    parameters.flags = UCS_RCACHE_FLAG_NO_PFN_CHECK;
#ifdef NEWER_UCX
    parameters.flags |= UCS_RCACHE_FLAG_NEED_LRU_LOCK;
    operations.merge = [](auto...) {};
#else
    parameters.alignment = parameters.max_alignment = kPage;
#endif
    // Without limits the newer one keeps no list by age, which nearly halves its hit.
    parameters.max_regions = parameters.max_size = parameters.max_unreleased = SIZE_MAX;
    if (ucs_rcache_create(&parameters, "bench", nullptr, &cache_) != UCS_OK) std::abort();
  }
  ~Ucx() { ucs_rcache_destroy(cache_); }
  Ucx(const Ucx&) = delete;
  Ucx& operator=(const Ucx&) = delete;

  void acquire(void* address, size_t bytes, Lease& lease) {
#ifdef NEWER_UCX
    const ucs_status_t status =
        ucs_rcache_get(cache_, address, bytes, kPage, test::kReadWrite, nullptr, &lease);
#else
    const ucs_status_t status =
        ucs_rcache_get(cache_, address, bytes, test::kReadWrite, nullptr, &lease);
#endif
    if (status != UCS_OK) std::abort();
  }
  void release(Lease& lease) { ucs_rcache_region_put(cache_, lease); }

 private:
  ucs_rcache_t* cache_ = nullptr;
};

}  // namespace
}  // namespace pinwatch::bench

extern "C" int run(int argc, char** argv) {
  return pinwatch::bench::Workloads<pinwatch::bench::Ucx>::run_all(argc, argv);
}
