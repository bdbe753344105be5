// Owners, and the events that the caller reads.
#include <cerrno>

#include "cache/grants/deaths.h"
#include "cache/grants/pool.h"

namespace pinwatch::cache::grants {

int GrantPool::add_owner(uint64_t name, int pid) {
  const Visit visit(*this);
  if (owners_.find(name) != nullptr) return -EEXIST;
  // The janitor needs the lock to look for deaths, so it cannot miss one that comes at once.
  Descriptor process = pid != 0 ? deaths::watch(pid) : Descriptor();
  if (pid != 0 && !process.valid()) return process.get();
  Notice* notice = spare_notices_.take(arena_);
  Owner* owner = notice != nullptr ? spare_owners_.take(arena_) : nullptr;
  if (owner == nullptr) {
    if (notice != nullptr) spare_notices_.give_back(notice);
    return -ENOMEM;
  }
  notice->event = {PINWATCH_OWNER_GONE, PINWATCH_END_OWNER, name, 0, 0, nullptr, 0, {}};
  owner->process = std::move(process);
  owner->grants = 0;
  owner->gone = false;
  owner->notice = notice;
  owners_.insert(*owner, name);
  living_owners_.append(*owner);
  return 0;
}

int GrantPool::end_owner(uint64_t name) {
  const Visit visit(*this);
  Owner* owner = owners_.find(name);
  if (owner == nullptr || owner->gone) return -ESRCH;
  end(*owner);
  return 0;
}

void GrantPool::collect_deaths() {
  const uint64_t count = deaths::count();
  if (std::exchange(deaths_seen_, count) == count) return;
  living_owners_.for_each([&](Owner& owner) {
    if (deaths::has_ended(owner.process)) end(owner);
  });
}

// A READ into a local sink cannot be stopped, so the owner lasts until the caller has revoked that.
void GrantPool::end(Owner& owner) {
  living_owners_.remove(owner);
  owner.process = Descriptor();
  owner.gone = true;
  by_id_.for_each([&](Grant& grant) {
    if (grant.holder != &owner || grant.method == PINWATCH_METHOD_LOCAL) return;
    mark_revoked(grant, PINWATCH_END_OWNER);
    hurry(grant);
  });
  report_if_done(owner);
}

void GrantPool::report_if_done(Owner& owner) {
  if (!owner.gone || owner.grants != 0) return;
  tell(*owner.notice);
  owners_.remove(owner);
  spare_owners_.give_back(&owner);
}

void GrantPool::tell(Notice& notice) {
  const uint64_t one = 1;
  if (unread_.empty()) sys::call(SYS_write, bell_.get(), &one, sizeof(one));
  unread_.append(notice);
}

bool GrantPool::next_event(pinwatch_pool_event& event) {
  const Visit visit(*this);
  Notice* notice = unread_.first();
  if (notice == nullptr) return false;
  unread_.remove(*notice);
  event = notice->event;
  spare_notices_.give_back(notice);
  uint64_t count = 0;
  if (unread_.empty()) sys::call(SYS_read, bell_.get(), &count, sizeof(count));
  return true;
}

}  // namespace pinwatch::cache::grants
