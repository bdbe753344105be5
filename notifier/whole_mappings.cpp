#include "notifier/whole_mappings.h"

#include <pthread.h>
#include <sys/mman.h>

#include <tuple>

#include "base/fork_delay.h"
#include "notifier/kernel_source.h"
#include "notifier/process.h"
#include "notifier/release.h"

namespace pinwatch::notifier {
namespace whole_mappings {
namespace {

// Unregistering walks every page, so larger mappings stay registered until they are unmapped.
constexpr size_t kLargestUnregistered = size_t{32} << 20;

// glibc gives each heap of a thread's arena this much address space, aligned to its size.
constexpr size_t kArenaHeap = size_t{64} << 20;
constexpr size_t kToleratedHeapPieces = 16;

// No child may inherit a mapping that a discard has split for the moment.
constinit ForkWiped<ForkDelay> paused_discards;

[[gnu::constructor]] void load() {
  paused_discards.arm_wipe();
  pthread_atfork([] { paused_discards.before_fork(100 * sys::kMillisecond); },
                 [] { paused_discards.after_fork_in_parent(); }, nullptr);
}

// Unregistering walks every resident page. For many, the trip through the reader is cheaper.
bool cheaper_to_pause(Range pages) {
  constexpr size_t kFew = size_t{4} << 20;
  if (pages.size() <= kFew) return true;
  unsigned char resident = 1;
  sys::call(SYS_mincore, round_down(pages.start + pages.size() / 2, page_size()), 1, &resident);
  return (resident & 1) == 0;
}

template <class Use>
void with_record(sys::Nanos patience, Use use) {
  process.registry.with_registered_mappings(patience, use);
}

void record(Range pages, bool anonymous) {
  with_record(Registry::kHookPatience, [&](RegisteredMappings& registered, Arena& arena) {
    registered.add(pages, anonymous, arena);
  });
}

// This is far cheaper than a survey before Linux 6.11.
bool is_mapped(uintptr_t page) { return sys::call(SYS_msync, page, page_size(), MS_ASYNC) == 0; }

bool needs_joining(const RegisteredMappings& registered, Range pages) {
  return registered.anonymous().touches(pages) && !registered.all().contains(pages);
}

// Under the lock, so that the neighbour is not unregistered in between.
void join(Range anonymous_pages) {
  process.gate.wait_for_reader();  // or the event of an earlier unmap could erase the new record
  with_record(Registry::kHookPatience, [&](RegisteredMappings& registered, Arena& arena) {
    if (needs_joining(registered, anonymous_pages) && kernel::add(anonymous_pages) == 0) {
      registered.add(anonymous_pages, true, arena);
    }
  });
}

void join_if_anonymous(Range pages) {
  if (const Survey memory = Survey::of(pages); memory.is_anonymous()) join(memory.mappings);
}

// New pages between a registered mapping and an unregistered one would merge with the second,
// whichever the kernel prefers, and registering them would split them off again. So the second is
// registered too.
void register_other_neighbour(Range pages) {
  const Range below{pages.start - page_size(), pages.start};
  const Range above = Range::clamped(pages.end, page_size());
  Range other;
  with_record(Registry::kHookPatience, [&](const RegisteredMappings& registered, Arena&) {
    if (registered.anonymous().contains(below) && !registered.all().contains(above)) other = above;
    if (registered.anonymous().contains(above) && !registered.all().contains(below)) other = below;
  });
  if (other.empty() || !is_mapped(other.start)) return;  // as a rule nothing is mapped there
  const Survey memory = Survey::of(other);
  if (!memory.is_anonymous()) return;
  with_record(Registry::kHookPatience, [&](RegisteredMappings& registered, Arena& arena) {
    if (registered.anonymous().touches(pages) && kernel::add(memory.mappings) == 0) {
      registered.add(memory.mappings, true, arena);
    }
  });
}

bool look_alike(const Survey& one, const Survey& other) {
  const auto kind = [](const Survey& memory) {
    return std::tuple(memory.all_mapped, memory.unknown, memory.foreign, memory.read_only,
                      memory.shared, memory.file);
  };
  return kind(one) == kind(other);
}

// glibc grows a heap by calls that reach no hook. If the heap's end is registered, each step
// becomes a mapping of its own for good, and a large heap would reach vm.max_map_count. So once
// that has happened often, the last page is left out, and the next step merges with that.
Range without_growing_end(const Survey& memory, Range pages) {
  const Range all = memory.mappings;
  const Range shorter{all.start, all.end - page_size()};
  Range below;
  bool is_new = false;
  if (!memory.is_anonymous() || !process.registry.registered_mappings().may_touch(all)) return all;
  with_record(sys::kNever, [&](const RegisteredMappings& registered, Arena&) {
    below = registered.anonymous().run_at(all.start - 1);
    is_new = !registered.all().contains(all);
  });
  if (below.empty() || !is_new) return all;
  const bool in_arena = below.start == round_down(all.start, kArenaHeap) &&
                        Survey::of(Range::clamped(all.end, page_size())).foreign;
  const auto end_of_break = round_up(static_cast<uintptr_t>(sys::call(SYS_brk, 0)), page_size());
  if (!in_arena && all.end != end_of_break) return all;
  return ++process.heap_pieces > kToleratedHeapPieces && shorter.contains(pages) ? shorter : all;
}

// A raw mremap may have grown a mapping between its survey and its unregistration. The new part is
// then still registered, and split off until it is unregistered too.
void unregister_growth(uintptr_t old_end) {
  if (!is_mapped(old_end)) return;
  const Survey growth = Survey::of(Range::clamped(old_end, page_size()));
  if (growth.all_mapped && !growth.unknown && growth.mappings.start == old_end) {
    process.registry.unregister({}, growth.mappings);
  }
}

}  // namespace

uint64_t version() { return process.ended_releases.load(); }

bool add(Watch& watch, const Survey& memory, uint64_t version_of_survey) {
  if (!kernel::alive()) return false;
  const Range mappings = without_growing_end(memory, watch.range().pages());
  if (kernel::add(mappings) != 0) return false;
  process.registry.note_registered(watch, mappings, memory.is_anonymous());
  // Another thread may have put a new mapping across an end of these since the survey.
  if (mappings == memory.mappings && mappings != watch.range().pages() && memory.is_anonymous() &&
      (version() != version_of_survey || process.announcements.overlaps(mappings))) {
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
    const Survey memory = Survey::of(run);
    // The late event of a raw move to here would record the pages as registered again.
    if (!memory.all_mapped || memory.unknown || !kernel::probe()) continue;
    process.gate.wait_for_reader();
    if (process.registry.unregister(run, memory.mappings) &&
        (can_grow || memory.mappings.end != run.end)) {
      unregister_growth(memory.mappings.end);
    }
  }
}

void Pause::for_unmap(Range pages) {
  for (Range rest = pages; !rest.empty();) {
    Range part;
    with_record(Registry::kNoPatience, [&](RegisteredMappings& registered, Arena& arena) {
      part = registered.all().first_part(rest);
      if (part.empty() || !cheaper_to_pause(part)) return void(part = {});
      anonymous_ = registered.anonymous().contains(part);
      registered.remove(part, arena);
    });
    if (part.empty()) return;
    kernel::remove(part);
    pages_ = pages_.hull(part);
    rest = rest.after(part);
  }
}

void Pause::for_discard(Range pages) {
  bool inside = false;
  with_record(Registry::kNoPatience, [&](const RegisteredMappings& registered, Arena&) {
    inside = registered.anonymous().contains(pages);
  });
  if (!inside || !cheaper_to_pause(pages)) return;
  if (!paused_discards.enter()) return paused_discards.leave();
  kernel::remove(pages);
  pages_ = pages;
  discards_ = true;
}

void Pause::for_remap(Range pages, bool to_fixed_address) {
  bool needed = true;
  with_record(Registry::kHookPatience, [&](RegisteredMappings& registered, Arena& arena) {
    needed =
        registered.all().overlaps(pages) && (to_fixed_address || !registered.all().contains(pages));
    if (!needed) return;
    anonymous_ = registered.anonymous().overlaps(pages);
    registered.remove(pages, arena);
  });
  if (needed && kernel::remove_if_ours(pages)) pages_ = pages;
}

void Pause::resume() {
  if (!is_on()) return;
  const Range pages = std::exchange(pages_, {});
  const bool registered = kernel::add(pages) == 0;
  if (discards_) {
    paused_discards.leave();
  } else if (registered) {
    record(pages, anonymous_);
  }
}

}  // namespace whole_mappings

void prepare_new_mapping(Range pages) {
  process.gate.wait_for_reader();
  whole_mappings::register_other_neighbour(pages);
}

void join_new_mapping(Range pages) {
  prepare_new_mapping(pages);
  whole_mappings::join(pages);
}

// The program may have split a mapping itself, as with mlock, before a piece was registered.
void join_changed_pages(Range pages) {
  bool at_an_edge = false;
  whole_mappings::with_record(Registry::kHookPatience, [&](const RegisteredMappings& registered,
                                                           Arena&) {
    at_an_edge = registered.all().touches(pages) && !registered.all().contains(pages.with_edges());
  });
  const Survey changed = at_an_edge ? Survey::of(pages) : Survey{};
  if (!changed.all_mapped || changed.unknown || changed.foreign) return;
  const Range own = changed.mappings;
  // The lower neighbour is tried again, because the upper one may have brought the registration.
  for (const uintptr_t address : {own.start - page_size(), own.end, own.start - page_size()}) {
    const Survey other = Survey::of(Range::clamped(address, page_size()));
    if (!whole_mappings::look_alike(changed, other)) continue;
    whole_mappings::with_record(Registry::kHookPatience,
                                [&](RegisteredMappings& registered, Arena& arena) {
                                  const Range both = own.hull(other.mappings);
                                  if (registered.all().overlaps(both) &&
                                      !registered.all().contains(both) && kernel::add(both) == 0) {
                                    registered.add(both, changed.is_anonymous(), arena);
                                  }
                                });
  }
}

void join_resized_mapping(Range pages) {
  process.gate.wait_for_reader();  // which records where a registered mapping has moved
  whole_mappings::with_record(
      Registry::kHookPatience, [&](RegisteredMappings& registered, Arena& arena) {
        const bool grew =
            !registered.all().run_at(pages.start).empty() && !registered.all().contains(pages);
        if (grew && kernel::add(pages) == 0) {
          registered.add(pages, !registered.anonymous().run_at(pages.start).empty(), arena);
        }
      });
}

}  // namespace pinwatch::notifier
