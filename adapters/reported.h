#pragma once

#include <map>
#include <mutex>

#include "adapters/guard.h"
#include "adapters/sanitizer/keys.h"
#include "base/linux/descriptor.h"
#include "base/lock.h"
#include "trace/trace.h"

namespace pinwatch::preload {

// Lives as long as a registration that pinwatch can neither cache nor revoke, and shows it to the
// trace and the sanitizer.
class Reported final : Guard {
 public:
  Reported(uintptr_t owner, const trace::Registration& registration, bool peers_can_write,
           const void* of_device)
      : device(of_device), shown_(registration) {
    if (shown_.kind == trace::Kind::kIoUring) ring_.follow(static_cast<int>(owner));
    const trace::Stack stack = trace::registered(shown_, pins());
    if (pins()) {
      start(shown_, false);
    } else {
      trace::count_registration();
    }
    sanitizer::add_key(
        key_, {owner, shown_, shown_.range.start, peers_can_write, stack, pins() ? this : nullptr});
  }
  ~Reported() override {
    sanitizer::remove_key(key_, sanitizer::InFlight::kAllowed);
    stop();
    trace::deregistered(shown_, pins());
  }

  // No call shows us that a program closes an io_uring, which ends its buffers.
  [[nodiscard]] bool is_closed() const { return ring_.get() >= 0 && !ring_.is_open_in_program(); }

  const void* const device;  // whose close ends it, or null

 private:
  [[nodiscard]] bool is_traced() const override { return !is_closed(); }
  [[nodiscard]] bool pins() const { return shown_.kind != trace::Kind::kDmaBuf; }

  const trace::Registration shown_;
  KeptDescriptor ring_;
  sanitizer::Key key_;
};

// By owner and lkey. All bytes zero is an empty one. Its functions need the lock.
class ReportedTable {
 public:
  void add(uintptr_t owner, const trace::Registration& registration, bool peers_can_write,
           const void* device = nullptr) try {
    if (all_ == nullptr) all_ = new std::remove_pointer_t<decltype(all_)>;
    all_->try_emplace({owner, registration.lkey}, owner, registration, peers_can_write, device);
  } catch (const std::bad_alloc&) {
    return;  // it goes unreported, and the program goes on
  }
  void remove(uintptr_t owner, uint64_t first = 0, uint64_t end = UINT64_MAX) {
    if (empty()) return;
    all_->erase(all_->lower_bound({owner, first}), all_->lower_bound({owner, end}));
  }
  void remove_all_of(const void* device) {
    if (empty()) return;
    std::erase_if(*all_, [&](const auto& one) { return one.second.device == device; });
  }
  // Returns how many owners are left.
  size_t remove_closed() {
    size_t open = 0;
    for (uintptr_t next = 0; !empty();) {
      const auto first = all_->lower_bound({next, 0});
      if (first == all_->end()) break;
      const uintptr_t owner = first->first.first;
      first->second.is_closed() ? remove(owner) : void(++open);
      if ((next = owner + 1) == 0) break;
    }
    return open;
  }
  [[nodiscard]] bool empty() const { return all_ == nullptr || all_->empty(); }

  Lock<LockRank::kHandle> lock;  // no hook takes it

 private:
  std::map<std::pair<uintptr_t, uint64_t>, Reported>* all_ = nullptr;  // never freed
};

}  // namespace pinwatch::preload
