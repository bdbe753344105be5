// Repeats the allocations and transfers of a real program, from a file that capture.py has
// written. The file's name is in BENCH_REPLAY.
#pragma once

#include <fstream>
#include <optional>
#include <vector>

#include "tests/bench/contest.h"

namespace pinwatch::bench {

template <class Cache>
class Replay {
 public:
  static void add_all() { add("replay", run)->Iterations(1); }

 private:
  // docs/performance.md gives the reasons for these.
  static constexpr Device::Cost kToRegister{20 * sys::kMicrosecond, 100};
  static constexpr Device::Cost kToDeregister{10 * sys::kMicrosecond, 25};

  enum Verb : char {
    kAllocate = 'm',  // with an alignment in `offset`, or 0
    kResize = 'r',
    kFree = 'f',
    kTransfer = 't',
    kComplete = 'c',  // all the transfers so far
    kBegin = 'b',     // what comes before is the program's start, and is not timed
  };

  struct Step {
    char verb = 0;
    size_t block = 0, offset = 0, bytes = 0;
  };

  static std::vector<Step> read() {
    const char* name = std::getenv("BENCH_REPLAY");
    std::ifstream file(name != nullptr ? name : "");
    std::vector<Step> steps;
    for (Step step; file >> step.verb >> step.block >> step.offset >> step.bytes;) {
      steps.push_back(step);
    }
    if (steps.empty() || !file.eof()) cannot_run("BENCH_REPLAY does not name a replay");
    return steps;
  }

  explicit Replay(size_t blocks) : blocks_(blocks) { leases_.reserve(1024); }

  void take(const Step& step) {
    void*& block = blocks_[step.block];
    if (step.verb == kAllocate) {
      block =
          step.offset != 0 ? std::aligned_alloc(step.offset, step.bytes) : std::malloc(step.bytes);
    } else if (step.verb == kResize) {
      block = std::realloc(block, step.bytes);
    } else if (step.verb == kFree) {
      std::free(std::exchange(block, nullptr));
    } else if (step.verb == kTransfer) {
      auto* const buffer = static_cast<char*>(block) + step.offset;
      for (size_t offset = 0; offset < step.bytes; offset += kPage) buffer[offset] = 1;
      cache_->acquire(buffer, step.bytes, leases_.emplace_back());
    } else if (step.verb == kComplete) {
      for (auto& lease : leases_) cache_->release(lease);
      leases_.clear();
    }
  }

  // The figure is the time for each transfer. Each run has a new cache.
  static void run(State& state) {
    static const std::vector<Step> steps = read();
    static Replay replay(std::ranges::max(steps, {}, &Step::block).block + 1);
    const auto begin = std::ranges::find(steps, kBegin, &Step::verb);
    replay.cache_.emplace();
    std::for_each(steps.begin(), begin, [](const Step& step) { replay.take(step); });
    Device::registrations = Device::peak_pinned_bytes = 0;
    Device::to_register = kToRegister;
    Device::to_deregister = kToDeregister;
    const sys::Nanos began = sys::now();
    for ([[maybe_unused]] auto once : state) {
      std::for_each(begin, steps.end(), [](const Step& step) { replay.take(step); });
    }
    const auto transfers = std::ranges::count(steps, kTransfer, &Step::verb);
    state.counters["figure"] =
        static_cast<double>(sys::now() - began) / static_cast<double>(transfers);
    state.counters["registrations"] = static_cast<double>(Device::registrations);
    state.counters["peak_pinned_bytes"] = static_cast<double>(Device::peak_pinned_bytes);
    replay.cache_.reset();
    for (void*& block : replay.blocks_) std::free(std::exchange(block, nullptr));
  }

  std::optional<Cache> cache_;
  std::vector<void*> blocks_;
  std::vector<typename Cache::Lease> leases_;
};

}  // namespace pinwatch::bench
