#include "notifier/release.h"

#include "notifier/companions.h"
#include "notifier/kernel_source.h"
#include "notifier/ladder.h"
#include "notifier/process.h"
#include "notifier/trace.h"

namespace pinwatch::notifier {
namespace {

using Stage = Change::Stage;

// Unregistering walks every resident page. For many, the trip through the reader is cheaper.
bool cheaper_to_stop(Range pages) {
  constexpr size_t kFew = size_t{4} << 20;
  if (pages.size() <= kFew) return true;
  unsigned char resident = 1;
  sys::call(SYS_mincore, round_down(pages.start + pages.size() / 2, page_size()), 1, &resident);
  return (resident & 1) == 0;
}

PINWATCH_THREAD_LOCAL Range current_scope;
PINWATCH_THREAD_LOCAL uint32_t begun = 0;

class Bait final : public Watch {
  bool changed(const Change& /*change*/, bool /*first*/) override { return false; }
  [[nodiscard]] trace::Registration describe() const override { return {}; }
};

}  // namespace

constinit const PageSet& watched_pages = process.registry.watched_pages();
constinit const std::atomic<bool>& confirmations_wanted = process.wants_confirmations;

Release::Release(Range scope)
    : scope_(hooks_wanted() ? scope : Range{}),
      outer_(current_scope),
      nested_(outer_.contains(scope)) {
  ++begun;
  if (scope_.empty()) return;
  ticket_ = process.announcements.open(scope_);
  current_scope = scope_;
}

Release::~Release() {
  if (scope_.empty()) return;
  if (stopped_ && !gone_) process.registry.resume_kernel_events(scope_);
  // While the announcement is open, the reader can tell that its event is an echo.
  if (trace::active()) process.gate.wait_for_reader();
  current_scope = outer_;
  process.announcements.close(ticket_);
  if (posted_ && outer_.empty()) companions::call(&Companion::released);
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
  // Stopping part of a mapping splits it, which matters only if it is to be moved.
  if (change.ends_mapping() && pages == scope_ && kernel::alive() &&
      (cause == PINWATCH_MOVED ? !process.whole_mappings.load() : cheaper_to_stop(pages))) {
    stopped_ |= process.registry.stop_kernel_events(pages);
  }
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
  gone_ |= change.ends_mapping() && pages == scope_;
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

bool Release::unsplit() {
  if (scope_.empty() || !kernel::remove_if_ours(scope_)) return false;
  stopped_ = true;
  return true;
}

bool Release::files_are_watched() { return process.registry.watches_files(); }

uint32_t Release::count() { return begun; }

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

bool reaches_note_free(Range bytes, void (*call)(void*)) {
  Bait bait;
  const bool listed = process.registry.list(bait, bytes, nullptr);
  call(bytes.pointer());
  const bool reached = listed && process.registry.forget_changes(bait);
  process.registry.unlist(bait);
  return reached;
}

}  // namespace pinwatch::notifier
