#include "notifier/registry.h"

#include <mutex>

#include "notifier/kernel_source.h"
#include "notifier/process.h"
#include "notifier/status.h"
#include "notifier/trace.h"

namespace pinwatch::notifier {
namespace {

using Stage = Change::Stage;

size_t doubt_bytes(Range pages) { return Bits::bytes_for(pages.units().size()); }

}  // namespace

bool Registry::lock_for(sys::Nanos patience) {
  if (interrupted_its_holder()) return false;
  bool* const near = near_lock_.add();
  if (!lock_.try_lock_for(patience)) {
    near_lock_.remove(near);
    return false;
  }
  apply_backlog();
  return true;
}

void Registry::lock() { lock_for(sys::kNever); }

void Registry::unlock() {
  do {
    lock_.unlock();
    near_lock_.remove(near_lock_.find());
  } while (backlog_.pending() && lock_for(kNoPatience));
}

void Registry::apply_backlog() {
  backlog_.drain(process.gate, [this](const Change& change) { apply(change); });
}

bool Registry::post(const Change& change, sys::Nanos patience) {
  if (lock_for(patience)) {
    const std::lock_guard guard(*this, std::adopt_lock);
    return apply(change);
  }
  backlog_.push(change, process.gate);
  if (lock_for(kNoPatience)) unlock();  // the holder may have left before the push
  return false;
}

bool Registry::apply(const Change& change) {
  bool shown = false;
  if (change.in_file) {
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
  watches_.for_each(change.range, [&](Watch& watch) {
    if (reaches(change, watch)) shown |= apply(watch, change);
  });
  if (change.source == PINWATCH_FROM_KERNEL) registered_.apply_kernel_event(change, arena_);
  if (change.source == PINWATCH_FROM_KERNEL && change.stage == Stage::kOnly) {
    if (change.cause == PINWATCH_DISCARDED) {
      discards_unknown_ |= !discarding_.add(change.range, arena_);
    }
    if (!shown && change.cause != PINWATCH_REQUESTED && trace::wants_all_releases()) {
      trace::release(change);
    }
  }
  return shown;
}

bool Registry::reaches(const Change& change, const Watch& watch) {
  switch (change.reach) {
    case Change::Reach::kUntold:
      return (watch.flags() & Watch::kInvalid) == 0 && !watch.had_holes_;
    case Change::Reach::kSeenByHooksOnly:
      return (!watch.registered_ || watch.named_) && watch.after_free() != Watch::AfterFree::kKeep;
    case Change::Reach::kFollowingProtection:
      return watch.follows_protection();
    default:
      return true;
  }
}

bool Registry::apply(Watch& watch, Change change) {
  if (change.cause == PINWATCH_FREED && watch.after_free() != Watch::AfterFree::kInvalidate) {
    if (watch.notes_ != nullptr && change.origin != nullptr) {
      watch.notes_->last_free = *change.origin;
    }
    if (watch.registered_ && doubt(watch, change.range)) return false;
    if (watch.after_free() == Watch::AfterFree::kKeep) return false;
  }
  // A widened watch may have taken the new pages in before the hook could tell of them.
  if (change.reach == Change::Reach::kUntold && !watch.widened_ &&
      unexplained(watch, change.range)) {
    process.gate.raise(Gate::kAlwaysProbe);
  }
  if (change.source == PINWATCH_FROM_KERNEL && change.cause != PINWATCH_REQUESTED) {
    if (change.stage == Stage::kOnly && unexplained(watch, change.range)) {
      process.gate.raise(Gate::kAlwaysProbe);
    } else if (watch.notes_ != nullptr && doubts(watch, change.range)) {
      change.origin = &watch.notes_->last_free;  // the kernel does not say who did it
    }
  }
  const uint64_t before = watch.state_.fetch_or(Watch::kInvalid);
  if ((before & Watch::kUnpublished) != 0) return false;
  if (!watch.changed(change, (before & Watch::kInvalid) == 0)) return false;
  if (trace::Status* status = trace::own_status()) {
    status->invalidations.fetch_add(1, std::memory_order_relaxed);
  }
  if (!trace::active()) return false;
  trace::invalidation(change, watch.describe(),
                      watch.notes_ != nullptr ? &watch.notes_->registered_at : nullptr);
  return true;
}

// Whether a hit could have used these pages without a probe. If so, someone makes raw calls.
bool Registry::unexplained(const Watch& watch, Range part) {
  const uint64_t state = watch.flags();
  if (!watch.registered_ || (state & ~Watch::kDoubtful) != 0) return false;
  return state == 0 || !Bits(watch.doubt_.load()).all(watch.doubt_bits(part));
}

bool Registry::doubt(Watch& watch, Range part) {
  if (watch.doubt_.load(std::memory_order_relaxed) == nullptr) {
    const size_t bytes = doubt_bytes(watch.pages());
    void* words = bytes > sizeof(Bits::Word) ? arena_.borrow(bytes) : &watch.small_doubt_;
    if (words == nullptr) return false;
    watch.doubt_.store(static_cast<Bits::Word*>(words));
  }
  Bits(watch.doubt_.load(std::memory_order_relaxed)).assign(watch.doubt_bits(part), true);
  watch.state_.fetch_or(Watch::kDoubtful);  // pairs with the load in doubts()
  return true;
}

bool Registry::doubts(const Watch& watch, Range part) {
  const uint64_t state = watch.flags();
  if ((state & Watch::kAlwaysDoubtful) != 0) return true;
  return (state & Watch::kDoubtful) != 0 && Bits(watch.doubt_.load()).any(watch.doubt_bits(part));
}

void Registry::clear_doubt(Watch& watch, Range handed) {
  if ((watch.state_.load() & Watch::kDoubtful) == 0) return;
  const std::lock_guard guard(*this);
  const Bits bits(watch.doubt_.load(std::memory_order_relaxed));
  // Pairs with the fence in may_use(): whoever finds a bit cleared sees what our probe let in.
  std::atomic_thread_fence(std::memory_order_release);
  bits.assign(watch.doubt_bits(handed), false);
  if (!bits.any(watch.doubt_bits(watch.range()))) watch.state_.fetch_and(~Watch::kDoubtful);
}

bool Registry::list(Watch& watch, Range range, const trace::Stack* registered_at) {
  const std::lock_guard guard(*this);
  watch.state_.store(Watch::kUnpublished);
  watch.key = range;
  watch.listed_ = true;
  watch.trusted_ = watch.named_ = watch.had_holes_ = false;
  watch.sharing_ = {};
  watches_.insert(watch);
  if (registered_at != nullptr) {
    watch.notes_ = static_cast<Watch::Notes*>(arena_.borrow(sizeof(Watch::Notes)));
    if (watch.notes_ != nullptr) watch.notes_->registered_at = *registered_at;
  }
  return watched_.add(watch.pages(), arena_);
}

bool Registry::forget_changes(Watch& watch) {
  if ((watch.state_.load() & Watch::kInvalid) == 0) return false;
  const std::lock_guard guard(*this);
  watch.state_.store(Watch::kUnpublished);
  return true;
}

void Registry::list_file(Watch& watch, const Survey& memory) {
  const std::lock_guard guard(*this);
  watch.file_ = memory.file;
  watch.file_offset_ = memory.file_offset;
  watch.named_ = memory.named;
  watch.sharing_ = memory.sharing();
  watch.in_file_list_ = true;
  in_files_.append(watch);
  file_watches_.fetch_add(1);
}

void Registry::note_holes(Watch& watch) {
  const std::lock_guard guard(*this);
  watch.had_holes_ = true;
}

void Registry::note_registered(Watch& watch, Range mappings, bool anonymous) {
  const std::lock_guard guard(*this);
  watch.registered_ = true;
  registered_.add(mappings, anonymous, arena_);
}

// Pages that the caller did not hand over may be free memory of the allocator. A valid watch
// vouches for those that it covers. The others are unseen, and good only if no discard can be under
// way. Under glibc any of them may be released with no further call of free.
Registry::Extra Registry::trust(Watch& watch, Range handed, bool always_doubtful) {
  const std::lock_guard guard(*this);
  discarding_.remove(handed);
  if (always_doubtful) watch.state_.fetch_or(Watch::kAlwaysDoubtful);
  watch.trusted_ = true;
  watch.widened_ = !handed.contains(watch.pages());
  if (!watch.widened_) return Extra::kNone;
  bool unseen = false;
  bool refused = false;
  const auto vouched = [](const Watch& other) {
    return other.trusted_ && other.valid() ? other.pages() : Range{};
  };
  const auto undoubted = [&](const Watch& other) {
    return other.flags() == 0 ? vouched(other) : Range{};
  };
  for (const Range extra : {watch.pages().before(handed), watch.pages().after(handed)}) {
    watches_.for_each_gap(extra, vouched, [&](Range gap) {
      unseen = true;
      refused |= discards_unknown_ || discarding_.overlaps(gap);
    });
    if (!process.frees_raise_doubt) continue;
    watches_.for_each_gap(extra, undoubted,
                          [&](Range gap) { refused |= !watch.registered_ || !doubt(watch, gap); });
  }
  if (refused) return Extra::kRefused;
  return unseen ? Extra::kUnseen : Extra::kNone;
}

bool Registry::unlist(Watch& watch) {
  if (!watch.listed_) return false;
  const std::lock_guard guard(*this);
  const Range pages = watch.pages();
  watch.state_.store(Watch::kUnpublished | Watch::kInvalid);
  watch.listed_ = false;
  watches_.remove(watch);
  watches_.for_each_gap(
      pages, [](const Watch& other) { return other.pages(); },
      [&](Range gap) { watched_.remove(gap); });
  if (std::exchange(watch.in_file_list_, false)) {
    in_files_.remove(watch);
    file_watches_.fetch_sub(1);
  }
  Bits::Word* words = watch.doubt_.exchange(nullptr, std::memory_order_relaxed);
  if (words != nullptr && words != &watch.small_doubt_) arena_.give_back(words, doubt_bytes(pages));
  watch.small_doubt_.store(0, std::memory_order_relaxed);
  if (watch.notes_ != nullptr) {
    arena_.give_back(std::exchange(watch.notes_, nullptr), sizeof(Watch::Notes));
  }
  return std::exchange(watch.registered_, false);
}

Range Registry::unwatched_run_at(uintptr_t address) {
  const std::lock_guard guard(*this);
  const Range run = registered_.all().run_at(address);
  return watches_.first(run) == nullptr ? run : Range{};
}

// Under the lock, because a new watch is listed before it registers its mappings. A hook that has
// announced a call there or beside them may be about to register a part again.
bool Registry::unregister(Range run, Range mappings) {
  const std::lock_guard guard(*this);
  if (registered_.all().run_at(run.start) != run || watches_.first(mappings) != nullptr ||
      process.announcements.overlaps(mappings.with_edges())) {
    return false;
  }
  kernel::remove_if_ours(mappings);
  registered_.remove(mappings, arena_);
  return true;
}

void Registry::forget_registered_mappings() {
  const std::lock_guard guard(*this);
  registered_.remove(Range::everything(), arena_);
}

}  // namespace pinwatch::notifier
