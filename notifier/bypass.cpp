#include "notifier/hook_status.h"

#include <mutex>

#include "base/scoped.h"
#include "notifier/notifier.h"
#include "notifier/process.h"

namespace pinwatch::notifier {
namespace {

// A child inherits these two, as it does the code that they stand for. note_bypass() pairs with
// follow_deep_objects().
constinit std::atomic<bool> bypassed_for_good{false};
constinit std::atomic<bool> deep_objects{false};  // note_deep_load() pairs with has_deep_objects()

struct State {
  std::atomic<RebindDeepObjects*> rebind{nullptr};  // follow_deep_objects() pairs with its users
  PerThread<bool> loading;
  Lock<LockRank::kBypass>
      lock;  // comes before the registry's; no hook that a signal handler may call takes it
  size_t bypasses = 0;
};
PINWATCH_FORK_WIPED(State, state);

void begin_bypass() {
  {
    const std::lock_guard guard(state.lock);
    if (state.bypasses++ != 0) return;
    // This comes first. A miss inserts its watch and then reads the mode, so one sees the other.
    observe(kHooksBypassed);
    process.registry.post(Change::hooks_are_not_enough());
  }
  hook_callbacks::call(&HookCallbacks::before_call);
}

void end_bypass() {
  const std::lock_guard guard(state.lock);
  if (--state.bypasses != 0) return;
  // Any block may have gone to glibc's free unseen meanwhile.
  if (mode().follows_free) {
    process.registry.post({.range = Range::everything(),
                           .cause = PINWATCH_FREED,
                           .source = PINWATCH_FROM_HOOK,
                           .stage = Change::Stage::kBefore});
  }
  end_of_bypass();
}

}  // namespace

void follow_deep_objects(RebindDeepObjects* rebind) {
  state.rebind.store(rebind);  // first, so that a load that ends meanwhile is rebound by its thread
  Rebound result = Rebound::kAll;
  if (has_deep_objects() && rebind != nullptr) {
    sys::poll_until(sys::kSecond, [&] { return (result = rebind()) != Rebound::kTryLater; });
  }
  if (result != Rebound::kAll || bypassed_for_good.load()) begin_bypass();
}

void note_bypass() {
  if (!bypassed_for_good.exchange(true)) begin_bypass();
}

void note_deep_load() {
  deep_objects.store(true);
  if (state.loading.find() != nullptr) return;
  if (state.loading.add() != nullptr) return begin_bypass();
  note_bypass();
}

bool has_deep_objects() { return deep_objects.load(); }

void rebind_deep_objects() {
  if (!has_deep_objects() || bypassed_for_good.load()) return;
  const SavedErrno saved;
  RebindDeepObjects* const rebind = state.rebind.load();
  const Rebound result = rebind != nullptr ? rebind() : Rebound::kAll;
  if (result == Rebound::kNotAll) return note_bypass();
  bool* const loading = state.loading.find();
  if (loading == nullptr || result != Rebound::kAll) return;
  state.loading.remove(loading);
  end_bypass();
}

void rebind_new_objects() {
  if (process.rebind_new_objects != nullptr && !process.rebind_new_objects()) note_bypass();
  rebind_deep_objects();
}

}  // namespace pinwatch::notifier
