#include "notifier/notifier.h"

#include <cerrno>

#include "notifier/gpu/gpu.h"
#include "notifier/hook_status.h"
#include "notifier/registry.h"
#include "notifier/source.h"
#include "trace/trace.h"

namespace pinwatch::notifier {
namespace {

bool wait_for_in_flight_unmaps(Range range) {
  fence_after_exchange();  // that of the registry's unlock; pairs with InFlightUnmaps::open()
  return sys::poll_until(kBriefWait, [&] { return !registry.in_flight.overlaps(range); });
}

// Waits for every unmap that began before the watch was inserted. One that reaches the watch
// meanwhile belongs to the address's previous owner, so the watch starts afresh.
bool wait_for_earlier_changes(Watch& watch, Source* to_probe) {
  for (int attempt = 0; attempt < 4; ++attempt) {
    if (!wait_for_in_flight_unmaps(watch.range().pages())) return false;
    if (to_probe != nullptr && !sources::probe(*to_probe) && sources::running() != nullptr) {
      return false;
    }
    wait_for_events();
    if (!watch.was_notified()) return true;
    const std::lock_guard guard(registry);
    watch.leave_unarmed();
  }
  return false;
}

MappingInfo look_at(Range pages, Range callers_pages, bool pins) {
  return pins ? MappingInfo::of_pinned(pages, callers_pages)
              : MappingInfo::of(pages, MappingInfo::Images::kAsk);
}

// The source for a watch on a file that needs only its unmaps, or null. userfaultfd turns
// fault-around off for the whole mapping, and unregistering walks all of its pages, which costs
// many times a registration. So the hooks serve a registration where they can, and a small part of
// a mapping gets no source.
Source* source_for_unmaps(Range pages, const Subscription& subscription) {
  const bool is_worth_it = pages.size() >= subscription.memory.mappings.size() / 16 &&
                           (!subscription.pins || !mode().hooks_suffice);
  return is_worth_it ? sources::running() : nullptr;
}

int connect_sources(Watch& watch, const Subscription& subscription) {
  const MappingInfo& memory = subscription.memory;
  const Range pages = watch.range().pages();
  Source* source = sources::running();
  // The module also watches holes and device memory, for the owners that keep a watch there.
  const bool is_module = source != nullptr && mode().module;
  int error = is_module ? source->subscribe(watch, subscription) : 0;
  if (!memory.all_mapped) return -EFAULT;
  if (error != 0 || memory.unknown || memory.device_memory) return -EOPNOTSUPP;
  // Inserted before the checks, so that a hook that sees a truncation or a patcher finds the watch.
  if (memory.has_inode) {
    const std::lock_guard guard(registry);
    registry.insert_in_file_list(watch, memory);
  }
  if (is_module) return 0;

  const bool needs_only_unmaps = memory.others_can_discard && watch.needs_only_unmaps(memory);
  if (needs_only_unmaps) source = source_for_unmaps(pages, subscription);
  if (memory.file_backed && !mode().watches_files && (!needs_only_unmaps || memory.system_v)) {
    return -EOPNOTSUPP;
  }
  if (memory.has_inode && !wait_for_in_flight_unmaps(InFlightUnmaps::kFiles)) return -EAGAIN;
  error = source != nullptr ? source->subscribe(watch, subscription) : -EOPNOTSUPP;
  if (error != 0 && source != nullptr) sources::probe(*source);  // which notices if it is lost
  if (error != 0 && !mode().hooks_suffice) return -EOPNOTSUPP;
  if (subscription.callers_pages.contains(pages)) return 0;

  std::unique_lock guard(registry);
  const Registry::Extra extra = registry.check_extra_pages(watch, subscription.callers_pages);
  guard.unlock();
  if (extra != Registry::Extra::kUnseen) return extra == Registry::Extra::kRefused ? -EAGAIN : 0;
  // Registering skips holes, and unwatched pages can come and go. A single mapping has no holes.
  const MappingInfo now = look_at(pages, subscription.callers_pages, subscription.pins);
  return now.first_mapping.range.contains(pages) ? 0 : -EAGAIN;
}

}  // namespace

trace::Reason Armed::reason() const {
  using trace::Reason;
  if (error != -EOPNOTSUPP) return Reason::kChanging;
  return memory.device_memory ? Reason::kDeviceMemory : Reason::kUnwatchable;
}

Armed arm(Watch& watch, Range range, Range callers_range, Purpose purpose, Registers registers) {
  check_hooks();
  const trace::Origin origin = trace::captured(trace::Caller::kMayWait);
  const Range pages = range.pages();
  const Range callers_pages = callers_range.pages();
  const bool pins = purpose != Purpose::kWatch;
  std::unique_lock guard(registry);
  registry.insert(watch, range, callers_range, origin.stack);
  uint64_t changes = registry.mapping_changes();
  std::optional<Mapping> known = pins ? registry.recall(pages) : std::nullopt;
  guard.unlock();

  // Without a probe, the event of an earlier raw call may still come and invalidate the watch. A
  // cache can bear that, unless the watch has pages that are not the caller's, or a guard that
  // revokes a key may rely on it.
  Source* const source = sources::running();
  const bool bears_late_events =
      purpose == Purpose::kCache && callers_pages == pages && !holds(kWantsConfirmations);
  const bool probes =
      source != nullptr &&
      (!bears_late_events || (known ? mode().always_probes : source->may_report(pages)));
  const bool is_quiet = wait_for_earlier_changes(watch, probes ? source : nullptr);
  if (const uint64_t now = registry.mapping_changes();
      std::exchange(changes, now) != now && known) {
    guard.lock();
    known = registry.recall(pages);
    guard.unlock();
  }

  Armed armed{-EAGAIN, known && is_quiet ? MappingInfo::recalled(*known, pages)
                                         : look_at(pages, callers_pages, pins)};
  if (!armed.memory.all_mapped) watch.note_holes();
  if (!is_quiet && armed.memory.all_mapped) return armed;
  armed.error =
      connect_sources(watch, {armed.memory, callers_pages, pins, registers == Registers::kNext});
  if (armed.error != 0) return armed;
  watch.note_connected();
  if (source == nullptr && pins && !armed.memory.remembered) {
    guard.lock();
    registry.remember(armed.memory, changes);
  }
  return armed;
}

void note_registered(Watch& watch, Paging paging) {
  if (watch.mark_id() != kNoMark) watch.source()->note_registered(watch, paging);
}

bool prepare_to_pin(Watch& watch) {
  return watch.mark_id() == kNoMark || watch.source()->prepare_to_pin(watch);
}

int arm_guard(Watch& watch, Range range, Sharing& sharing, bool is_pinned, int attempts) {
  int error = -EAGAIN;
  for (; error == -EAGAIN && attempts != 0; --attempts) {
    const gpu::Memory on_gpu = gpu::find(range);
    const Armed armed =
        on_gpu ? Armed{gpu::arm(watch, range.intersection(on_gpu.buffers), on_gpu), {}}
               : arm(watch, range, range, is_pinned ? Purpose::kRegistration : Purpose::kWatch,
                     Registers::kNext);
    note_registered(watch, is_pinned ? Paging::kPinned : Paging::kOnDemand);
    sharing = on_gpu ? Sharing{.shared = on_gpu.shared} : armed.memory.sharing();
    const bool is_armed = armed.error == 0 || armed.error == -EOPNOTSUPP;
    if (is_armed && watch.publish()) return armed.error;
    error = is_armed ? -EAGAIN : armed.error;
    disarm(watch);
  }
  return error;
}

// Under the lock no change can come between the two steps.
void arm_guard_within(Watch& watch, Range range, const Watch& outer) {
  const std::lock_guard guard(registry);
  registry.insert(watch, range, range, trace::Stack::kNone);
  watch.set_source(nullptr, outer.mark_id());
  watch.publish();
}

void arm_without_source(Watch& watch, Range range) {
  const trace::Origin origin = trace::captured(trace::Caller::kMayWait);
  std::unique_lock guard(registry);
  registry.insert(watch, range, range, origin.stack);
  watch.note_that_it_needs_no_source();
  guard.unlock();
  Source* const source = mode().always_probes ? sources::running() : nullptr;
  wait_for_earlier_changes(
      watch, source != nullptr && source->may_report(range.pages()) ? source : nullptr);
}

void disarm(Watch& watch) {
  if (!watch.is_inserted()) return;
  if (trace::active()) wait_for_events();  // or the trace could miss an unmap
  {
    const std::lock_guard guard(registry);
    registry.erase(watch);
  }
  Source* const source = watch.source() != nullptr ? watch.source() : sources::running();
  if (source != nullptr) source->unsubscribe(watch);
  watch.set_source(nullptr);
}

void want_confirmations() {
  if (!holds(kWantsConfirmations)) observe(kWantsConfirmations);
}

void wait_for_events() {
  sources::probe_module();
  sources::wait_for_reported_changes();
}

void wait_for_unmarked_events() { sources::wait_for_reported_changes(); }

bool is_valid(Watch& watch) {
  sources::wait_for_reported_changes(watch.range());
  return watch.valid() &&
         (watch.mark_id() == kNoMark || watch.source()->still_valid(watch, watch.range()));
}

bool may_use(Watch& watch, Range part) {
  sources::wait_for_reported_changes(watch.range());
  if (!watch.valid()) return false;
  Source* const source = watch.source();
  return source != nullptr ? source->still_valid(watch, part) : !mode().always_probes;
}

void EventLock::lock() { registry.lock(); }
void EventLock::unlock() { registry.unlock(); }

void request_invalidation(Range range) {
  Change change = Change::precaution(range, PINWATCH_FROM_CALLER);
  change.origin = trace::captured();
  registry.forget_mapping(range.pages());  // the caller may be about to replace it by a raw call
  if (!registry.post(change) && trace::wants_all_changes()) trace::memory_change(change.traced());
}

}  // namespace pinwatch::notifier
