// unshare and setns refuse a user or mount namespace to a process that has several threads.
#pragma once

#include "base/export.h"
#include "base/scoped.h"

namespace pinwatch::notifier {

// While it lives, our threads are gone, if they were all that kept the caller from being the only
// thread. Every watch is invalidated then, because the userfaultfd goes with its reader.
class SingleThread : Immovable {
 public:
  PINWATCH_EXPORT SingleThread();
  PINWATCH_EXPORT ~SingleThread();

  // Whether it has ended any thread.
  [[nodiscard]] bool made_a_difference() const { return ended_; }

 private:
  NoSignals no_signals_;  // first, so that it covers the counting and the restart
  bool ended_ = false;
  bool had_sources_ = false;
};

// Under the same condition, replaces our threads with new ones, which inherit the caller's state.
PINWATCH_EXPORT void renew_threads();

}  // namespace pinwatch::notifier
