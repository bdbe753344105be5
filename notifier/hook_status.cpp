#include "notifier/hook_status.h"

#include "base/containers/handoff_stack.h"
#include "notifier/hook_callbacks.h"
#include "notifier/registry.h"
#include "runtime/worker.h"

namespace pinwatch::notifier {
namespace {

constinit HandoffStack<HookCallbacks> all_callbacks;

}  // namespace

void hook_callbacks::add(HookCallbacks& callbacks) {
  if (!callbacks.added.exchange(true)) all_callbacks.push(callbacks);
}

void hook_callbacks::call(void (*HookCallbacks::*which)()) {
  for (const HookCallbacks* some = all_callbacks.top(); some != nullptr;
       some = some->next_in_stack) {
    if (some->*which == nullptr) continue;
    const SavedErrno saved;
    const checks::InHook in_hook;
    (some->*which)();
  }
}

void trust_hooks(bool allocator_makes_raw_calls) {
  observe(kCallsReachHooks | fact(kRawAllocator, allocator_makes_raw_calls));
  slow_path.lower(SlowPathFlags::kHooksNotTrusted);
}

// The mode comes first. A miss inserts its watch and then reads the mode, so one sees the other.
void suspend_hooks() {
  if ((facts.fetch_and(~uint32_t{kCallsReachHooks}) & kCallsReachHooks) == 0) return;
  if (!mode().module) slow_path.raise(SlowPathFlags::kHooksNotTrusted);
  registry.post(Change::hooks_are_not_enough());
}

void check_hooks() {
  if (!holds(kCallsReachHooks) && hooks_wanted() && hook_functions.check != nullptr) {
    hook_functions.check();
  }
}

void check_hooks_soon() {
  hook_callbacks::call(&HookCallbacks::before_call);  // for the watches that suspend_hooks() ended
  worker::tidy_later();
}

}  // namespace pinwatch::notifier
