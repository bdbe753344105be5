// Prints what it costs to ask the driver about a pointer: the best of five runs of 200,000 calls.

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "tests/gpu/driver.h"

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

int main() try {
  if (!cuda::has_gpu()) return puts("skipped: needs NVIDIA's driver and a GPU"), 77;
  cuda::use_primary_context();
  const auto one = reinterpret_cast<int (*)(void*, int, cuda::Address)>(
      dlsym(cuda::driver(), "cuPointerGetAttribute"));
  const auto several = reinterpret_cast<int (*)(unsigned, const int*, void**, cuda::Address)>(
      dlsym(cuda::driver(), "cuPointerGetAttributes"));
  uint64_t id = 0;
  void* into = &id;
  const int name = cuda::kBufferId;
  const auto time = [&](const char* kind, cuda::Address address) {
    printf("%s: cuPointerGetAttribute %.0f ns, cuPointerGetAttributes %.0f ns\n", kind,
           nanoseconds([&] { one(&id, name, address); }),
           nanoseconds([&] { several(1, &name, &into, address); }));
  };
  time("device memory", cuda::get("cuMemAlloc_v2", 1 << 21));
  time("host memory", reinterpret_cast<cuda::Address>(&id));
} catch (const std::exception& error) {
  return fprintf(stderr, "%s\n", error.what()), 1;
}
