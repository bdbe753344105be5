// The work that every contestant does. A contestant is a class with a do-nothing backend and
//   Lease                                    what it hands out
//   void acquire(void*, size_t, Lease&)      ends the program if it fails
//   void release(Lease&)
//   static uint64_t registrations            counted by its backend
#pragma once

#include <benchmark/benchmark.h>
#include <sys/resource.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <random>
#include <vector>

#include "tests/bench/turns.h"
#include "tests/support/memory.h"

namespace pinwatch::bench {

using benchmark::State;
using test::kKiB;
using test::kMiB;
using test::kPage;
using test::Pages;

inline constexpr size_t kGiB = kKiB * kMiB;

template <class Cache>
class Workloads {
 public:
  static int main(int argc, char** argv) {
    add("hit", hit_within, kPage);
    add("hit_in_1gib", hit_within, kGiB);
    add("hit_among_1000", hit_among, size_t{1000});
    add("hit_among_100000", hit_among, size_t{100000});
    add("two_threads_one_region", two_threads, true)->Threads(2);
    add("two_threads_own_regions", two_threads, false)->Threads(2);
    add("hit_disturbed", hit_disturbed);
    add("malloc_round", malloc_round);
    add("map_round", map_round, 64 * kKiB);
    add("map_round_1mib", map_round, kMiB);
    add("map_round_1gib", map_round, kGiB);
    add("small_blocks", small_blocks);
    add("unwatched_munmap", unwatched_munmap);
    add("discard_beside_a_region", discard_beside_a_region);
    add("purging", purging);
    add("idle", idle)->Iterations(1);
    return run_added(argc, argv);
  }

 private:
  [[gnu::always_inline]] static void use(Cache& cache, void* address, size_t bytes) {
    typename Cache::Lease lease;
    cache.acquire(address, bytes, lease);
    cache.release(lease);
  }

  // A hit that was a miss would make the figure meaningless.
  template <class Round>
  static void time_hits(State& state, Round round) {
    const uint64_t before = Cache::registrations;
    for ([[maybe_unused]] auto step : state) round();
    if (Cache::registrations != before) state.SkipWithError("a hit registered");
  }

  // Every other page, so that no cache merges them.
  struct Regions {
    Regions(Cache& cache, size_t count) : pages(2 * count, test::kAnonymous | MAP_NORESERVE) {
      for (size_t index = 0; index < count; ++index) use(cache, at(index), kPage);
    }
    [[nodiscard]] char* at(size_t index) const { return pages.at(2 * index); }
    Pages pages;
  };

  static void hit_within(State& state, size_t bytes) {
    const Pages pages(bytes / kPage, test::kAnonymous | MAP_NORESERVE);
    Cache cache;
    char* const buffer = pages.at();
    use(cache, buffer, bytes);
    time_hits(state, [&] { use(cache, buffer, bytes); });
  }

  static void hit_among(State& state, size_t count) {
    // Built once: the library calls a benchmark several times to size its run.
    static std::unique_ptr<Cache> cache;
    static std::unique_ptr<Regions> regions;
    constexpr size_t kDraws = size_t{1} << 20;
    static std::array<char*, kDraws> order;
    static size_t drawn = 0;
    if (regions == nullptr || regions->pages.bytes() != 2 * count * kPage) {
      cache.reset();
      cache = std::make_unique<Cache>();
      regions = std::make_unique<Regions>(*cache, count);
      std::mt19937 random(1);
      for (char*& buffer : order) buffer = regions->at(random() % count);
    }
    size_t next = drawn;
    const size_t bytes = kPage;
    time_hits(state, [&, &target = *cache] { use(target, order[next++ % kDraws], bytes); });
    drawn = next;
  }

  static void two_threads(State& state, bool shared) {
    struct Own {
      Cache cache;
      Regions regions{cache, 1};
    };
    static std::array<Own, 2> owned;
    Own& own = owned.at(shared ? 0 : static_cast<size_t>(state.thread_index()));
    char* const buffer = own.regions.at(0);
    const size_t bytes = kPage;
    time_hits(state, [&] { use(own.cache, buffer, bytes); });
  }

  static void map_touch_unmap(size_t bytes) {
    char* buffer = test::map(nullptr, bytes);
    *buffer = 1;
    munmap(buffer, bytes);
  }

  // The other thread starts last: a peer that patches code crashes one that runs it meanwhile.
  static void hit_disturbed(State& state) {
    Cache cache;
    const Regions regions(cache, 1);
    char* const buffer = regions.at(0);
    const size_t bytes = kPage;
    const std::jthread other([](const std::stop_token& stop) {
      while (!stop.stop_requested()) map_touch_unmap(64 * kKiB);
    });
    time_hits(state, [&] { use(cache, buffer, bytes); });
  }

  // The block lies between two that stay. Otherwise the allocator would split and join its
  // neighbours, at a cost that depends on what the contestant happens to have allocated.
  static void malloc_round(State& state) {
    Cache cache;
    static std::array<void*, 16> blocks{};
    if (blocks[0] == nullptr) {
      for (void*& block : blocks) block = std::malloc(64 * kKiB);
      std::free(blocks[12]);
    }
    for ([[maybe_unused]] auto step : state) {
      void* block = std::malloc(64 * kKiB);
      use(cache, block, 64 * kKiB);
      std::free(block);
    }
  }

  static void map_round(State& state, size_t bytes) {
    Cache cache;
    const uint64_t before = Cache::registrations;
    for ([[maybe_unused]] auto step : state) {
      char* buffer = test::map(nullptr, bytes, test::kAnonymous | MAP_NORESERVE);
      *buffer = 1;
      use(cache, buffer, bytes);
      munmap(buffer, bytes);
    }
    const auto registered = static_cast<int64_t>(Cache::registrations - before);
    if (registered != 0 && registered != state.iterations()) state.SkipWithError("a stale hit");
  }

  static void small_blocks(State& state) {
    static Cache cache;
    static const Regions elsewhere(cache, 10000);
    for ([[maybe_unused]] auto step : state) std::free(std::malloc(64));
  }

  // Only the munmap is timed.
  static void unwatched_munmap(State& state) {
    constexpr size_t kBatch = 256;
    static Cache cache;
    static const Regions elsewhere(cache, 1);
    std::array<char*, kBatch> buffers{};
    while (state.KeepRunningBatch(kBatch)) {
      state.PauseTiming();
      for (char*& buffer : buffers) *(buffer = test::map(nullptr, 64 * kKiB)) = 1;
      state.ResumeTiming();
      for (char* buffer : buffers) munmap(buffer, 64 * kKiB);
    }
  }

  // The pages are not cached, but they lie in the mapping of one that is.
  static void discard_beside_a_region(State& state) {
    static Cache cache;
    static const Pages pages(64);
    use(cache, pages.at(), kPage);
    for ([[maybe_unused]] auto step : state) {
      *pages.at(16) = 1;
      madvise(pages.at(16), 16 * kPage, MADV_DONTNEED);
    }
  }

  // The same as an allocator does it, if it is set to give back each block at once.
  static void purging(State& state) {
    static Cache cache;
    static void* const cached = std::malloc(64 * kKiB);
    use(cache, cached, 64 * kKiB);
    for ([[maybe_unused]] auto step : state) {
      void* block = std::malloc(64 * kKiB);
      *static_cast<volatile char*>(block) = 1;
      std::free(block);
    }
  }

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
