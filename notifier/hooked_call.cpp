#include "notifier/hooked_call.h"

#include "base/containers/handoff_stack.h"
#include "notifier/hook_status.h"
#include "notifier/notifier.h"
#include "notifier/running_sources.h"
#include "notifier/userfaultfd/whole_mappings.h"

namespace pinwatch::notifier {
namespace {

using Stage = Change::Stage;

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

HookedCall::HookedCall(Range scope) : scope_(hooks_wanted() ? scope : Range{}) {
  if (!scope_.empty()) ticket_ = process.in_flight.open(scope_);
}

HookedCall::~HookedCall() {
  if (scope_.empty()) return;
  pause_.resume();
  // While the unmap is in flight, a source can see that its event is a duplicate.
  if (trace::active()) sources::wait_for_delivery(kBriefWait);
  process.ended_calls.fetch_add(1);
  process.in_flight.close(ticket_);
  if (posted_) hook_callbacks::call(&HookCallbacks::after_call);
}

void HookedCall::expect(Range pages, uint32_t cause) {
  if (scope_.empty()) return;
  // The unwinder cannot run after the call, which may have unmapped a loaded object.
  if (trace::wants_all_changes()) origin();
  if (process.registry.may_touch_registered(pages)) pause_kernel_events(pages, cause);
  if (process.registry.may_watch(pages)) post_expected(pages, cause);
}

void HookedCall::pause_kernel_events(Range pages, uint32_t cause) {
  if (cause != PINWATCH_DISCARDED) note_mapping_change(pages);
  if (!whole_mappings::in_use()) return;
  // So that the record has no mapping that a raw call has ended.
  sources::wait_for_delivery(kBriefWait);
  if (cause != PINWATCH_DISCARDED) return pause_.for_unmap(pages);
  if (!pause_.is_on()) pause_.for_discard(scope_);  // process_madvise comes here for each range
}

bool HookedCall::unregister_scope() {
  if (scope_.empty() || whole_mappings::add_to_source(scope_) != 0) return false;
  if (!posted_) post_expected(scope_, PINWATCH_REQUESTED);
  note_mapping_change(scope_);
  if (const auto record = process.registry.try_lock_mappings()) record->remove(scope_);
  whole_mappings::remove_from_source(scope_);
  return true;
}

const trace::Origin* HookedCall::origin() {
  if (!trace::active()) return nullptr;
  if (!origin_) trace::capture(origin_.emplace());
  return &*origin_;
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

void HookedCall::confirm(Range pages, uint32_t cause, bool certain) {
  if (scope_.empty() || pages.empty()) return;
  const Change change{.range = pages,
                      .cause = cause,
                      .source = PINWATCH_FROM_HOOK,
                      .stage = Stage::kAfter,
                      .certain = certain,
                      .origin = origin_ ? &*origin_ : nullptr};
  if (change.ends_mapping() && pages == scope_) pause_.note_that_pages_are_gone();
  if (process.wants_confirmations.load(std::memory_order_relaxed) &&
      process.registry.may_watch(pages)) {
    shown_ |= process.registry.post(change);
  }
  if (!shown_ && trace::wants_all_changes()) trace::memory_change(change.traced());
}

bool HookedCall::files_are_watched() { return process.registry.watches_files(); }

void note_new_pages(Range pages) {
  if (!process.registry.may_watch(pages) || !hooks_wanted()) return;
  sources::wait_for_delivery(kBriefWait);  // the source's event, if there is one, is more exact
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

void note_mapping_change(Range pages) {
  process.registry.post(
      {.range = pages, .source = PINWATCH_FROM_HOOK, .reach = Change::Reach::kNone},
      Registry::kNoWait);
}

}  // namespace pinwatch::notifier
