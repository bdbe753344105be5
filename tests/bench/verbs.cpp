// A program that calls ibv_reg_mr and ibv_dereg_mr for each use. It runs under the preload, and
// asks for remote rights if BENCH_REMOTE is set.
#include <infiniband/verbs.h>

#include "tests/bench/workloads/workloads.h"
#include "tests/support/idle_verbs.h"

namespace pinwatch::bench {
namespace {

class Verbs {
 public:
  using Lease = ibv_mr*;
  static constexpr bool kGivesHandles = true;

  Verbs() { test::idle_verbs_observer = {Device::add, Device::remove}; }
  ~Verbs() { ibv_dealloc_pd(domain_); }
  Verbs(const Verbs&) = delete;
  Verbs& operator=(const Verbs&) = delete;

  void acquire(void* address, size_t bytes, Lease& lease) {
    lease = (ibv_reg_mr)(domain_, address, bytes, access_);
    if (lease == nullptr) cannot_run("ibv_reg_mr failed");
  }
  static void release(Lease& lease) { ibv_dereg_mr(lease); }

 private:
  ibv_pd* domain_ = ibv_alloc_pd(ibv_open_device(nullptr));
  int access_ = IBV_ACCESS_LOCAL_WRITE |
                (std::getenv("BENCH_REMOTE") != nullptr ? int{IBV_ACCESS_REMOTE_WRITE} : 0);
};

}  // namespace
}  // namespace pinwatch::bench

extern "C" int run(int argc, char** argv) {
  return pinwatch::bench::Workloads<pinwatch::bench::Verbs>::run_all(argc, argv);
}
