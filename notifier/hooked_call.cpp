#include "notifier/hooked_call.h"

#include "base/linux/mappings.h"
#include "notifier/hook_callbacks.h"
#include "notifier/hook_status.h"
#include "notifier/registry.h"
#include "notifier/source.h"

namespace pinwatch::notifier {

namespace {

using Stage = Change::Stage;

// In glibc 2.28 free ends in a jump to munmap, and so leaves no frame. But a block that has a
// mapping of its own has that mapping's size in its second word, with bit 1 set.
bool is_a_block_of_glibcs(Range pages) {
  size_t word = 0;
  return is_resident(pages.start) && sys::read_safely(word, pages.start + sizeof(word)) > 0 &&
         word == (pages.size() | 2);
}

}  // namespace

HookedCall::HookedCall(Range scope, const char* name)
    : scope_(hooks_wanted() ? scope : Range{}), name_(name) {
  if (!scope_.empty()) ticket_ = registry.in_flight.open(scope_);
}

HookedCall::~HookedCall() {
  if (scope_.empty()) return;
  pause_.resume();
  // While the unmap is in flight, a source can see that its event is a duplicate.
  if (trace::active()) sources::wait_for_delivery(kBriefWait);
  registry.count_mapping_change();
  registry.in_flight.close(ticket_);
  if (posted_) hook_callbacks::call(&HookCallbacks::after_call);
}

void HookedCall::expect(Range pages, uint32_t cause) {
  if (scope_.empty()) return;
  // The unwinder cannot run after the call, which may have unmapped a loaded object.
  if (trace::wants_all_changes()) origin();
  const bool discards = cause == PINWATCH_DISCARDED;
  if (!discards) registry.forget_mapping(pages);
  pause_.begin(discards ? scope_ : pages, discards);
  if (registry.may_watch(pages)) post_expected(pages, cause);
}

bool HookedCall::unregister_scope() {
  return !scope_.empty() && whole_mappings::Pause::unregister_for_good(scope_, [&] {
    if (!posted_) post_expected(scope_, PINWATCH_REQUESTED);
  });
}

trace::Origin HookedCall::origin() {
  if (origin_.thread == 0 && trace::active()) {
    origin_ = trace::capture();
    origin_.through_glibc = origin_.through_glibc || is_a_block_of_glibcs(scope_);
  }
  return origin_;
}

void HookedCall::post_expected(Range pages, uint32_t cause) {
  const Change change{.range = pages,
                      .cause = cause,
                      .source = PINWATCH_FROM_HOOK,
                      .stage = Stage::kBefore,
                      .origin = origin(),
                      .system_call = name_};
  shown_ |= registry.post(change);
  posted_ = true;
  hook_callbacks::call(&HookCallbacks::before_call);
}

void HookedCall::expect_in_file(FileId file, Range offsets) {
  if (scope_.empty() || offsets.empty() || !files_are_watched()) return;
  shown_ |= registry.post({.range = offsets,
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
                      .origin = origin_};
  if (change.ends_mapping() && pages == scope_) pause_.note_that_pages_are_gone();
  if (holds(kWantsConfirmations) && registry.may_watch(pages)) {
    shown_ |= registry.post(change);
  }
  if (!shown_ && trace::wants_all_changes()) trace::memory_change(change.traced());
}

bool HookedCall::files_are_watched() { return registry.watches_files(); }

void note_new_pages(Range pages) {
  if (!hooks_wanted()) return;
  registry.forget_mapping(pages);
  if (!registry.may_watch(pages)) return;
  sources::wait_for_delivery(kBriefWait);  // the source's event, if there is one, is more exact
  // The module has seen the unmap, but a hook may not wait for its events to be delivered.
  registry.post({.range = pages,
                 .cause = PINWATCH_UNMAPPED,
                 .source = mode().module ? PINWATCH_FROM_KERNEL : PINWATCH_FROM_HOOK,
                 .certain = true,
                 .reach = Change::Reach::kStillValid});
  // A source may have notified the watches already, but it cannot notify a middleware.
  hook_callbacks::call(&HookCallbacks::before_call);
  hook_callbacks::call(&HookCallbacks::after_call);
}

}  // namespace pinwatch::notifier
