#include "notifier/upkeep.h"

#include "notifier/notifier.h"
#include "notifier/process.h"
#include "notifier/whole_mappings.h"
#include "runtime/worker.h"

namespace pinwatch::notifier {
namespace upkeep {
namespace {

constexpr sys::Nanos kDelay = 100 * sys::kMillisecond;
constexpr size_t kMostSuspensions = 64;  // each can add two mappings

struct State {
  std::atomic<bool> added{false};          // publishes nothing
  std::atomic<bool> running{false};        // publishes nothing
  std::atomic<sys::Nanos> due{0};          // 0 if there is no work; schedule() pairs with run()
  std::atomic<bool> any_suspended{false};  // publishes nothing
};
PINWATCH_FORK_WIPED(State, state);

void schedule() {
  if (state.due.load() != 0) return;
  state.due.store(sys::now() + kDelay);
  worker::wake();
}

Range take_unneeded() {
  const auto record = process.registry.try_lock_mappings(sys::kNever);
  const Range pages = record->unneeded().first_part(Range::everything());
  record->unneeded().remove(pages);
  return pages;
}

struct Task final : worker::Task {
  [[nodiscard]] bool runs_during_exit() const override { return true; }
  sys::Nanos run() override {
    const sys::Nanos due = state.due.load();
    if (due == 0) return sys::kNever;
    if (sys::now() < due) return due;
    state.due.store(0);
    end_suspensions();
    for (Range pages; !(pages = take_unneeded()).empty();) whole_mappings::remove_unwatched(pages);
    return sys::kNever;
  }
};

}  // namespace

bool remove_later(RegisteredMappings& record, Range pages) {
  if (!state.running.load()) return false;
  record.unneeded().add(pages);
  schedule();
  return true;
}

// An invalid watch may still want the kernel's later events.
bool suspend(Range pages) {
  const auto record = process.registry.try_lock_mappings(Registry::kNoWait);
  if (!record || !state.running.load() || !record->all().contains(pages) ||
      process.registry.watched_pages().overlaps(pages)) {
    return false;
  }
  RangeSet& suspended = record->suspended();
  if (!suspended.touches(pages) &&
      suspended.count(Range::everything(), kMostSuspensions) == kMostSuspensions) {
    return false;
  }
  record->known().forget(pages);
  suspended.add(pages);
  state.any_suspended.store(true);
  schedule();
  return suspended.contains(pages);
}

void forget_suspension(Range mappings) {
  if (!may_have_suspensions()) return;
  if (const auto record = process.registry.try_lock_mappings()) {
    record->suspended().remove(mappings);
  }
}

bool may_have_suspensions() { return state.any_suspended.load(); }

// Under the lock, because a hook takes pages out of the record before it unmaps them. One that has
// not got the lock is in flight, or has left its change in the backlog.
void end_suspensions(Range own) {
  if (!may_have_suspensions()) return;
  const auto record = process.registry.try_lock_mappings();
  if (!record) return schedule();
  RangeSet& suspended = record->suspended();
  Range rest = Range::everything();
  for (Range pages; !(pages = suspended.first_part(rest)).empty(); rest = rest.after(pages)) {
    if (!own.overlaps(pages) && (process.in_flight.overlaps(pages) || slow_path.has_backlog())) {
      continue;
    }
    whole_mappings::add_to_source(pages);
    suspended.remove(pages);
  }
  state.any_suspended.store(suspended.overlaps(Range::everything()));
  if (may_have_suspensions()) schedule();
}

}  // namespace upkeep

void use_worker() {
  static constinit upkeep::Task task;
  if (!upkeep::state.added.exchange(true)) upkeep::state.running.store(worker::add(task));
}

}  // namespace pinwatch::notifier
