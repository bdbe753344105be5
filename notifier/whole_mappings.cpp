#include "notifier/whole_mappings.h"

#include <pthread.h>
#include <sys/mman.h>

#include <tuple>

#include "base/lock.h"
#include "notifier/hooked_call.h"
#include "notifier/running_sources.h"

namespace pinwatch::notifier {
namespace whole_mappings {
namespace {

// Unregistering walks every page, so larger mappings stay registered until they are unmapped.
constexpr size_t kLargestUnregistered = size_t{32} << 20;

// glibc gives each heap of a thread's arena this much address space, aligned to its size.
constexpr size_t kArenaHeap = size_t{64} << 20;
constexpr size_t kToleratedHeapPieces = 16;

// No child may inherit a mapping that a discard has split for the moment.
PINWATCH_FORK_WIPED(ForkDelay, paused_discards);

[[gnu::constructor]] void load() {
  pthread_atfork([] { paused_discards.before_fork(100 * sys::kMillisecond); },
                 [] { paused_discards.after_fork_in_parent(); }, nullptr);
}

// Unregistering walks every resident page. For many, waiting for the reader thread is cheaper.
bool cheaper_to_pause(Range pages) {
  constexpr size_t kFew = size_t{4} << 20;
  if (pages.size() <= kFew) return true;
  unsigned char resident = 1;
  sys::call(SYS_mincore, round_down(pages.start + pages.size() / 2, page_size()), 1, &resident);
  return (resident & 1) == 0;
}

Source* source() {
  Source* const host = sources::running(Source::kHost);
  return host != nullptr && host->traits.splits_mappings ? host : nullptr;
}

bool probe_source() {
  Source* const own = source();
  return own != nullptr && sources::probe(*own);
}

auto lock_record(sys::Nanos timeout = Registry::kHookTimeout) {
  return process.registry.try_lock_mappings(timeout);
}

// This is far cheaper than MappingInfo::of() before Linux 6.11.
bool is_mapped(uintptr_t page) { return sys::call(SYS_msync, page, page_size(), MS_ASYNC) == 0; }

// Under the lock, so that the neighbour is not unregistered in between.
void join(Range anonymous_pages) {
  sources::wait_for_delivery();  // or the event of an earlier unmap could erase the new record
  const auto record = lock_record();
  if (record && record->anonymous().touches(anonymous_pages) &&
      !record->all().contains(anonymous_pages) && add_to_source(anonymous_pages) == 0) {
    record->add(anonymous_pages, true);
  }
}

void join_if_anonymous(Range pages) {
  const MappingInfo memory = MappingInfo::of(pages);
  if (memory.is_anonymous()) join(memory.mappings);
}

// New pages between a registered mapping and an unregistered one would merge with the second,
// whichever the kernel prefers, and registering them would split them off again. So the second is
// registered too.
void register_other_neighbour(Range pages) {
  const Range below{pages.start - page_size(), pages.start};
  const Range above = Range::clamped(pages.end, page_size());
  Range other;
  if (const auto record = lock_record()) {
    if (record->anonymous().contains(below) && !record->all().contains(above)) other = above;
    if (record->anonymous().contains(above) && !record->all().contains(below)) other = below;
  }
  if (other.empty() || !is_mapped(other.start)) return;  // as a rule nothing is mapped there
  const MappingInfo memory = MappingInfo::of(other);
  if (!memory.is_anonymous()) return;
  const auto record = lock_record();
  if (record && record->anonymous().touches(pages) && add_to_source(memory.mappings) == 0) {
    record->add(memory.mappings, true);
  }
}

bool look_alike(const MappingInfo& one, const MappingInfo& other) {
  const auto kind = [](const MappingInfo& memory) {
    return std::tuple(memory.all_mapped, memory.unknown, memory.device_memory, memory.read_only,
                      memory.shared, memory.file);
  };
  return kind(one) == kind(other);
}

// glibc grows a heap by calls that reach no hook. If the heap's end is registered, each step
// becomes a mapping of its own for good, and a large heap would reach vm.max_map_count. So once
// that has happened often, the last page is left out, and the next step merges with that.
Range without_growing_end(const MappingInfo& memory, Range pages) {
  const Range all = memory.mappings;
  const Range shorter{all.start, all.end - page_size()};
  Range below;
  if (!memory.is_anonymous() || !process.registry.registered_mappings().may_touch(all)) return all;
  if (const auto record = lock_record(sys::kNever); record && !record->all().contains(all)) {
    below = record->anonymous().run_at(all.start - 1);
  }
  if (below.empty()) return all;
  const bool in_arena = below.start == round_down(all.start, kArenaHeap) &&
                        MappingInfo::of(Range::clamped(all.end, page_size())).device_memory;
  const auto end_of_break = round_up(static_cast<uintptr_t>(sys::call(SYS_brk, 0)), page_size());
  if (!in_arena && all.end != end_of_break) return all;
  return ++process.heap_pieces > kToleratedHeapPieces && shorter.contains(pages) ? shorter : all;
}

// A raw mremap may have grown a mapping between our look at it and its unregistration. The new part
// is then still registered, and split off until it is unregistered too.
void unregister_growth(uintptr_t old_end) {
  if (!is_mapped(old_end)) return;
  const MappingInfo growth = MappingInfo::of(Range::clamped(old_end, page_size()));
  if (growth.all_mapped && !growth.unknown && growth.mappings.start == old_end) {
    process.registry.unregister({}, growth.mappings);
  }
}

}  // namespace

bool in_use() { return source() != nullptr; }

int add_to_source(Range pages) {
  Source* const own = source();
  return own != nullptr ? own->add(pages) : -EBADF;
}

void remove_from_source(Range pages) {
  if (Source* const own = source(); own != nullptr && !pages.empty()) own->remove(pages);
}

bool remove_if_ours(Range pages) {
  if (add_to_source(pages) != 0) return false;
  remove_from_source(pages);
  return true;
}

uint64_t version() { return process.ended_calls.load(); }

bool add(Watch& watch, Source& own, const MappingInfo& memory, uint64_t version_of_info) {
  const Range mappings = without_growing_end(memory, watch.range().pages());
  if (add_to_source(mappings) != 0) return false;
  process.registry.note_source(watch, own, mappings, memory.is_anonymous());
  // Another thread may have put a new mapping across an end of these since we looked.
  if (mappings == memory.mappings && mappings != watch.range().pages() && memory.is_anonymous() &&
      (version() != version_of_info || process.in_flight.overlaps(mappings))) {
    join_if_anonymous({mappings.start - page_size(), mappings.start});
    join_if_anonymous(Range::clamped(mappings.end, page_size()));
  }
  return true;
}

void remove_unwatched(Range pages) {
  Range previous;
  for (const uintptr_t address : {pages.start - 1, pages.start, pages.end}) {
    const Range run = process.registry.unwatched_run_at(address);
    if (run.empty() || run.size() > kLargestUnregistered || std::exchange(previous, run) == run) {
      continue;
    }
    const bool can_grow = !is_mapped(run.end);
    const MappingInfo memory = MappingInfo::of(run);
    // The late event of a raw move to here would record the pages as registered again.
    if (!memory.all_mapped || memory.unknown || !probe_source()) continue;
    sources::wait_for_delivery();
    if (process.registry.unregister(run, memory.mappings) &&
        (can_grow || memory.mappings.end != run.end)) {
      unregister_growth(memory.mappings.end);
    }
  }
}

void Pause::for_unmap(Range pages) {
  for (Range rest = pages; !rest.empty();) {
    auto record = lock_record(Registry::kNoWait);
    const Range part = record ? record->all().first_part(rest) : Range{};
    if (part.empty() || !cheaper_to_pause(part)) return;
    anonymous_ = record->anonymous().contains(part);
    record->remove(part);
    record.reset();
    remove_from_source(part);
    pages_ = pages_.hull(part);
    rest = rest.after(part);
  }
}

void Pause::for_discard(Range pages) {
  if (const auto record = lock_record(Registry::kNoWait);
      !record || !record->anonymous().contains(pages)) {
    return;
  }
  if (!cheaper_to_pause(pages)) return;
  if (!paused_discards.enter()) return paused_discards.leave();
  remove_from_source(pages);
  pages_ = pages;
  discards_ = true;
}

void Pause::for_remap(Range pages, bool to_fixed_address) {
  if (const auto record = lock_record()) {
    const RangeSet& all = record->all();
    if (!all.overlaps(pages) || (!to_fixed_address && all.contains(pages))) return;
    anonymous_ = record->anonymous().overlaps(pages);
    record->remove(pages);
  }
  if (remove_if_ours(pages)) pages_ = pages;
}

void Pause::resume() {
  if (!is_on()) return;
  const Range pages = std::exchange(pages_, {});
  const bool registered = add_to_source(pages) == 0;
  if (discards_) {
    paused_discards.leave();
  } else if (registered) {
    if (const auto record = lock_record()) record->add(pages, anonymous_);
  }
}

}  // namespace whole_mappings

void prepare_new_mapping(Range pages) {
  sources::wait_for_delivery();
  whole_mappings::register_other_neighbour(pages);
}

void join_new_mapping(Range pages) {
  prepare_new_mapping(pages);
  whole_mappings::join(pages);
}

// The program may have split a mapping itself, as with mlock, before a piece was registered.
void join_changed_pages(Range pages) {
  if (const auto record = whole_mappings::lock_record();
      !record || !record->all().touches(pages) || record->all().contains(pages.with_edges())) {
    return;
  }
  const MappingInfo changed = MappingInfo::of(pages);
  if (!changed.all_mapped || changed.unknown || changed.device_memory) return;
  const Range own = changed.mappings;
  // The lower neighbour is tried again, because the upper one may have brought the registration.
  for (const uintptr_t address : {own.start - page_size(), own.end, own.start - page_size()}) {
    const MappingInfo other = MappingInfo::of(Range::clamped(address, page_size()));
    if (!whole_mappings::look_alike(changed, other)) continue;
    const Range both = own.hull(other.mappings);
    const auto record = whole_mappings::lock_record();
    if (record && record->all().overlaps(both) && !record->all().contains(both) &&
        whole_mappings::add_to_source(both) == 0) {
      record->add(both, changed.is_anonymous());
    }
  }
}

void join_resized_mapping(Range pages) {
  sources::wait_for_delivery();  // which records where a registered mapping has moved
  const auto record = whole_mappings::lock_record();
  const bool grew =
      record && !record->all().run_at(pages.start).empty() && !record->all().contains(pages);
  if (grew && whole_mappings::add_to_source(pages) == 0) {
    record->add(pages, !record->anonymous().run_at(pages.start).empty());
  }
}

}  // namespace pinwatch::notifier
