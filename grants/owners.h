// The processes on whose behalf grants are made, and the events that a pool's user reads.
#pragma once

#include <pinwatch/grants.h>

#include "base/containers/index.h"
#include "base/containers/list.h"
#include "base/function_ref.h"
#include "base/linux/descriptor.h"

namespace pinwatch::grants {

// A grant or an owner that has ended stays as its own event until that is read, so queueing an
// event cannot fail.
struct Notice {
  pinwatch_pool_event event{};
  ListLink<Notice> link;
};

struct Owner : IntervalNode<Owner>, Notice {
  Descriptor process;  // a pidfd
  size_t grants = 0;
  bool gone = false;
};

// The owners of a pool. It needs the pool's lock.
class Owners {
 public:
  int add(uint64_t name, int pid, Arena& arena);
  // Null if there is no such owner, or if it is gone.
  [[nodiscard]] Owner* find_living(uint64_t name) const;
  // The worker thread has no descriptor to wait on, so it looks for exits while there can be any.
  [[nodiscard]] sys::Nanos next_look() const { return processes_ != 0 ? next_look_ : sys::kNever; }
  void for_each_that_exited(FunctionRef<void(Owner&)> visit);
  void mark_gone(Owner& owner);
  // Frees the owner's name if it is gone and has no grant left. Its event is then to be queued.
  bool retire_if_done(Owner& owner);
  void forget(Owner& reported) { all_.erase(reported); }
  void close_descriptors() {
    all_.for_each([](Owner& owner) { owner.process = Descriptor(); });
  }

 private:
  int watch(Owner& owner, int pid);

  Table<Owner> all_;
  Descriptor exits_;      // an epoll descriptor
  size_t processes_ = 0;  // in that
  sys::Nanos next_look_ = 0;
};

}  // namespace pinwatch::grants
