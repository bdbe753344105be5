#include "notifier/userfaultfd/joining.h"

#include <tuple>

#include "notifier/registry.h"
#include "notifier/userfaultfd/record.h"
#include "notifier/userfaultfd/whole_mappings.h"

namespace pinwatch::notifier {
namespace {

using whole_mappings::add_to_source;
using whole_mappings::record;

// The event of an earlier unmap would outdate what the caller reads, and erase what it adds.
Registry::Guard lock_current_record() {
  sources::wait_for_delivery(kBriefWait);
  return registry.try_lock();
}

bool register_anonymous(Range pages) {
  if (add_to_source(pages) != 0) return false;
  record.add(pages, true);
  return true;
}

Range page_at(uintptr_t address) { return Range::clamped(address, page_size()); }

// Whether the kernel may merge the mappings of two adjacent pages. It does not show all its flags.
bool may_merge(const MappingInfo& below, const MappingInfo& above) {
  const auto kind = [](const MappingInfo& memory) {
    return std::tuple(memory.all_mapped, memory.unknown, memory.device_memory, memory.read_only,
                      memory.first_mapping.executable, memory.shared, memory.file);
  };
  return kind(below) == kind(above) &&
         (!below.has_inode || below.file_offset + page_size() == above.file_offset);
}

// If only the mapping on one side of this address is registered, and the two could be one
// otherwise, this registers both. The kernel then merges them.
void join_at(uintptr_t boundary) {
  const Range both_sides{boundary - page_size(), boundary + page_size()};
  const auto is_split = [&] {
    return record.all.overlaps(both_sides) && !record.all.contains(both_sides);
  };
  if (const auto guard = registry.try_lock(); !guard || !is_split()) return;
  if (!is_mapped(both_sides)) return;  // far cheaper than the looks before Linux 6.11
  const MappingInfo above = MappingInfo::of(page_at(boundary));
  if (!above.all_mapped || above.unknown || above.device_memory) return;
  const MappingInfo below = MappingInfo::of(page_at(boundary - page_size()));
  if (!may_merge(below, above)) return;
  const Range both = below.mappings.hull(above.mappings);
  // Under the lock, so that the registered side is not unregistered in between.
  const auto guard = lock_current_record();
  if (!guard || !is_split() || add_to_source(both) != 0) return;
  const Range added = record.all.contains(page_at(boundary)) ? below.mappings : above.mappings;
  record.add(both, above.is_anonymous());
  // If they have not merged, no watch's end would give this file its fault-around back.
  if (above.has_inode) whole_mappings::remove_later(added);
}

}  // namespace

void join_new_mapping(Range pages) {
  if (mode().has_only_hooks()) return registry.note_newest_mapping(pages);
  if (!record.all.may_touch(pages)) return;
  if (const auto guard = lock_current_record(); !guard || !record.anonymous.touches(pages)) {
    return;
  }
  // Locked pages are faulted in by now, and can no longer merge. If they were registered all the
  // same, neither could the next ones, and each call would add a mapping.
  if (is_resident(pages.start)) return;
  // The pages may have merged with a neighbour that is not registered.
  const Range mappings = pages.hull(mappings_of(pages));
  // Under the lock, so that the neighbour is not unregistered in between.
  const auto guard = lock_current_record();
  if (guard && record.anonymous.touches(mappings) && !record.all.contains(mappings) &&
      register_anonymous(mappings)) {
    // The caller's mmap has not returned these pages yet, so no other thread changes them.
    registry.known_mappings().assign(pages, {.range = pages, .readable = true, .writable = true});
  }
}

// The program may have split a mapping itself, as with mlock, before a piece was registered.
void join_changed_pages(Range pages, bool may_be_anonymous) {
  registry.forget_mapping(pages);
  if (!record.all.may_touch(pages)) return;
  const auto join_ends = [&](Range part, bool anonymous) {
    if (anonymous && !may_be_anonymous) return;  // before Linux 6.11 the looks are slow
    if (part.start >= pages.start) join_at(part.start);
    if (part.end <= pages.end) join_at(part.end);
  };
  whole_mappings::for_each_registered_part(pages.with_edges(), false, join_ends);
}

// mprotect faults locked pages in, so they can join a mapping only during that call.
void prepare_writable_pages(Range pages) {
  if (pages.empty() || !record.all.may_touch(pages)) return;
  const auto guard = lock_current_record();
  if (guard && record.anonymous.touches(pages) && !record.all.overlaps(pages) && is_locked(pages) &&
      !MappingInfo::of(pages).has_inode) {
    register_anonymous(pages);
  }
}

bool joins_mappings() { return whole_mappings::in_use(); }

bool may_have_split_mappings() { return whole_mappings::may_have_split.load(); }

}  // namespace pinwatch::notifier
