// No cache at all: what the work costs by itself, with an empty call in place of a hit.
#include "tests/bench/empty_library.h"
#include "tests/bench/workloads/workloads.h"

namespace pinwatch::bench {
namespace {

struct NoCache {
  using Lease = void*;
  static constexpr bool kGivesHandles = false;

  void acquire(void* address, size_t bytes, Lease& lease) {
    if (empty_acquire(this, address, bytes, 1, &lease) != 0) std::abort();
  }
  static void release(Lease& lease) { benchmark::DoNotOptimize(lease); }
};

}  // namespace
}  // namespace pinwatch::bench

extern "C" int run(int argc, char** argv) {
  return pinwatch::bench::Workloads<pinwatch::bench::NoCache>::run_all(argc, argv);
}
