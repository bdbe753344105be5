// Buffers that come from malloc, and what a cache adds to the calls that give memory back.
#pragma once

#include <array>
#include <cstdlib>
#include <random>

#include "tests/bench/contest.h"

namespace pinwatch::bench {

template <class Cache>
class Allocations {
 public:
  static void add_all() {
    add("malloc_round", malloc_round);
    add("malloc_round_on_a_thread", malloc_round_on_a_thread);
    add("mixed", mixed);
    add("small_blocks", small_blocks);
    add("unwatched_munmap", unwatched_munmap);
    add("discard_beside_a_region", discard_beside_a_region);
    add("purging", purging);
    add("purging_mixed", purging_mixed);
  }

 private:
  // The block lies between two that stay. Otherwise the allocator would split and join its
  // neighbours, at a cost that depends on what the contestant happens to have allocated.
  static void time_malloc_rounds(State& state, Cache& cache) {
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

  static void malloc_round(State& state) {
    Cache cache;
    time_malloc_rounds(state, cache);
  }

  // Each new thread gets the arena that the one before has left.
  static void malloc_round_on_a_thread(State& state) {
    Cache cache;
    std::thread([&] { time_malloc_rounds(state, cache); }).join();
  }

  struct Buffer {
    void* address = nullptr;
    size_t bytes = 0;

    void replace(uint64_t draw) {
      std::free(address);
      bytes = 8 * kKiB + draw % (88 * kKiB);
      address = std::malloc(bytes);
    }
  };

  // A round uses one of 64 buffers, and replaces one of 256 small objects.
  static void mixed(State& state) {
    static Cache cache;
    static std::array<Buffer, 64> buffers;
    static std::array<void*, 256> objects{};
    static std::mt19937_64 random(1);
    const auto round = [] {
      const uint64_t draw = random();
      Buffer& buffer = buffers[draw % buffers.size()];
      if ((draw >> 8) % 8 == 0 || buffer.address == nullptr) buffer.replace(draw >> 32);
      use(cache, buffer.address, buffer.bytes);
      void*& object = objects[(draw >> 12) % objects.size()];
      std::free(object);
      object = std::malloc(16 + (draw >> 20) % 240);
    };
    const bool is_first = buffers[0].address == nullptr;
    for (int warming = 0; is_first && warming < 20000; ++warming) round();
    for ([[maybe_unused]] auto step : state) round();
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

  static void keep_a_block_cached() {
    static Cache cache;
    static void* const cached = std::malloc(64 * kKiB);
    use(cache, cached, 64 * kKiB);
  }

  // The same as an allocator does it, if it is set to give back each block at once.
  static void purging(State& state) {
    keep_a_block_cached();
    for ([[maybe_unused]] auto step : state) {
      void* block = std::malloc(64 * kKiB);
      *static_cast<volatile char*>(block) = 1;
      std::free(block);
    }
  }

  // Here the discards are all over the heap.
  static void purging_mixed(State& state) {
    static std::array<Buffer, 64> buffers;
    static std::mt19937_64 random(1);
    keep_a_block_cached();
    for ([[maybe_unused]] auto step : state) {
      Buffer& buffer = buffers[random() % buffers.size()];
      buffer.replace(random());
      *static_cast<volatile char*>(buffer.address) = 1;
    }
  }
};

}  // namespace pinwatch::bench
