// Prints what a hit on GPU memory costs beside asking the driver about the pointer: the best of
// five runs of 200,000 calls.

#include <pinwatch/pinwatch.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "base/range.h"
#include "tests/gpu/driver.h"
#include "tests/gpu/fake/controls.h"
#include "tests/support/null_backend.h"

namespace cuda = pinwatch::test::cuda;

template <class Query>
static double nanoseconds(Query query) {
  constexpr int kCalls = 200'000;
  std::chrono::duration<double, std::nano> best = std::chrono::hours(1);
  for (int turn = 0; turn < 5; ++turn) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < kCalls; ++call) query();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count() / kCalls;
}

static pinwatch_cache* open_cache() {
  pinwatch_cache_options options{};
  options.size = sizeof(options);
  options.flags = PINWATCH_CACHE_CUDA;
  pinwatch_cache* cache = nullptr;
  if (pinwatch_cache_open(&kNullBackend, &options, &cache) != 0) {
    throw std::runtime_error("no cache");
  }
  return cache;
}

int main() try {
  pinwatch_cache* const cache = open_cache();
  if (!cuda::has_gpu()) return puts("skipped: needs NVIDIA's driver and a GPU"), 77;
  if (pinwatch::test::fake_cuda::controls() != nullptr) {
    puts("This is the fake driver, whose own times mean nothing.");
  }
  cuda::use_primary_context();
  const auto one = reinterpret_cast<int (*)(void*, int, cuda::Address)>(
      dlsym(cuda::driver(), "cuPointerGetAttribute"));
  const auto several = reinterpret_cast<int (*)(unsigned, const int*, void**, cuda::Address)>(
      dlsym(cuda::driver(), "cuPointerGetAttributes"));
  static uint64_t id = 0;
  void* into = &id;
  const int name = cuda::kBufferId;
  const auto time = [&](const char* kind, cuda::Address address) {
    const double hit = nanoseconds([&] {
      pinwatch_lease lease;
      if (pinwatch_acquire(cache, pinwatch::pointer_to(address), sizeof(id), 0, &lease) != 0) {
        throw std::runtime_error("pinwatch_acquire failed");
      }
      pinwatch_release(&lease);
    });
    const double query = nanoseconds([&] { one(&id, name, address); });
    printf(
        "%s: a hit %.1f ns, which is %.2f times cuPointerGetAttribute at %.0f ns; "
        "cuPointerGetAttributes %.0f ns\n",
        kind, hit, hit / query, query, nanoseconds([&] { several(1, &name, &into, address); }));
  };
  const cuda::Address buffer = cuda::get("cuMemAlloc_v2", 1 << 21);
  time("host memory", pinwatch::address_of(&id));
  time("device memory", buffer);
} catch (const std::exception& error) {
  return fprintf(stderr, "%s\n", error.what()), 1;
}
