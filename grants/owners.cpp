#include "grants/owners.h"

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

// The worker needs the pool's lock to look for exits, so it cannot miss one that comes at once.
int Owners::add(uint64_t name, int pid, EventQueue& events, Arena& arena) {
  if (all_.find(name) != nullptr) return -EEXIST;
  Descriptor process = pid != 0 ? process_exits::watch(pid) : Descriptor();
  if (pid != 0 && !process.valid()) return process.get();
  Notice* notice =
      events.reserve({PINWATCH_OWNER_GONE, PINWATCH_END_OWNER, name, 0, 0, nullptr, 0, {}}, arena);
  Owner* owner = notice != nullptr ? all_.add(name, arena) : nullptr;
  if (owner == nullptr) {
    events.cancel(notice);
    return -ENOMEM;
  }
  owner->process = std::move(process);
  owner->notice = notice;
  living_.append(*owner);
  return 0;
}

Owner* Owners::find_living(uint64_t name) const {
  return all_.find(name, [](const Owner& owner) { return !owner.gone; });
}

void Owners::for_each_that_exited(FunctionRef<void(Owner&)> visit) {
  const uint64_t count = process_exits::count();
  if (std::exchange(exits_seen_, count) == count) return;
  living_.for_each([&](Owner& owner) {
    if (process_exits::has_ended(owner.process)) visit(owner);
  });
}

void Owners::mark_gone(Owner& owner) {
  living_.remove(owner);
  owner.process = Descriptor();
  owner.gone = true;
}

void Owners::report_if_done(Owner& owner, EventQueue& events) {
  if (!owner.gone || owner.grants != 0) return;
  events.push(*owner.notice);
  all_.erase(owner);
}

}  // namespace pinwatch::grants
