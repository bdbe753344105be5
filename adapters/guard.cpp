#include "adapters/guard.h"

#include <algorithm>
#include <mutex>

#include "adapters/preload.h"
#include "cache/client.h"
#include "notifier/notifier.h"
#include "trace/trace.h"

namespace pinwatch::preload {
namespace {

bool is_final(int error) { return error != -EAGAIN && error != -ENOMEM; }

bool has_no_mapping(Range pages) {
  Mapping next;
  const int error = MappingReader().find(pages.start, next);
  return error == -ENOENT || (error == 0 && !next.range.overlaps(pages));
}

// Only what is still registered now has leaked. A handler that is registered this early runs after
// the destructors of all libraries.
[[gnu::constructor]] void load() {
  const auto report_exit = [](int /*status*/, void* /*argument*/) {
    if (notifier::fork_generation() == 0) return;
    trace::write({{.type = trace::Type::kExit}, {}});
    trace::flush();
  };
  if (trace::active()) on_exit(report_exit, nullptr);
}

}  // namespace

bool Remainder::remove(Range gone) {
  bool overlapped = false;
  for (Range& piece : pieces_) {
    if (!piece.overlaps(gone)) continue;
    overlapped = true;
    const Range low = piece.before(gone);
    const Range high = piece.after(gone);
    if (low.empty() || high.empty()) {
      piece = low.hull(high);
    } else if (auto* spare = std::ranges::find_if(pieces_, &Range::empty); spare != pieces_.end()) {
      piece = low;
      *spare = high;
    }
  }
  return overlapped;
}

bool Remainder::empty() const { return std::ranges::all_of(pieces_, &Range::empty); }

bool Remainder::contains(Range bytes) const {
  return std::ranges::any_of(pieces_, [&](Range piece) { return piece.contains(bytes); });
}

bool notifier_runs() {
  static constinit std::atomic<bool> failed{false};  // relaxed
  if (!failed.load(std::memory_order_relaxed) && notifier::start() == 0) return true;
  failed.store(true, std::memory_order_relaxed);
  summary::note(summary::Adapter::kVerbs, kCannotStart);
  return false;
}

bool Guard::start(const trace::Registration& registration, bool revocable,
                  const pinwatch_region* leased, bool is_pinned) {
  if (registration.range.empty() || !notifier_runs()) return true;
  if (trace::active() && leased == nullptr && is_traced()) trace::count_registration();
  notifier::want_confirmations();
  registration_ = registration;
  registration_.in_use = true;
  revocable_ = revocable;
  has_lost_.store(false);
  last_call_.store(nullptr, std::memory_order_relaxed);
  unreported_ = present_ = Remainder(registration.range);
  is_pinned_ = is_pinned;
  if (is_final(cache::arm_guard(*this, registration.range, leased, memory_, is_pinned))) {
    return true;
  }
  trace::slowdown(trace::Reason::kChanging);
  return false;
}

// The memory may have gone since the first try.
bool Guard::try_again() {
  const Range pages = registration_.range.pages();
  const int error = notifier::arm_guard(*this, registration_.range, memory_, is_pinned_, 1);
  if (error == -EFAULT && revocable_ && !memory_.shared && has_no_mapping(pages)) all_gone();
  return is_final(error);
}

// A key on shared memory is never revoked, so only the trace has a use for its events.
bool Guard::needs_only_unmaps(const notifier::MappingInfo& memory) const {
  return memory.shared && !trace::active();
}

void Guard::stop() { notifier::disarm(*this); }

std::optional<trace::Event> Guard::stale_use(Range bytes) const {
  bytes = bytes.intersection(registration_.range);
  if (!has_lost_.load() || bytes.empty()) return std::nullopt;
  // The same memory may have been mapped there again, which no call shows.
  if (registration_.is_on_gpu() && memory_.shared) return std::nullopt;
  notifier::EventLock events;
  const std::lock_guard guard(events);
  if (present_.contains(bytes)) return std::nullopt;
  return trace::Event{{.type = trace::Type::kStaleKey,
                       .cause = last_loss_.cause,
                       .source = last_loss_.source,
                       .range = bytes,
                       .registration = registration_,
                       .call = trace::CallName(last_loss_.call)},
                      {.released_at = last_loss_.origin.stack}};
}

bool Guard::changed(const notifier::Change& change, bool /*first*/) {
  using Stage = notifier::Change::Stage;
  // The module reports a hooked call before its hook does, but not before that has said it is
  // coming.
  if (const char* call = change.call != nullptr ? change.call : change.system_call) {
    last_call_.store(call, std::memory_order_relaxed);
  }
  if (change.stage == Stage::kBefore || change.stage == Stage::kDuplicate) return false;
  const bool lost = change.takes_pages(memory_.in_a_file) && present_.remove(change.range);
  if (lost) {
    last_loss_ = change;
    has_lost_.store(true);
  }
  // Another mapping of shared memory, here or in another process, still shows what a peer writes.
  const bool revoke = lost && revocable_ && !memory_.shared && present_.empty();
  if (revoke) {
    registration_.revoked = true;
    all_gone();
  }
  return (unreported_.remove(change.range) || revoke) && is_traced();
}

}  // namespace pinwatch::preload
