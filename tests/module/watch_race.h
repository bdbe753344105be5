// Makes an event come, and be read, while another thread is still inside PW_WATCH. That call sleeps
// until a long mprotect has ended, and then has to wait for its core.
#pragma once

#include <sched.h>

#include <atomic>
#include <functional>

#include "tests/support/memory.h"

namespace pinwatch::test {

// It changes how the calling thread is scheduled for good, so use it in a child. It needs two
// cores.
class WatchRace {
 public:
  WatchRace() {
    must(madvise(large_.at(), large_.bytes(), MADV_NOHUGEPAGE) == 0, "madvise");
    std::memset(large_.at(), 1, large_.bytes());
    run_on_core(0);
    keeps_the_core_ = std::jthread([](const std::stop_token& stop) {
      while (!stop.stop_requested()) sys::relax();
    });
    const sched_param no_priority{};
    must(sched_setscheduler(0, SCHED_BATCH, &no_priority) == 0, "sched_setscheduler");
  }

  // Calls `watch` until another thread has returned from `change_and_read`. Returns how often.
  int run(const std::function<void(int)>& watch, const std::function<void()>& change_and_read) {
    constexpr int kMostWatches = 200;
    std::atomic<bool> ready{false};
    std::atomic<bool> done{false};
    watches_ = 0;
    protection_ ^= PROT_WRITE;
    const std::jthread changes([&] {
      run_on_core(1);
      ready = true;
      while (watches_ == 0) sys::relax();
      mprotect(large_.at(), large_.bytes(), protection_);
      change_and_read();
      done = true;
    });
    while (!ready) sched_yield();
    for (; !done && watches_ < kMostWatches; ++watches_) {
      watch(watches_);
      spin_for(50 * sys::kMicrosecond);
    }
    return watches_;
  }

  // How many calls of `watch` have returned in this run.
  [[nodiscard]] int watches() const { return watches_; }

 private:
  static void run_on_core(int core) {
    cpu_set_t cores{};
    CPU_SET(core, &cores);
    must(sched_setaffinity(0, sizeof(cores), &cores) == 0, "sched_setaffinity");
  }

  Pages large_{4096};
  int protection_ = kReadWrite;
  std::atomic<int> watches_{0};
  std::jthread keeps_the_core_;
};

}  // namespace pinwatch::test
