#include "grants/owners.h"

#include <sys/epoll.h>

namespace pinwatch::grants {

int Owners::add(uint64_t name, int pid, Arena& arena) {
  if (all_.find(name) != nullptr) return -EEXIST;
  Owner* const owner = all_.add(name, arena);
  if (owner == nullptr) return -ENOMEM;
  owner->event = {PINWATCH_OWNER_GONE, PINWATCH_END_OWNER, name, 0, 0, nullptr, 0, {}};
  const int error = pid != 0 ? watch(*owner, pid) : 0;
  if (error != 0) all_.erase(*owner);
  return error;
}

int Owners::watch(Owner& owner, int pid) {
  if (!exits_.valid()) exits_ = Descriptor(sys::status(SYS_epoll_create1, EPOLL_CLOEXEC));
  Descriptor process(exits_.valid() ? sys::status(SYS_pidfd_open, pid, 0) : exits_.get());
  if (!process.valid()) return process.get();
  epoll_event exit{EPOLLIN, {.u64 = owner.event.owner}};
  const int error = sys::status(SYS_epoll_ctl, exits_.get(), EPOLL_CTL_ADD, process.get(), &exit);
  if (error != 0) return error;
  owner.process = std::move(process);
  ++processes_;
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
    if (owner == nullptr || !owner->process.valid()) return;  // the program reused the number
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

bool Owners::retire_if_done(Owner& owner) {
  if (!owner.gone || owner.grants != 0) return false;
  all_.renumber(owner, 0);
  return true;
}

}  // namespace pinwatch::grants
