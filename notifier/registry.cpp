#include "notifier/registry.h"

#include "trace/trace.h"

namespace pinwatch::notifier {

using Stage = Change::Stage;

constinit ForkWiped<Registry> registry;

bool Registry::lock_for(sys::Nanos timeout) {
  if (interrupted_its_holder()) return false;
  const bool is_a_hooks_wait = timeout == kHookTimeout;
  if (!lock_.try_lock_for(is_a_hooks_wait && holder_is_stuck_.load() ? kNoWait : timeout)) {
    if (is_a_hooks_wait) holder_is_stuck_.store(true);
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
  } while (backlog_.pending() && lock_for(kNoWait));
}

bool Registry::may_watch(Range pages) {
  if (!watched_.may_overlap(pages)) return false;
  const Guard guard = try_lock(kNoWait);
  return !guard || watches_.first(pages) != nullptr;
}

bool Registry::post(const Change& change, sys::Nanos timeout) {
  if (const Guard guard = try_lock(timeout)) return apply(change);
  backlog_.push(change);
  if (lock_for(kNoWait)) unlock();  // the holder may have left before the push
  return false;
}

// This never goes through the backlog, which would send the hits on other memory to the lock.
void Registry::forget_mapping(Range pages) {
  count_mapping_change();
  if (!known_.may_touch(pages)) return;
  if (const Guard guard = try_lock()) return known_.remove(pages);
  must_forget_mappings_.store(true);
}

// The newest mapping stays out of the known ones, where each mmap and munmap would pay for it.
void Registry::note_newest_mapping(Range pages) {
  const Guard guard = try_lock(kNoWait);
  if (!guard) return;
  changes_at_newest_ = mapping_changes();  // first, since a new mode moves it afterwards
  newest_mapping_ = mode().has_only_hooks() ? pages : Range{};
}

std::optional<Mapping> Registry::recall(Range pages) {
  if (must_forget_mappings_.load() && must_forget_mappings_.exchange(false)) {
    known_.remove(Range::everything());
  }
  if (const auto* const known = known_.find(pages)) return known->value;
  if (!newest_mapping_.contains(pages) || changes_at_newest_ != mapping_changes()) return {};
  const Mapping newest{.range = newest_mapping_, .readable = true, .writable = true};
  if (!pages.contains(newest.range)) {  // so more misses are likely
    remember(MappingInfo::recalled(newest, pages), changes_at_newest_);
  }
  return newest;
}

// Neither userfaultfd nor a hook reports the end of every System V segment.
void Registry::remember(const MappingInfo& memory, uint64_t changes) {
  const Mapping& mapping = memory.first_mapping;
  if (!memory.all_mapped || memory.device_memory || mapping.backing == Backing::kSystemV) return;
  known_.assign(mapping.range, mapping);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // pairs with forget_mapping()
  if (in_flight.overlaps(mapping.range) || mapping_changes() != changes) {
    known_.remove(mapping.range);
  }
}

bool Registry::apply(const Change& change) {
  if (change.in_file) return apply_to_file(change);
  bool shown = false;
  watches_.for_each(change.range, [&](Watch& watch) {
    if (!reaches(change, watch)) return;
    note_raw_call(watch, change);
    shown |= invalidate(watch, change);
  });
  if (std::exchange(saw_raw_discard_, false)) apply(Change::hooks_are_not_enough());
  const bool is_the_kernels = change.source == PINWATCH_FROM_KERNEL && !mode().module;
  if ((is_the_kernels && change.ends_mapping()) ||
      (change.is_a_precaution() && change.range == Range::everything())) {
    count_mapping_change();
    known_.remove(change.range);
  }
  if (!is_the_kernels) return shown;
  if (const auto note = note_kernel_event.load()) note(change);
  if (change.stage != Stage::kOnly || change.is_a_precaution()) return shown;
  if (change.cause == PINWATCH_DISCARDED) discarding_.add(change.range);
  if (!shown && trace::wants_all_changes()) trace::memory_change(change.traced());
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
    if (local.range.overlaps(watch.range())) shown |= invalidate(watch, local);
  });
  return shown;
}

bool Registry::reaches(const Change& change, const Watch& watch) {
  // The GPU source notifies its watches itself.
  if (watch.on_gpu_) return change.source == PINWATCH_FROM_CALLER;
  if (change.only_for != kNoMark) return change.only_for == watch.mark_id_;
  if (!watch.needs_source_ && change.is_a_loss_of_a_source()) return false;
  switch (change.reach) {
    case Change::Reach::kStillValid:
      return !watch.was_notified() && !watch.had_holes_;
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

// If no hook has reported the change, and a hit could have used the pages without a probe, the
// program makes raw calls that matter. Only after an unmap can another thread get the address too
// early, so a discard makes no hit probe.
void Registry::note_raw_call(const Watch& watch, const Change& change) {
  const bool is_the_kernels_alone = change.source == PINWATCH_FROM_KERNEL &&
                                    !change.is_a_precaution() && change.stage == Stage::kOnly;
  // A widened watch may have taken the new pages in before the hook could report them.
  if (!is_the_kernels_alone && (change.reach != Change::Reach::kStillValid || watch.widened_)) {
    return;
  }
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

void Registry::insert(Watch& watch, Range range, Range callers_range, trace::Stack registered_at,
                      bool on_gpu) {
  PINWATCH_ASSERT(!watch.inserted_ && watch.source() == nullptr);
  watch.state_.store(Watch::kUnpublished, std::memory_order_relaxed);
  watch.had_holes_.store(false, std::memory_order_relaxed);
  watch.key = range;
  watch.inserted_ = true;
  watch.connected_ = watch.file_backed_ = false;
  watch.widened_ = !callers_range.pages().contains(range);
  watch.sharing_ = {};
  watch.on_gpu_ = on_gpu;
  watch.needs_source_ = true;
  watch.registered_at_ = registered_at;
  watches_.insert(watch);
  if (on_gpu) return;
  watched_.add(watch.pages());
  discarding_.remove(callers_range.pages());
}

void Registry::insert_in_file_list(Watch& watch, const MappingInfo& memory) {
  watch.file_ = memory.file;
  watch.file_offset_ = memory.file_offset;
  watch.file_backed_ = memory.file_backed;
  watch.sharing_ = memory.sharing();
  in_files_.append(watch);
  file_watches_.fetch_add(1);
}

// Pages outside the caller's range may be free memory of the allocator. Those that a valid watch
// covers are safe. The others are safe only if no raw discard can be under way.
Registry::Extra Registry::check_extra_pages(const Watch& watch, Range callers_pages) const {
  bool unseen = false;
  bool refused = false;
  const auto covered_by = [](const Watch& other) {
    return other.valid() && other.connected_ ? other.pages() : Range{};
  };
  for (const Range extra :
       {watch.pages().before(callers_pages), watch.pages().after(callers_pages)}) {
    watches_.for_each_gap(extra, covered_by, [&](Range gap) {
      unseen = true;
      refused |= discarding_.has_lost_addresses() || discarding_.overlaps(gap);
    });
  }
  if (refused) return Extra::kRefused;
  return unseen ? Extra::kUnseen : Extra::kCovered;
}

void Registry::erase(Watch& watch) {
  watch.state_.store(Watch::kUnpublished | Watch::kInvalid, std::memory_order_release);
  watch.inserted_ = false;
  watches_.remove(watch);
  if (!watch.on_gpu_) watched_.remove(watch.pages());
  if (!watch.sharing_.in_a_file) return;
  in_files_.remove(watch);
  file_watches_.fetch_sub(1);
}

}  // namespace pinwatch::notifier
