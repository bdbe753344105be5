// The processes on whose behalf grants are made, and the events that a pool's user reads.
#pragma once

#include <pinwatch/grants.h>

#include "base/containers/index.h"
#include "base/containers/list.h"
#include "base/function_ref.h"
#include "base/linux/descriptor.h"

namespace pinwatch::grants {

// One thread for the whole process, which wakes the worker when a watched process exits.
namespace process_exits {
Descriptor watch(int pid);  // a pidfd, or the error; closing it ends the watch
bool has_ended(const Descriptor& process);
uint64_t count();  // changes after each exit, before the worker is woken
}  // namespace process_exits

// An event that is allocated before it happens, so that queueing it cannot fail.
struct Notice {
  pinwatch_pool_event event{};
  ListLink<Notice> link;
};

// The unread events of a pool. It needs the pool's lock, except for the descriptor.
class EventQueue {
 public:
  Notice* reserve(const pinwatch_pool_event& event, Arena& arena);  // null if there is no memory
  void cancel(Notice* notice);                                      // does nothing with null
  void push(Notice& notice);
  bool pop(pinwatch_pool_event& event);

  QueueDescriptor descriptor{QueueDescriptor::create()};

 private:
  Pool<Notice> spares_{};
  List<Notice, &Notice::link> unread_;
};

struct Owner : IntervalNode<Owner> {
  Descriptor process;
  size_t grants = 0;
  bool gone = false;
  Notice* notice = nullptr;
  ListLink<Owner> link;
};

// The owners of a pool. It needs the pool's lock.
class Owners {
 public:
  int add(uint64_t name, int pid, EventQueue& events, Arena& arena);
  // Null if there is no such owner, or if it is gone.
  [[nodiscard]] Owner* find_living(uint64_t name) const;
  void for_each_that_exited(FunctionRef<void(Owner&)> visit);
  void mark_gone(Owner& owner);
  // Queues the owner's event and forgets it, if it is gone and has no grant left.
  void report_if_done(Owner& owner, EventQueue& events);
  void close_descriptors() {
    living_.for_each([](Owner& owner) { owner.process = Descriptor(); });
  }

 private:
  Table<Owner> all_;
  List<Owner, &Owner::link> living_;
  uint64_t exits_seen_ = 0;
};

}  // namespace pinwatch::grants
