// The part of the registry that follows glibc's free, after which glibc may unmap or discard pages
// without calling any hook. Watch::Frees has the three ways in which a watch is protected.
#include "notifier/process.h"

namespace pinwatch::notifier {
namespace {

// So many of a heap's highest buffers are looked for again after they were freed. Each costs its
// next owner one hit under the lock.
constexpr size_t kKeptAtTheTop = 6;

}  // namespace

void Registry::find_heaps() {
  const std::lock_guard guard(*this);
  heaps_.start();
}

// The part of `pages` that no watch and no allocated buffer needs any more leaves the set.
void Registry::stop_following(Range pages) {
  watches_.for_each_gap(
      pages,
      [](const Watch& other) { return other.frees_ == Frees::kAll ? other.pages() : Range{}; },
      [&](Range gap) {
        allocated_.for_each_gap(gap, [&](Range rest) { followed_.remove(rest); });
      });
}

// A trace needs every free, to say which one the kernel's event belongs to.
void Registry::choose_frees(Watch& watch, Range callers_range, bool outlives_free) {
  const Mode now = mode();
  watch.in_lasting_heap_ = now.follows_free && !watch.in_file_list_ && heaps_.have(watch.pages());
  const bool may_ignore_frees = watch.in_lasting_heap_ || watch.mark_id_ != kNoMark;
  if (!may_ignore_frees || watch.after_free() == Watch::AfterFree::kInvalidate) return;
  if (watch.source_ != nullptr) {
    if (watch.notes_ == nullptr) watch.frees_ = Frees::kNone;
  } else if (outlives_free && now.knows_heap_tops && note_allocated(callers_range)) {
    const Range above{watch.pages().end - page_size(), heaps_.heap_of(watch.pages()).end};
    if (!watch.widened_ ||
        (trims_.load() == 0 && allocated_.overlaps(above) && note_maybe_free(watch.pages()))) {
      watch.frees_ = Frees::kAtTheTop;
    }
  }
  if (watch.frees_ != Frees::kAll) stop_following(watch.pages());
}

void Registry::learn_heap_of(Range block) {
  if (!mode().follows_free) return;
  watches_.for_each(heaps_.learn_heap_of(block), [&](Watch& watch) {
    // The extra pages of a watch may be marked already, and then stay so until they are used.
    if (watch.connected_ && watch.source_ != nullptr) choose_frees(watch, {}, false);
  });
}

bool Registry::note_allocated(Range bytes) {
  if (!followed_.add(bytes.pages(), arena_)) return false;
  allocated_.add(bytes);
  return allocated_.contains(bytes);
}

bool Registry::note_maybe_free(Range pages) {
  maybe_free_.add(pages);
  return maybe_free_.contains(pages);
}

// Any free that overlaps a buffer ends all of it, since a caller may have rounded its range.
bool Registry::forget_allocated(const Change& change, bool is_late) {
  bool shown = false;
  for (Range part; !(part = allocated_.first_part(change.range)).empty();) {
    const Range buffer = allocated_.run_at(part.start);
    allocated_.remove(buffer);
    stop_following(buffer.pages());
    const Range heap = heaps_.heap_of(buffer);
    const size_t above = allocated_.count(heap.after(buffer), kKeptAtTheTop);
    Change loss{.range = {},
                .cause = PINWATCH_FREED,
                .source = PINWATCH_FROM_HOOK,
                .origin = change.origin};
    // A late change may have come before a malloc_trim that has ended by now.
    if (!note_maybe_free(buffer.pages()) || is_late || trims_.load() != 0) loss.range = buffer;
    if (above == 0) {
      const Range below = allocated_.run_before(buffer.start).intersection(heap);
      loss.range =
          loss.range.hull({below.empty() ? heap.start : below.pages().end, buffer.pages().end});
    }
    watches_.for_each(loss.range, [&](Watch& watch) {
      if (watch.frees_ == Frees::kAtTheTop) shown |= invalidate(watch, loss);
    });
    if (above == kKeptAtTheTop) continue;
    watches_.for_each(buffer, [&](Watch& watch) {
      if (watch.frees_ == Frees::kAtTheTop && watch.valid()) mark_for_revalidation(watch, buffer);
    });
  }
  return shown;
}

// Returns whether the watch stays valid.
bool Registry::survives_free(Watch& watch, const Change& change) {
  if (watch.frees_ != Frees::kAll) return true;
  if (watch.after_free() == Watch::AfterFree::kInvalidate) return false;
  if (watch.notes_ != nullptr && change.origin != nullptr) watch.notes_->last_free = *change.origin;
  return (watch.source_ != nullptr && mark_for_revalidation(watch, change.range)) ||
         watch.after_free() == Watch::AfterFree::kKeep;
}

bool Registry::invalidate_freed_pages(const Change& change) {
  bool shown = false;
  for (Range pages; !(pages = maybe_free_.first_part(change.range)).empty();) {
    maybe_free_.remove(pages);
    allocated_.for_each_gap(pages, [&](Range gap) {
      watches_.for_each(gap, [&](Watch& watch) {
        if (watch.frees_ == Frees::kAtTheTop) shown |= invalidate(watch, change);
      });
    });
  }
  return shown;
}

bool Registry::mark_for_revalidation(Watch& watch, Range part) {
  if (watch.revalidate_.load(std::memory_order_relaxed) == nullptr) {
    const size_t bytes = watch.bitmap_bytes();
    void* words = bytes > sizeof(Bits::Word) ? arena_.borrow(bytes) : &watch.small_revalidate_;
    if (words == nullptr) return false;
    watch.revalidate_.store(static_cast<Bits::Word*>(words));
  }
  Bits(watch.revalidate_.load(std::memory_order_relaxed)).assign(watch.page_bits(part), true);
  watch.state_.fetch_or(Watch::kNeedsRevalidation);  // pairs with the load in needs_revalidation()
  return true;
}

bool Registry::needs_revalidation(const Watch& watch, Range part) {
  const uint64_t state = watch.flags();
  if ((state & Watch::kAlwaysRevalidate) != 0) return true;
  return (state & Watch::kNeedsRevalidation) != 0 &&
         Bits(watch.revalidate_.load()).any(watch.page_bits(part));
}

void Registry::mark_revalidated(Watch& watch, Range callers_range) {
  if ((watch.state_.load() & Watch::kNeedsRevalidation) == 0) return;
  const std::lock_guard guard(*this);
  if (watch.frees_ == Frees::kAtTheTop && watch.valid()) note_allocated(callers_range);
  const Bits bits(watch.revalidate_.load(std::memory_order_relaxed));
  // Pairs with the fence in may_use(): whoever finds a bit cleared sees what our probe let in.
  std::atomic_thread_fence(std::memory_order_release);
  bits.assign(watch.page_bits(callers_range), false);
  if (!bits.any(watch.page_bits(watch.range()))) watch.state_.fetch_and(~Watch::kNeedsRevalidation);
}

}  // namespace pinwatch::notifier
