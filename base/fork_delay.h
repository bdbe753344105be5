#pragma once

#include <atomic>

#include "base/sys.h"

namespace pinwatch {

// Keeps fork waiting while a thread is in a state that no child may inherit. The thread counts
// itself and then reads the forks. A fork does the opposite. All bytes zero is its initial state.
class ForkDelay {
 public:
  // False if a fork has begun, and so will not wait. Call leave() either way.
  [[nodiscard]] bool enter() {
    ++inside_;
    return forks_.load() == 0;
  }
  void leave() { --inside_; }

  // The wait has an end: the thread inside may be this very one, interrupted by a signal.
  void before_fork(sys::Nanos timeout) {
    ++forks_;
    sys::poll_until(timeout, [this] { return inside_.load() <= 0; });
  }
  void after_fork_in_parent() { --forks_; }
  void after_fork_in_child() { inside_ = forks_ = 0; }

 private:
  std::atomic<int> inside_{0};
  std::atomic<int> forks_{0};
};

}  // namespace pinwatch
