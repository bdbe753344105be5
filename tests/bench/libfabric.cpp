// libfabric's cache, through its verbs provider. FI_MR_CACHE_MONITOR chooses the monitor.
#include "tests/bench/workloads/workloads.h"
#include "tests/support/fabric_domain.h"
#include "tests/support/idle_verbs.h"

namespace pinwatch::bench {
namespace {

class Libfabric {
 public:
  using Lease = fid_mr*;
  static constexpr bool kGivesHandles = true;

  Libfabric() {
    test::idle_verbs_observer = {Device::add, Device::remove};
    if (!domain_.is_open()) cannot_run("libfabric's verbs provider does not open");
  }

  void acquire(void* address, size_t bytes, Lease& lease) {
    if (domain_.register_buffer(address, bytes, lease) != 0) cannot_run("fi_mr_reg failed");
  }
  static void release(Lease& lease) { fi_close(&lease->fid); }

 private:
  test::FabricDomain domain_;
};

}  // namespace
}  // namespace pinwatch::bench

extern "C" int run(int argc, char** argv) {
  return pinwatch::bench::Workloads<pinwatch::bench::Libfabric>::run_all(argc, argv);
}
