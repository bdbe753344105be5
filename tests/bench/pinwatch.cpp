#include <pinwatch/pinwatch.h>

#include "tests/bench/workloads.h"

namespace pinwatch::bench {
namespace {

class Pinwatch {
 public:
  using Lease = pinwatch_lease;
  static inline uint64_t registrations = 0;

  Pinwatch() {
    const pinwatch_backend backend{sizeof(backend),
                                   nullptr,
                                   [](void*, pinwatch_region*) {
                                     ++registrations;
                                     return 0;
                                   },
                                   [](void*, const pinwatch_region*) { return 0; },
                                   nullptr,
                                   nullptr,
                                   0};
    pinwatch_cache_options options{};
    options.size = sizeof(options);
    options.max_regions = options.max_pinned_bytes = SIZE_MAX;
    options.idle_ms = UINT32_MAX;  // a contestant waits for its turn
    if (pinwatch_cache_open(&backend, &options, &cache_) != 0) std::abort();
  }
  ~Pinwatch() { pinwatch_cache_close(cache_); }
  Pinwatch(const Pinwatch&) = delete;
  Pinwatch& operator=(const Pinwatch&) = delete;

  void acquire(void* address, size_t bytes, Lease& lease) {
    if (pinwatch_acquire(cache_, address, bytes, PINWATCH_LOCAL_WRITE, &lease) != 0) std::abort();
  }
  static void release(Lease& lease) { pinwatch_release(&lease); }

 private:
  pinwatch_cache* cache_ = nullptr;
};

}  // namespace
}  // namespace pinwatch::bench

extern "C" [[gnu::visibility("default")]] int run(int argc, char** argv) {
  return pinwatch::bench::Workloads<pinwatch::bench::Pinwatch>::main(argc, argv);
}
