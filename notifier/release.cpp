#include "notifier/release.h"

#include "notifier/companions.h"
#include "notifier/kernel_source.h"
#include "notifier/ladder.h"
#include "notifier/process.h"
#include "notifier/trace.h"

namespace pinwatch::notifier {
namespace {

using Stage = Change::Stage;

class Bait final : public Watch {
  bool changed(const Change& /*change*/, bool /*first*/) override { return false; }
  [[nodiscard]] trace::Registration describe() const override { return {}; }
};

}  // namespace

constinit const PageSet& watched_pages = process.registry.watched_pages();
constinit const RegisteredMappings& registered_mappings = process.registry.registered_mappings();
constinit const std::atomic<bool>& confirmations_wanted = process.wants_confirmations;

Release::Release(Range scope)
    : scope_(hooks_wanted() ? scope : Range{}),
      innermost_(process.releasing, scope_),
      nested_(innermost_.outer().contains(scope)) {
  if (!scope_.empty()) {
    ticket_ = process.announcements.open(scope_);
  } else if (bool* reached = process.hook_trials.find()) {
    *reached = true;  // a trial is a call that changes nothing
  }
}

Release::~Release() {
  if (scope_.empty()) return;
  pause_.resume();
  // While the announcement is open, the reader can tell that its event is an echo.
  if (trace::active()) process.gate.wait_for_reader();
  process.ended_releases.fetch_add(1);
  process.announcements.close(ticket_);
  if (posted_ && innermost_.outer().empty()) companions::call(&Companion::released);
}

void Release::pause_kernel_events(Range pages, uint32_t cause) {
  if (pages != scope_ || nested_ || !kernel::alive()) return;
  process.gate.wait_for_reader();  // so that the record has no mapping that a raw call has ended
  if (cause == PINWATCH_DISCARDED) pause_.for_discard(pages);
  if (cause == PINWATCH_UNMAPPED || cause == PINWATCH_REPLACED) pause_.for_unmap(pages);
}

void Release::prepare_remap(bool to_fixed_address) {
  if (!scope_.empty() && !nested_ && kernel::alive() && registered_mappings.may_touch(scope_)) {
    pause_.for_remap(scope_, to_fixed_address);
  }
}

void Release::resume_kernel_events() { pause_.resume(); }

void Release::note_resized(Range pages) const {
  if (!scope_.empty() && registered_mappings.may_touch(scope_)) join_resized_mapping(pages);
}

bool Release::leave_to_the_program() {
  if (scope_.empty() || kernel::add(scope_) != 0) return false;
  post_expected(scope_, PINWATCH_REQUESTED);
  process.registry.with_registered_mappings(
      Registry::kHookPatience,
      [&](RegisteredMappings& registered, Arena& arena) { registered.remove(scope_, arena); });
  kernel::remove(scope_);
  return true;
}

const trace::Origin* Release::origin() {
  if (!trace::active()) return nullptr;
  if (!std::exchange(has_origin_, true)) trace::capture(origin_);
  return &origin_;
}

void Release::post_expected(Range pages, uint32_t cause) {
  const Change change{.range = pages,
                      .cause = cause,
                      .source = PINWATCH_FROM_HOOK,
                      .stage = Stage::kBefore,
                      .origin = origin()};
  shown_ |= process.registry.post(change);
  posted_ = true;
  companions::call(&Companion::posted);
}

void Release::expect_in_file(FileId file, Range offsets) {
  if (scope_.empty() || offsets.empty() || !files_are_watched()) return;
  shown_ |= process.registry.post({.range = offsets,
                                   .cause = PINWATCH_DISCARDED,
                                   .source = PINWATCH_FROM_HOOK,
                                   .in_file = true,
                                   .file = file,
                                   .origin = origin()});
  companions::call(&Companion::posted);
}

void Release::post_confirmed(Range pages, uint32_t cause, bool certain) {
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
  if (!shown_ && trace::wants_all_releases()) {
    change.origin = origin();
    trace::release(change);
  }
}

bool Release::files_are_watched() { return process.registry.watches_files(); }

void tell_watches_of_reuse(Range pages) {
  if (!hooks_wanted()) return;
  process.gate.wait_for_reader();  // its report is the better one, if it has one
  process.registry.post({.range = pages,
                         .cause = PINWATCH_UNMAPPED,
                         .source = PINWATCH_FROM_HOOK,
                         .certain = true,
                         .reach = Change::Reach::kUntold});
  // The reader may have told the watches, but it cannot tell a middleware.
  companions::call(&Companion::posted);
  companions::call(&Companion::released);
}

void note_write_protection(Range pages) {
  trace::Origin origin;
  process.registry.post({.range = pages,
                         .cause = PINWATCH_REQUESTED,
                         .source = PINWATCH_FROM_HOOK,
                         .origin = trace::captured(origin),
                         .reach = Change::Reach::kFollowingProtection});
}

void note_free(Range bytes) {
  if (!hooks_wanted()) return;
  trace::Origin origin;
  process.registry.post({.range = bytes,
                         .cause = PINWATCH_FREED,
                         .source = PINWATCH_FROM_HOOK,
                         .origin = trace::captured(origin)});
  companions::call(&Companion::posted);
}

void note_unhooked_release(Range pages) {
  // For watched pages, the kernel or note_free() has spoken.
  if (!hooks_wanted() || pages.empty() || watched_pages.overlaps(pages)) return;
  trace::Origin origin;
  trace::capture(origin);
  trace::release({.range = pages,
                  .cause = PINWATCH_UNMAPPED,
                  .source = PINWATCH_FROM_HOOK,
                  .origin = &origin});
}

bool reaches_a_release(void (*call)(const void*), const void* argument) {
  const PerThread<bool>::Scope trial(process.hook_trials, false);
  call(argument);
  return trial.has_value() && *process.hook_trials.find();
}

bool reaches_note_free(Range bytes, void (*call)(void*)) {
  Bait bait;
  const bool listed = process.registry.list(bait, bytes, nullptr);
  call(bytes.pointer());
  const bool reached = listed && process.registry.forget_changes(bait);
  process.registry.unlist(bait);
  return reached;
}

}  // namespace pinwatch::notifier
