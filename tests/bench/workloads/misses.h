// Misses, in a quiet process and in those that could make them slow.
#pragma once

#include <latch>
#include <vector>

#include "tests/bench/workloads/in_flight.h"
#include "tests/support/seccomp.h"

namespace pinwatch::bench {

// BENCH_SETTING names what else the process has. It is made once, and stays.
template <class Cache>
class Misses {
 public:
  static void add_all() {
    if (has("old-kernel")) test::refuse_mapping_queries();
    add("miss", miss);
    add("map_round", map_round, 64 * kKiB, 1);
    add("map_round_with_a_hit", map_round, 64 * kKiB, 2);
    add("map_round_1mib", map_round, kMiB, 1);
    add("map_round_1gib", map_round, kGiB, 1);
    add("register_remote", register_remote);
  }

 private:
  static bool has(const char* word) {
    const char* setting = std::getenv("BENCH_SETTING");
    return setting != nullptr && std::strstr(setting, word) != nullptr;
  }

  // They lie below the buffers, so that /proc/self/maps has them first.
  static void make_mappings(size_t count) {
    char* const pages = test::map(pointer_to(size_t{1} << 32), count * kPage);
    for (size_t page = 0; page < count; page += 2) mprotect(pages + page * kPage, kPage, PROT_READ);
  }

  // Each has had a hit, so the cache knows of it.
  static void start_idle_threads(Cache& cache, ptrdiff_t count) {
    static const Regions regions(cache, 1);
    static std::latch ready(count);
    for (ptrdiff_t thread = 0; thread < count; ++thread) {
      std::thread([&] {
        use(cache, regions.at(0), kPage);
        ready.count_down();
        pause();
      }).detach();
    }
    ready.wait();
  }

  static Cache& cache_in_its_setting() {
    static Cache cache;
    static bool is_made = false;
    if (std::exchange(is_made, true)) return cache;
    if (has("mappings")) make_mappings(20000);
    if (has("threads")) start_idle_threads(cache, 500);
    if (has("leases")) static const Window<Cache> window(cache, 65536, false);
    return cache;
  }

  static void expect_registrations(State& state, uint64_t before) {
    const auto registered = static_cast<int64_t>(Device::registrations - before);
    if (registered != 0 && registered != state.iterations()) state.SkipWithError("a stale hit");
  }

  // A new mapping has 100 misses. Mapping and unmapping it are not timed.
  static void miss(State& state) {
    constexpr size_t kBatch = 100;
    Cache& cache = cache_in_its_setting();
    const uint64_t before = Device::registrations;
    while (state.KeepRunningBatch(kBatch)) {
      state.PauseTiming();
      {
        const Pages pages(2 * kBatch);
        state.ResumeTiming();
        for (size_t index = 0; index < kBatch; ++index) use(cache, pages.at(2 * index), kPage);
        state.PauseTiming();
      }
      state.ResumeTiming();
    }
    expect_registrations(state, before);
  }

  static void map_round(State& state, size_t bytes, int uses) {
    Cache& cache = cache_in_its_setting();
    const uint64_t before = Device::registrations;
    for ([[maybe_unused]] auto step : state) {
      char* buffer = test::map(nullptr, bytes, test::kAnonymous | MAP_NORESERVE);
      *buffer = 1;
      for (int count = 0; count < uses; ++count) use(cache, buffer, bytes);
      munmap(buffer, bytes);
    }
    expect_registrations(state, before);
  }

  // For the preload, which does not cache these. The buffer lies in 8 MiB that are resident.
  static void register_remote(State& state) {
    static const Pages pages(8 * kMiB / kPage, test::kAnonymous | MAP_POPULATE);
    Cache& cache = cache_in_its_setting();
    for ([[maybe_unused]] auto step : state) use(cache, pages.at(16), 64 * kKiB);
  }
};

}  // namespace pinwatch::bench
