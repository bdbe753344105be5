// The work that every contestant does. contest.h says what a contestant is.
#pragma once

#include <sys/resource.h>

#include "tests/bench/workloads/allocations.h"
#include "tests/bench/workloads/hits.h"
#include "tests/bench/workloads/in_flight.h"
#include "tests/bench/workloads/misses.h"
#include "tests/bench/workloads/replay.h"

namespace pinwatch::bench {

template <class Cache>
class Workloads {
 public:
  static int run_all(int argc, char** argv) {
    Hits<Cache>::add_all();
    InFlight<Cache>::add_all();
    Allocations<Cache>::add_all();
    Misses<Cache>::add_all();
    Replay<Cache>::add_all();
    add("idle", idle)->Iterations(1);
    return run_added(argc, argv);
  }

 private:
  // Counts how often the cache's threads are woken while it holds a region and nothing happens.
  static void idle(State& state) {
    const auto others_woken = [] {
      rusage all{};
      rusage own{};
      getrusage(RUSAGE_SELF, &all);
      getrusage(RUSAGE_THREAD, &own);
      return all.ru_nvcsw - own.ru_nvcsw;
    };
    Cache cache;
    const Regions regions(cache, 2);
    munmap(regions.at(1), kPage);
    sys::sleep_for(200 * sys::kMillisecond);
    const long before = others_woken();
    for ([[maybe_unused]] auto step : state) sys::sleep_for(2 * sys::kSecond);
    state.counters["figure"] = static_cast<double>(others_woken() - before);
  }
};

}  // namespace pinwatch::bench
