#include "notifier/registry.h"

#include "notifier/process.h"
#include "notifier/upkeep.h"
#include "notifier/userfaultfd/whole_mappings.h"
#include "trace/trace.h"

namespace pinwatch::notifier {
namespace {

using Stage = Change::Stage;

}  // namespace

bool Registry::lock_for(sys::Nanos timeout) {
  if (interrupted_its_holder()) return false;
  bool* const near = near_lock_.add();
  const bool is_a_hooks_wait = timeout == kHookTimeout;
  if (!lock_.try_lock_for(is_a_hooks_wait && holder_is_stuck_.load() ? kNoWait : timeout)) {
    if (is_a_hooks_wait) holder_is_stuck_.store(true);
    near_lock_.remove(near);
    return false;
  }
  holder_is_stuck_.store(false, std::memory_order_relaxed);
  backlog_.drain([this](const Change& change) { apply(change); });
  return true;
}

void Registry::lock() { lock_for(sys::kNever); }

void Registry::unlock() {
  do {
    lock_.unlock();
    near_lock_.remove(near_lock_.find());
  } while (backlog_.pending() && lock_for(kNoWait));
}

bool Registry::may_watch(Range pages, sys::Nanos timeout) {
  if (!watched_.may_overlap(pages)) return false;
  const auto locked = try_lock_mappings(timeout);
  return !locked || watches_.first(pages) != nullptr;
}

bool Registry::post(const Change& change, sys::Nanos timeout) {
  if (lock_for(timeout)) {
    const std::lock_guard guard(*this, std::adopt_lock);
    return apply(change);
  }
  backlog_.push(change);
  if (lock_for(kNoWait)) unlock();  // the holder may have left before the push
  return false;
}

bool Registry::apply(const Change& change) {
  if (change.reach == Change::Reach::kNone) {
    registered_.known().forget(change.range);  // the kernel does not report all such calls
    return false;
  }
  if (change.reach >= Change::Reach::kGpu) return gpu_.apply(change);
  if (change.in_file) return apply_to_file(change);
  bool shown = change.source == PINWATCH_FROM_CALLER && gpu_.notify(change);
  watches_.for_each(change.range, [&](Watch& watch) {
    if (reaches(change, watch)) shown |= apply(watch, change);
  });
  if (std::exchange(saw_raw_discard_, false)) apply(Change::hooks_are_not_enough());
  if (change.source == PINWATCH_FROM_KERNEL && !mode().module) record_kernel_event(change, shown);
  return shown;
}

bool Registry::apply_to_file(const Change& change) {
  bool shown = false;
  in_files_.for_each([&](Watch& watch) {
    Change local = change;
    local.range = watch.pages();
    if (watch.file_ != kAnyFile && change.file != kAnyFile) {
      const Range offsets = local.range.rebased(local.range.start, watch.file_offset_);
      if (watch.file_ != change.file || !offsets.overlaps(change.range)) return;
      local.range = offsets.intersection(change.range).rebased(offsets.start, local.range.start);
    }
    if (local.range.overlaps(watch.range())) shown |= apply(watch, local);
  });
  return shown;
}

void Registry::record_kernel_event(const Change& change, bool shown) {
  if (whole_mappings::in_use()) {
    registered_.apply_kernel_event(change);
  }
  if (change.stage == Stage::kOnly) {
    if (change.cause == PINWATCH_DISCARDED) discarding_.add(change.range);
    if (!shown && change.cause != PINWATCH_REQUESTED && trace::wants_all_changes()) {
      trace::memory_change(change.traced());
    }
  }
}

bool Registry::reaches(const Change& change, const Watch& watch) {
  if (change.only_for != kNoMark) return change.only_for == watch.mark_id_;
  switch (change.reach) {
    case Change::Reach::kStillValid:
      return (watch.flags() & Watch::kInvalid) == 0 && !watch.had_holes_;
    case Change::Reach::kSeenByHooksOnly:
      return (watch.source_ == nullptr || watch.file_backed_) && watch.mark_id_ == kNoMark;
    case Change::Reach::kCached:
      return !watch.waits_for_unmap();
    case Change::Reach::kFollowingProtection:
      return watch.follows_protection();
    default:
      return true;
  }
}

bool Registry::apply(Watch& watch, const Change& change) {
  // A widened watch may have taken the new pages in before the hook could report them.
  if (change.reach == Change::Reach::kStillValid && !watch.widened_) note_raw_call(watch, change);
  if (change.source == PINWATCH_FROM_KERNEL && change.cause != PINWATCH_REQUESTED &&
      change.stage == Stage::kOnly) {
    note_raw_call(watch, change);
  }
  return invalidate(watch, change);
}

// No hook has reported the change. If a hit could have used the pages without a probe, the program
// makes raw calls that matter. Only after an unmap can another thread get the address too early, so
// a discard makes no hit probe.
void Registry::note_raw_call(const Watch& watch, const Change& change) {
  if (watch.mark_id_ != kNoMark || watch.source_ == nullptr || watch.flags() != 0 ||
      !mode().hooks) {
    return;
  }
  if (change.cause != PINWATCH_DISCARDED) return observe(kRawUnmapSeen);
  saw_raw_discard_ |= mode().hooks_suffice;
  observe(kRawDiscardSeen);
}

bool Registry::invalidate(Watch& watch, const Change& change) {
  PINWATCH_ASSERT(watch.inserted_);
  const uint64_t before = watch.state_.fetch_or(Watch::kInvalid);
  if ((before & Watch::kUnpublished) != 0) return false;
  if (!watch.changed(change, (before & Watch::kInvalid) == 0)) return false;
  if (trace::Status* status = trace::own_status()) {
    status->invalidations.fetch_add(1, std::memory_order_relaxed);
  }
  if (!trace::active()) return false;
  trace::invalidation(change.traced(), watch.describe(), watch.registered_at_);
  return true;
}

void Registry::begin_watch(Watch& watch, Range range, trace::Stack registered_at) {
  PINWATCH_ASSERT(!watch.inserted_ && watch.source_ == nullptr);
  watch.state_.store(Watch::kUnpublished);
  watch.key = range;
  watch.inserted_ = true;
  watch.connected_ = watch.file_backed_ = watch.had_holes_ = false;
  watch.sharing_ = {};
  watch.on_gpu_ = false;
  watch.registered_at_ = registered_at;
}

void Registry::insert(Watch& watch, Range range, trace::Stack registered_at) {
  const std::lock_guard guard(*this);
  begin_watch(watch, range, registered_at);
  watches_.insert(watch);
  watched_.add(watch.pages());
}

void Registry::insert_on_gpu(Watch& watch, Range range, trace::Stack registered_at) {
  const std::lock_guard guard(*this);
  begin_watch(watch, range, registered_at);
  gpu_.insert(watch);
}

bool Registry::forget_changes(Watch& watch) {
  if ((watch.state_.load() & Watch::kInvalid) == 0) return false;
  const std::lock_guard guard(*this);
  watch.state_.store(Watch::kUnpublished);
  return true;
}

void Registry::insert_in_file_list(Watch& watch, const MappingInfo& memory) {
  const std::lock_guard guard(*this);
  watch.file_ = memory.file;
  watch.file_offset_ = memory.file_offset;
  watch.file_backed_ = memory.file_backed;
  watch.sharing_ = memory.sharing();
  watch.in_file_list_ = true;
  in_files_.append(watch);
  file_watches_.fetch_add(1);
}

void Registry::note_holes(Watch& watch) {
  const std::lock_guard guard(*this);
  watch.had_holes_ = true;
}

bool Registry::note_source(Watch& watch, Source& source, Range mappings, bool anonymous) {
  const std::lock_guard guard(*this);
  watch.source_ = &source;
  if (mappings.empty()) return false;
  const bool had_them = registered_.all().contains(mappings);
  registered_.add(mappings, anonymous);
  return had_them;
}

void Registry::note_mark(Watch& watch, MarkId id, Source* source) {
  const std::lock_guard guard(*this);
  watch.mark_id_.store(id, std::memory_order_relaxed);
  if (watch.source_ != source) watch.source_ = source;  // a published watch's is read with no lock
}

// Pages outside the caller's range may be free memory of the allocator. Those that a valid watch
// covers are safe. The others are safe only if no raw discard can be under way, which the module
// would see.
Registry::Extra Registry::check_extra_pages(Watch& watch, Range callers_pages) {
  const std::lock_guard guard(*this);
  discarding_.remove(callers_pages);
  watch.connected_ = true;
  watch.widened_ = !callers_pages.contains(watch.pages());
  if (!watch.widened_ || watch.mark_id_ != kNoMark) return Extra::kNone;
  bool unseen = false;
  bool refused = false;
  const auto covered_by = [](const Watch& other) {
    return other.connected_ && other.valid() ? other.pages() : Range{};
  };
  for (const Range extra :
       {watch.pages().before(callers_pages), watch.pages().after(callers_pages)}) {
    watches_.for_each_gap(extra, covered_by, [&](Range gap) {
      unseen = true;
      refused |= discarding_.has_lost_addresses() || discarding_.overlaps(gap);
    });
  }
  if (refused) return Extra::kRefused;
  return unseen ? Extra::kUnseen : Extra::kNone;
}

bool Registry::erase(Watch& watch, bool may_leave_them) {
  if (!watch.inserted_) return false;
  const std::lock_guard guard(*this);
  const Range pages = watch.pages();
  watch.state_.store(Watch::kUnpublished | Watch::kInvalid);
  watch.inserted_ = false;
  if (watch.on_gpu_) return gpu_.erase(watch), false;
  watches_.remove(watch);
  Source* const source = std::exchange(watch.source_, nullptr);
  watch.mark_id_.store(kNoMark, std::memory_order_relaxed);
  // A watch on a file that only the hooks serve has kept another's mappings registered.
  const bool has_whole_mappings = source != nullptr
                                      ? !source->is_marking
                                      : watch.in_file_list_ && registered_.all().overlaps(pages);
  watched_.remove(pages);
  if (watch.in_file_list_) {
    watch.in_file_list_ = false;
    in_files_.remove(watch);
    file_watches_.fetch_sub(1);
  }
  return has_whole_mappings && !(may_leave_them && upkeep::remove_later(registered_, pages));
}

Range Registry::unwatched_run_at(uintptr_t address) {
  const std::lock_guard guard(*this);
  const Range run = registered_.all().run_at(address);
  return watches_.first(run) == nullptr ? run : Range{};
}

// Under the lock, because a new watch is inserted before it registers its mappings. A hook whose
// call is in flight there or beside them may be about to register a part again, so the worker then
// tries later.
void Registry::unregister(Range run, Range mappings) {
  const std::lock_guard guard(*this);
  if (watches_.first(mappings) != nullptr) return;
  if (registered_.all().run_at(run.start) != run ||
      process.in_flight.overlaps(mappings.with_edges())) {
    upkeep::remove_later(registered_, mappings);
    return;
  }
  // They may have the program's own userfaultfd, which older kernels would let us remove.
  if (whole_mappings::add_to_source(mappings) == 0) whole_mappings::remove_from_source(mappings);
  registered_.remove(mappings);
}

}  // namespace pinwatch::notifier
