#include "notifier/hooked_call.h"

#include "notifier/hook_status.h"
#include "notifier/notifier.h"
#include "notifier/running_sources.h"
#include "notifier/upkeep.h"
#include "notifier/whole_mappings.h"

namespace pinwatch::notifier {
namespace {

using Stage = Change::Stage;

constinit HandoffStack<HookCallbacks> all_callbacks;

class SelfTestWatch final : public Watch {
  bool changed(const Change& /*change*/, bool /*first*/) override { return false; }
  [[nodiscard]] trace::Registration describe() const override { return {}; }
};

}  // namespace

constinit const PageSet& watched_pages = process.registry.watched_pages();
constinit const PageSet& followed_pages = process.registry.followed_pages();
constinit const RegisteredMappings& registered_mappings = process.registry.registered_mappings();
constinit const std::atomic<bool>& confirmations_wanted = process.wants_confirmations;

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

HookedCall::HookedCall(Range scope)
    : scope_(hooks_wanted() ? scope : Range{}),
      innermost_(process.innermost_call, scope_),
      nested_(innermost_.outer().contains(scope)) {
  if (!scope_.empty()) {
    ticket_ = process.in_flight.open(scope_);
  } else if (bool* reached = process.hook_trials.find()) {
    *reached = true;  // a trial is a call that changes nothing
  }
}

HookedCall::~HookedCall() {
  if (scope_.empty()) return;
  pause_.resume();
  // While the unmap is in flight, a source can see that its event is a duplicate.
  if (trace::active()) sources::wait_for_delivery();
  process.ended_calls.fetch_add(1);
  process.in_flight.close(ticket_);
  if (posted_ && innermost_.outer().empty()) hook_callbacks::call(&HookCallbacks::after_call);
}

void HookedCall::pause_kernel_events(Range pages, uint32_t cause, const void* caller) {
  if (cause != PINWATCH_DISCARDED) note_mapping_change(pages, cause);
  if (pages != scope_ || nested_ || !whole_mappings::in_use()) return;
  sources::wait_for_delivery();  // so that the record has no mapping that a raw call has ended
  if (cause == PINWATCH_DISCARDED) {
    pause_.for_discard(pages,
                       process.allocator_code.contains(Range::clamped(address_of(caller), 1)));
  }
  if (cause == PINWATCH_UNMAPPED || cause == PINWATCH_REPLACED) pause_.for_unmap(pages);
}

void HookedCall::prepare_remap(bool to_fixed_address) {
  if (!scope_.empty() && !nested_ && whole_mappings::in_use() &&
      registered_mappings.may_touch(scope_)) {
    pause_.for_remap(scope_, to_fixed_address);
  }
}

void HookedCall::resume_kernel_events() { pause_.resume(); }

void HookedCall::note_resized(Range pages) const {
  if (!scope_.empty() && registered_mappings.may_touch(scope_)) join_resized_mapping(pages);
}

bool HookedCall::leave_to_the_program() {
  if (scope_.empty() || whole_mappings::add_to_source(scope_) != 0) return false;
  post_expected(scope_, PINWATCH_REQUESTED);
  note_mapping_change(scope_, PINWATCH_REPLACED);
  if (const auto record = process.registry.try_lock_mappings()) record->remove(scope_);
  whole_mappings::remove_from_source(scope_);
  return true;
}

const trace::Origin* HookedCall::origin() {
  if (!trace::active()) return nullptr;
  if (!std::exchange(has_origin_, true)) trace::capture(origin_);
  return &origin_;
}

void HookedCall::post_expected(Range pages, uint32_t cause) {
  const Change change{.range = pages,
                      .cause = cause,
                      .source = PINWATCH_FROM_HOOK,
                      .stage = Stage::kBefore,
                      .origin = origin()};
  shown_ |= process.registry.post(change);
  posted_ = true;
  hook_callbacks::call(&HookCallbacks::before_call);
}

void HookedCall::expect_in_file(FileId file, Range offsets) {
  if (scope_.empty() || offsets.empty() || !files_are_watched()) return;
  shown_ |= process.registry.post({.range = offsets,
                                   .cause = PINWATCH_DISCARDED,
                                   .source = PINWATCH_FROM_HOOK,
                                   .in_file = true,
                                   .file = file,
                                   .origin = origin()});
  hook_callbacks::call(&HookCallbacks::before_call);
}

void HookedCall::post_confirmed(Range pages, uint32_t cause, bool certain) {
  if (scope_.empty() || pages.empty()) return;
  Change change{.range = pages,
                .cause = cause,
                .source = PINWATCH_FROM_HOOK,
                .stage = Stage::kAfter,
                .certain = certain};
  if (change.ends_mapping() && pages == scope_) pause_.note_that_pages_are_gone();
  if (nested_) return;
  if (process.wants_confirmations.load(std::memory_order_relaxed) &&
      watched_pages.overlaps(pages)) {
    change.origin = origin();
    shown_ |= process.registry.post(change);
  }
  if (!shown_ && trace::wants_all_changes()) {
    change.origin = origin();
    trace::memory_change(change.traced());
  }
}

bool HookedCall::files_are_watched() { return process.registry.watches_files(); }

void invalidate_reused_pages(Range pages) {
  if (!hooks_wanted()) return;
  sources::wait_for_delivery();  // the source's event, if there is one, is more exact
  // The module has seen the unmap, but a hook may not wait for its events to be delivered.
  process.registry.post({.range = pages,
                         .cause = PINWATCH_UNMAPPED,
                         .source = has_module() ? PINWATCH_FROM_KERNEL : PINWATCH_FROM_HOOK,
                         .certain = true,
                         .reach = Change::Reach::kStillValid});
  // A source may have notified the watches already, but it cannot notify a middleware.
  hook_callbacks::call(&HookCallbacks::before_call);
  hook_callbacks::call(&HookCallbacks::after_call);
}

void note_mapping_change(Range pages, uint32_t cause) {
  process.registry.post(
      {.range = pages, .cause = cause, .source = PINWATCH_FROM_HOOK, .reach = Change::Reach::kNone},
      upkeep::may_have_suspensions() ? Registry::kHookTimeout : Registry::kNoWait);
}

HeapTrim::HeapTrim() {
  process.registry.begin_trim();
  if (!mode().knows_heap_tops) return;
  trace::Origin origin;
  process.registry.post({.range = Range::everything(),
                         .cause = PINWATCH_FREED,
                         .source = PINWATCH_FROM_HOOK,
                         .origin = trace::captured(origin),
                         .reach = Change::Reach::kFreedPages});
}

HeapTrim::~HeapTrim() { process.registry.end_trim(); }

void note_free(Range bytes, bool in_thread_arena) {
  if (!hooks_wanted()) return;
  trace::Origin origin;
  process.registry.post({.range = bytes,
                         .cause = PINWATCH_FREED,
                         .source = PINWATCH_FROM_HOOK,
                         .in_thread_arena = in_thread_arena,
                         .origin = trace::captured(origin)});
  hook_callbacks::call(&HookCallbacks::before_call);
}

void note_unhooked_unmap(Range pages) {
  // For watched pages, the kernel or note_free() has reported it.
  if (!hooks_wanted() || pages.empty() || watched_pages.overlaps(pages)) return;
  trace::Origin origin;
  trace::capture(origin);
  trace::memory_change({.range = pages,
                        .cause = PINWATCH_UNMAPPED,
                        .source = PINWATCH_FROM_HOOK,
                        .origin = &origin});
}

bool reaches_a_hooked_call(void (*call)(const void*), const void* argument) {
  const PerThread<bool>::Scope trial(process.hook_trials, false);
  call(argument);
  return trial.has_value() && *process.hook_trials.find();
}

bool reaches_note_free(Range bytes, void (*call)(void*)) {
  SelfTestWatch watch;
  const bool inserted = process.registry.insert(watch, bytes, nullptr);
  call(bytes.pointer());
  const bool reached = inserted && process.registry.forget_changes(watch);
  process.registry.erase(watch);
  return reached;
}

}  // namespace pinwatch::notifier
