// What the workloads have in common. A contestant is a class whose backend is the Device, with
//   Lease                                    what it hands out
//   void acquire(void*, size_t, Lease&)      ends the program if it fails
//   void release(Lease&)
//   static constexpr bool kGivesHandles      whether its interface is that of a registration
#pragma once

#include <benchmark/benchmark.h>
#include <sched.h>

#include "base/scoped.h"
#include "tests/bench/device.h"
#include "tests/bench/turns.h"

namespace pinwatch::bench {

using benchmark::State;
using test::kKiB;
using test::kMiB;
using test::kPage;
using test::Pages;

inline constexpr size_t kGiB = kKiB * kMiB;

template <class Cache>
[[gnu::always_inline]] inline void use(Cache& cache, void* address, size_t bytes) {
  typename Cache::Lease lease;
  cache.acquire(address, bytes, lease);
  cache.release(lease);
}

// A hit that was a miss would make the figure meaningless.
template <class Round>
void time_hits(State& state, Round round) {
  const uint64_t before = Device::registrations;
  for ([[maybe_unused]] auto step : state) round();
  if (Device::registrations != before) state.SkipWithError("a hit registered");
}

// Keeps the calling thread on one core. Two threads that spin on the same core would only measure
// the scheduler.
class OnCore : Immovable {
 public:
  // `index` counts the cores that the process may use.
  explicit OnCore(int index) {
    for (size_t core = 0; core < CPU_SETSIZE; ++core) {
      if (!CPU_ISSET(core, &allowed()) || index-- != 0) continue;
      cpu_set_t one{};
      CPU_SET(core, &one);
      sched_setaffinity(0, sizeof(one), &one);
    }
  }
  ~OnCore() { sched_setaffinity(0, sizeof(cpu_set_t), &allowed()); }

 private:
  static const cpu_set_t& allowed() {
    static const cpu_set_t cores = [] {
      cpu_set_t own{};
      sched_getaffinity(0, sizeof(own), &own);
      return own;
    }();
    return cores;
  }
};

// Every other page, so that no cache merges them.
struct Regions {
  template <class Cache>
  Regions(Cache& cache, size_t count) : pages(2 * count, test::kAnonymous | MAP_NORESERVE) {
    for (size_t index = 0; index < count; ++index) use(cache, at(index), kPage);
  }
  [[nodiscard]] char* at(size_t index) const { return pages.at(2 * index); }
  Pages pages;
};

}  // namespace pinwatch::bench
