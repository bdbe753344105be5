#include "notifier/notifier.h"

#include <cerrno>

#include "notifier/gpu/gpu.h"
#include "notifier/hook_status.h"
#include "notifier/marks.h"
#include "notifier/userfaultfd/whole_mappings.h"
#include "trace/trace.h"

namespace pinwatch::notifier {
namespace {

bool wait_for_in_flight_unmaps(Range range) {
  // Pairs with the exchange in InFlightUnmaps::open().
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return sys::poll_until(kBriefWait, [&] { return !process.in_flight.overlaps(range); });
}

// Waits for every unmap that began before the watch was inserted. One that reaches the watch
// meanwhile belongs to the address's previous owner, so the watch starts afresh.
bool wait_for_earlier_changes(Watch& watch, bool probes) {
  for (int attempt = 0; attempt < 4; ++attempt) {
    if (!wait_for_in_flight_unmaps(watch.range().pages())) return false;
    Source* const source = probes ? sources::running() : nullptr;
    if (source != nullptr && !sources::probe(*source) && sources::running() != nullptr) {
      return false;
    }
    wait_for_events();
    if (!process.registry.forget_changes(watch)) return true;
  }
  return false;
}

MappingInfo look_at(Range pages, Range pinned) {
  return pinned.empty() ? MappingInfo::of(pages, MappingInfo::Images::kAsk)
                        : MappingInfo::of_pinned(pages, pinned);
}

// The module also watches holes and device memory, for the owners that keep a watch there.
int connect_module(MarkingSource& source, Watch& watch, Range callers_range,
                   const MappingInfo& memory, Registers registers) {
  const bool registers_next = registers == Registers::kNext;
  const int error = marks::add(source, watch, registers_next ? callers_range.pages() : Range{});
  if (error == 0 && !registers_next) note_registered(watch, Paging::kPinned);
  if (!memory.all_mapped) return -EFAULT;
  if (error != 0 || memory.unknown || memory.device_memory) return -EOPNOTSUPP;
  // The hooks have the stack of a truncation.
  if (memory.has_inode) process.registry.insert_in_file_list(watch, memory);
  process.registry.check_extra_pages(watch, callers_range.pages());
  return 0;
}

// The source for a watch on a file that needs only its unmaps, or null. userfaultfd turns
// fault-around off for the whole mapping, and unregistering walks all of its pages, which costs
// many times a registration. So the hooks serve a registration where they can, and a small part of
// a mapping gets no source.
Source* source_for_unmaps(Range pages, const MappingInfo& memory, Purpose purpose) {
  const bool is_worth_it = pages.size() >= memory.mappings.size() / 16 &&
                           (purpose == Purpose::kWatch || !mode().hooks_suffice);
  return is_worth_it ? sources::running() : nullptr;
}

// Whether a watch on this memory hears of each change that its owner needs, given a source.
bool sees_enough_of_file(const MappingInfo& memory, bool needs_only_unmaps) {
  return !memory.file_backed || mode().watches_files || (needs_only_unmaps && !memory.system_v);
}

int connect_sources(Watch& watch, Range callers_range, const MappingInfo& memory, Purpose purpose,
                    Registers registers) {
  const Range pages = watch.range().pages();
  const Range pinned = purpose != Purpose::kWatch ? callers_range.pages() : Range{};
  if (!memory.all_mapped) process.registry.note_holes(watch);
  if (MarkingSource* const module = marks::running()) {
    return connect_module(*module, watch, callers_range, memory, registers);
  }
  if (!memory.all_mapped) return -EFAULT;
  if (memory.unknown || memory.device_memory) return -EOPNOTSUPP;
  const bool needs_only_unmaps = memory.others_can_discard && watch.needs_only_unmaps(memory);
  Source* const source =
      needs_only_unmaps ? source_for_unmaps(pages, memory, purpose) : sources::running();
  // Inserted before the checks, so that a hook that sees a truncation or a patcher finds the watch.
  if (memory.has_inode) process.registry.insert_in_file_list(watch, memory);
  if (!sees_enough_of_file(memory, needs_only_unmaps)) return -EOPNOTSUPP;
  if (memory.has_inode && !wait_for_in_flight_unmaps(InFlightUnmaps::kFiles)) return -EAGAIN;
  const int error =
      source != nullptr ? whole_mappings::add(watch, *source, memory, pinned) : -EOPNOTSUPP;
  if (error != 0 && source != nullptr) sources::probe(*source);  // which notices if it is lost
  if (error != 0 && !mode().hooks_suffice) return error;
  const Registry::Extra extra = process.registry.check_extra_pages(watch, callers_range.pages());
  if (extra == Registry::Extra::kRefused) return -EAGAIN;
  // Registering skips holes, and unwatched pages can come and go. A single mapping has no holes.
  if (extra == Registry::Extra::kUnseen &&
      !look_at(pages, pinned).first_mapping.range.contains(pages)) {
    return -EAGAIN;
  }
  return 0;
}

trace::Reason reason_for_probe() {
  using trace::Reason;
  if ((process.facts.load() & kStrict) != 0) return Reason::kStrict;
  return mode().hooks ? Reason::kRawUnmap : Reason::kHooksNotTrusted;
}

}  // namespace

trace::Reason Armed::reason() const {
  using trace::Reason;
  if (error != -EOPNOTSUPP) return Reason::kChanging;
  return memory.device_memory ? Reason::kDeviceMemory : Reason::kUnwatchable;
}

Armed arm(Watch& watch, Range range, Range callers_range, Purpose purpose, Registers registers) {
  check_hooks();
  trace::Origin origin{};
  if (trace::active()) trace::capture(origin);
  process.registry.insert(watch, range, origin.stack);
  // Where nothing is registered, an earlier event can come only after a raw mremap. It would
  // invalidate the watch, which a cache can bear, unless the watch has pages that are not the
  // caller's, or a guard that revokes a key may rely on it.
  const bool is_fresh = purpose == Purpose::kCache && callers_range.pages() == range.pages() &&
                        !process.wants_confirmations.load() &&
                        whole_mappings::has_none_of(range.pages());
  const bool quiet = wait_for_earlier_changes(watch, !is_fresh);
  const bool pins = purpose != Purpose::kWatch;
  const auto known =
      quiet && pins && !is_fresh ? whole_mappings::recall(range.pages()) : std::nullopt;
  Armed armed{.memory =
                  known ? *known : look_at(range.pages(), pins ? callers_range.pages() : Range{})};
  if (quiet || !armed.memory.all_mapped) {
    armed.error = connect_sources(watch, callers_range, armed.memory, purpose, registers);
  } else {
    armed.error = -EAGAIN;
  }
  return armed;
}

int arm_guard(Watch& watch, Range range, Sharing& sharing, bool is_pinned, int attempts) {
  int error = -EAGAIN;
  if (const gpu::Memory memory = gpu::find(range)) {
    sharing = {.shared = memory.shared};
    error = gpu::arm(watch, range.intersection(memory.buffers));
    if (error == 0 && !watch.publish()) error = -EAGAIN;
    if (error != 0) disarm(watch);
    return error;
  }
  for (; error == -EAGAIN && attempts != 0; --attempts) {
    const Armed armed = arm(watch, range, range,
                            is_pinned ? Purpose::kRegistration : Purpose::kWatch, Registers::kNext);
    note_registered(watch, is_pinned ? Paging::kPinned : Paging::kOnDemand);
    sharing = armed.memory.sharing();
    const bool is_armed = armed.error == 0 || armed.error == -EOPNOTSUPP;
    if (is_armed && watch.publish()) return armed.error;
    error = is_armed ? -EAGAIN : armed.error;
    disarm(watch);
  }
  return error;
}

void arm_guard_within(Watch& watch, Range range, const Watch& outer) {
  process.registry.insert(watch, range, trace::Stack::kNone);
  if (const MarkId id = Registry::mark_id_of(outer)) process.registry.note_mark(watch, id, nullptr);
  // Only an unmap of a neighbour on the same page can have come in between.
  while (!watch.publish()) process.registry.forget_changes(watch);
}

void disarm(Watch& watch, Again again) {
  if (trace::active()) wait_for_events();  // or the trace could miss an unmap
  const Range pages = watch.range().pages();
  MarkingSource* const module = marks::running();
  const bool is_the_modules = module != nullptr && Registry::source_of(watch) == module;
  const MarkId id = Registry::mark_id_of(watch);
  const bool is_soon =
      again == Again::kSoonIfAFile ? watch.sharing().in_a_file : again == Again::kSoon;
  if (process.registry.erase(watch, is_soon)) whole_mappings::remove_unwatched(pages);
  if (is_the_modules) module->unwatch(id);  // it can sleep, so not under the registry's lock
}

bool sees_own_truncations() { return mode().watches_files; }

void want_confirmations() { process.wants_confirmations.store(true); }

void wait_for_events() {
  if (Source* const module = marks::running()) sources::probe(*module);
  wait_for_unmarked_events();
}

void wait_for_unmarked_events() {
  sources::wait_for_delivery();
  if (slow_path.has_backlog() && !process.registry.interrupted_its_holder()) {
    const std::lock_guard apply_it(process.registry);
  }
}

bool may_use(Watch& watch, Range part) {
  if (!is_valid(watch)) return false;
  if (GpuWatches::has(watch)) return gpu::may_use(watch, part);
  if (!mode().always_probes) return true;
  Source* const source = Registry::source_of(watch);
  if (source == nullptr) return false;
  trace::slowdown(reason_for_probe());
  if (!sources::probe(*source)) return false;
  wait_for_events();
  return watch.valid();
}

void EventLock::lock() { process.registry.lock(); }
void EventLock::unlock() { process.registry.unlock(); }

void request_invalidation(Range range) {
  trace::Origin origin;
  const Change change{.range = range,
                      .cause = PINWATCH_REQUESTED,
                      .source = PINWATCH_FROM_CALLER,
                      .origin = trace::captured(origin)};
  const bool shown = process.registry.post(change);
  if (!shown && trace::wants_all_changes()) trace::memory_change(change.traced());
}

}  // namespace pinwatch::notifier
