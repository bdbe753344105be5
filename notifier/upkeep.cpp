#include "notifier/upkeep.h"

#include "notifier/hook_status.h"
#include "notifier/notifier.h"
#include "notifier/process.h"
#include "notifier/userfaultfd/whole_mappings.h"
#include "runtime/worker.h"

namespace pinwatch::notifier {
namespace upkeep {
namespace {

constexpr sys::Nanos kDelay = 100 * sys::kMillisecond;

struct State {
  std::atomic<bool> added{false};    // publishes nothing
  std::atomic<bool> running{false};  // publishes nothing
  std::atomic<sys::Nanos> due{0};    // 0 if there is no work; schedule() pairs with run()
};
PINWATCH_FORK_WIPED(State, state);

Range take_unneeded(Range within) {
  const auto record = process.registry.try_lock_mappings(sys::kNever);
  const Range pages = record->unneeded().first_part(within);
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
    check_hooks();
    // Upwards only, because pages that cannot be unregistered yet are left for the next time.
    Range rest = Range::everything();
    for (Range pages; !(pages = take_unneeded(rest)).empty(); rest = rest.after(pages)) {
      whole_mappings::remove_unwatched(pages);
    }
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

void schedule() {
  if (state.due.load() != 0) return;
  state.due.store(sys::now() + kDelay);
  worker::wake();
}

}  // namespace upkeep

void use_worker() {
  static constinit upkeep::Task task;
  if (!upkeep::state.added.exchange(true)) upkeep::state.running.store(worker::add(task));
}

}  // namespace pinwatch::notifier
