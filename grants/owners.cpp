#include "grants/owners.h"

#include <sys/epoll.h>

namespace pinwatch::grants {

Notice* EventQueue::reserve(const pinwatch_pool_event& event, Arena& arena) {
  Notice* notice = spares_.take(arena);
  if (notice != nullptr) notice->event = event;
  return notice;
}

void EventQueue::cancel(Notice* notice) {
  if (notice != nullptr) spares_.give_back(notice);
}

void EventQueue::push(Notice& notice) {
  unread_.append(notice);
  descriptor.show(unread_.empty());
}

bool EventQueue::pop(pinwatch_pool_event& event) {
  Notice* notice = unread_.take_first();
  if (notice == nullptr) return false;
  event = notice->event;
  spares_.give_back(notice);
  descriptor.show(unread_.empty());
  return true;
}

int Owners::add(uint64_t name, int pid, EventQueue& events, Arena& arena) {
  if (all_.find(name) != nullptr) return -EEXIST;
  Descriptor process(pid != 0 ? sys::status(SYS_pidfd_open, pid, 0) : -1);
  if (pid != 0) {
    if (!process.valid()) return process.get();
    if (!exits_.valid()) exits_ = Descriptor(sys::status(SYS_epoll_create1, EPOLL_CLOEXEC));
    if (!exits_.valid()) return exits_.get();
  }
  Notice* notice =
      events.reserve({PINWATCH_OWNER_GONE, PINWATCH_END_OWNER, name, 0, 0, nullptr, 0, {}}, arena);
  Owner* owner = notice != nullptr ? all_.add(name, arena) : nullptr;
  epoll_event exit{EPOLLIN, {.u64 = name}};
  int error = owner != nullptr ? 0 : -ENOMEM;
  if (error == 0 && pid != 0)
    error = sys::status(SYS_epoll_ctl, exits_.get(), EPOLL_CTL_ADD, process.get(), &exit);
  if (error != 0) {
    events.cancel(notice);
    if (owner != nullptr) all_.erase(*owner);
    return error;
  }
  if (pid != 0) ++processes_;
  owner->process = std::move(process);
  owner->notice = notice;
  return 0;
}

Owner* Owners::find_living(uint64_t name) const {
  return all_.find(name, [](const Owner& owner) { return !owner.gone; });
}

// `visit` must mark its owner as gone.
void Owners::for_each_that_exited(FunctionRef<void(Owner&)> visit) {
  if (sys::now() < next_look()) return;
  next_look_ = sys::now() + 20 * sys::kMillisecond;
  epoll_event exit{};
  while (sys::call(SYS_epoll_pwait, exits_.get(), &exit, 1, 0, nullptr, 0) == 1) {
    Owner* const owner = all_.find(exit.data.u64);
    if (owner == nullptr || !owner->process.valid())
      return;  // the program has reused the descriptor
    visit(*owner);
  }
}

// Closing the pidfd would not do, because a child may have a copy of it.
void Owners::mark_gone(Owner& owner) {
  owner.gone = true;
  if (!owner.process.valid()) return;
  sys::call(SYS_epoll_ctl, exits_.get(), EPOLL_CTL_DEL, owner.process.get(), nullptr);
  owner.process = Descriptor();
  --processes_;
}

void Owners::report_if_done(Owner& owner, EventQueue& events) {
  if (!owner.gone || owner.grants != 0) return;
  events.push(*owner.notice);
  all_.erase(owner);
}

}  // namespace pinwatch::grants
