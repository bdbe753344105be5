// Hits while many leases are held, as a transport holds one for each message in flight.
#pragma once

#include <array>
#include <latch>
#include <random>
#include <string>
#include <vector>

#include "tests/bench/contest.h"

namespace pinwatch::bench {

// Holds a number of leases over 64 buffers, and says which of them ends next.
template <class Cache>
class Window {
 public:
  using Lease = typename Cache::Lease;

  // `depth` is a power of two.
  Window(Cache& cache, size_t depth, bool at_random) : regions_(cache, kBuffers), leases_(depth) {
    std::mt19937 random(1);
    for (char*& buffer : buffers_) buffer = regions_.at(random() % kBuffers);
    for (size_t index = 0; index < kDraws; ++index) {
      endings_[index] = static_cast<uint32_t>((at_random ? random() : index) % depth);
    }
    for (size_t index = 0; index < depth; ++index) {
      cache.acquire(buffer(index), kPage, leases_[index]);
    }
  }

  [[nodiscard]] char* buffer(size_t step) const { return buffers_[step % buffers_.size()]; }
  Lease& ending(size_t step) { return leases_[endings_[step % kDraws]]; }

 private:
  static constexpr size_t kBuffers = 64;
  static constexpr size_t kDraws = size_t{1} << 20;

  Regions regions_;
  std::vector<Lease> leases_;
  std::array<char*, 512> buffers_{};
  std::array<uint32_t, kDraws> endings_{};
};

template <class Cache>
class InFlight {
 public:
  static void add_all() {
    for (const size_t depth : {16U, 128U, 1024U, 65536U}) {
      for (const bool at_random : {false, true}) {
        const std::string name = std::to_string(depth) + (at_random ? "_random" : "_oldest");
        add(("depth_" + name).c_str(), one_thread, depth, at_random);
        add(("progress_" + name).c_str(), with_progress_thread, depth, at_random);
      }
    }
  }

 private:
  using Lease = typename Cache::Lease;
  static constexpr size_t kBatch = 64;

  // Leases on their way to the progress thread.
  struct alignas(128) Batch {
    std::atomic<bool> full{false};
    std::array<Lease, kBatch> leases{};
  };

  static void one_thread(State& state, size_t depth, bool at_random) {
    static Cache cache;
    static Window<Cache> window(cache, depth, at_random);
    static size_t steps = 0;
    size_t step = steps;
    time_hits(state, [&] {
      Lease& lease = window.ending(step);
      cache.release(lease);
      cache.acquire(window.buffer(step++), kPage, lease);
    });
    steps = step;
  }

  // The progress thread has the window. Each lease that reaches it takes the place of one that
  // ends.
  static void with_progress_thread(State& state, size_t depth, bool at_random) {
    static Cache cache;
    static Window<Cache> window(cache, depth, at_random);
    static size_t endings = 0;
    std::array<Batch, 4> queue;
    std::latch placed(1);
    const std::jthread progress([&](const std::stop_token& stop) {
      const OnCore second(1);
      placed.count_down();
      for (size_t next = 0, step = endings;; endings = step) {
        Batch& batch = queue[next++ % queue.size()];
        while (!batch.full.load(std::memory_order_acquire)) {
          if (stop.stop_requested() && !batch.full.load()) return;
        }
        for (const Lease& arrived : batch.leases) {
          Lease& lease = window.ending(step++);
          cache.release(lease);
          lease = arrived;
        }
        batch.full.store(false, std::memory_order_release);
      }
    });
    placed.wait();
    const OnCore first(0);
    const uint64_t before = Device::registrations;
    for (size_t next = 0, step = 0; state.KeepRunningBatch(kBatch);) {
      Batch& batch = queue[next++ % queue.size()];
      while (batch.full.load(std::memory_order_acquire)) sys::relax();
      for (Lease& lease : batch.leases) cache.acquire(window.buffer(step++), kPage, lease);
      batch.full.store(true, std::memory_order_release);
    }
    if (Device::registrations != before) state.SkipWithError("a hit registered");
  }
};

}  // namespace pinwatch::bench
