#include "notifier/userfaultfd/whole_mappings.h"

#include <tuple>

#include "notifier/hooked_call.h"
#include "notifier/running_sources.h"
#include "notifier/upkeep.h"

namespace pinwatch::notifier {
namespace whole_mappings {
namespace {

// Unregistering walks every page, so larger anonymous mappings stay registered until they are
// unmapped.
constexpr size_t kLargestUnregistered = size_t{32} << 20;

Source* source() {
  Source* const host = sources::running();
  return host != nullptr && !host->is_marking ? host : nullptr;
}

auto lock_record(sys::Nanos timeout = Registry::kHookTimeout) {
  return process.registry.try_lock_mappings(timeout);
}

// The event of an earlier unmap would outdate what the caller reads, and erase what it adds.
auto lock_current_record() {
  sources::wait_for_delivery(kBriefWait);
  return lock_record();
}

bool register_anonymous(RegisteredMappings& record, Range pages) {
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
  const auto is_split = [&](const RegisteredMappings& record) {
    return record.all().overlaps(both_sides) && !record.all().contains(both_sides);
  };
  if (const auto record = lock_record(); !record || !is_split(*record)) return;
  if (!is_mapped(both_sides)) return;  // far cheaper than the looks before Linux 6.11
  const MappingInfo above = MappingInfo::of(page_at(boundary));
  if (!above.all_mapped || above.unknown || above.device_memory) return;
  const MappingInfo below = MappingInfo::of(page_at(boundary - page_size()));
  if (!may_merge(below, above)) return;
  const Range both = below.mappings.hull(above.mappings);
  // Under the lock, so that the registered side is not unregistered in between.
  const auto record = lock_current_record();
  if (!record || !is_split(*record) || add_to_source(both) != 0) return;
  const Range added = record->all().contains(page_at(boundary)) ? below.mappings : above.mappings;
  record->add(both, above.is_anonymous());
  // If they have not merged, no watch's end would give this file its fault-around back.
  if (above.has_inode) upkeep::remove_later(*record, added);
}

// Unregisters the whole mappings of some pages of a run.
void unregister(Range run, Range pages) {
  const Range mappings = mappings_of(pages);
  Source* const own = source();
  // The late event of a raw move to here would record the pages as registered again.
  if (mappings.empty() || own == nullptr || !sources::probe(*own)) return;
  sources::wait_for_delivery();
  process.registry.unregister(run, mappings);
}

// The caller's pages are registered by now. So if a look finds them in one mapping, all of that is
// registered, and whatever ends it will be reported.
void remember_mapping(Range pages, Range callers_pages) {
  const uint64_t calls = process.ended_calls.load();
  auto record = lock_record(sys::kNever);
  if (!record) return;
  const uint64_t forgotten = record->known().version();
  record.reset();
  const MappingInfo memory = MappingInfo::of_pinned(pages, callers_pages);
  const Mapping& mapping = memory.first_mapping;
  // The kernel does not report the end of a System V segment.
  if (!memory.all_mapped || memory.device_memory || mapping.backing == Backing::kSystemV ||
      !mapping.range.contains(pages)) {
    return;
  }
  const auto again = lock_record(sys::kNever);
  if (again && !process.in_flight.overlaps(mapping.range) && process.ended_calls.load() == calls &&
      again->known().version() == forgotten) {
    again->known().add(mapping);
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

bool for_each_registered_part(Range pages, bool takes, FunctionRef<void(Range, bool)> visit) {
  for (Range rest = pages; !rest.empty();) {
    auto record = lock_record();
    const Range part = record ? record->all().first_part(rest) : Range{};
    if (part.empty()) return record != nullptr;
    const bool anonymous = record->anonymous().contains(part);
    if (takes) record->remove(part);
    record.reset();
    visit(part, anonymous);
    rest = rest.after(part);
  }
  return true;
}

bool has_none_of(Range pages) {
  if (!in_use()) return false;
  if (!process.registry.may_touch_registered(pages)) return true;
  const auto record = lock_record(sys::kNever);
  return record && !record->all().overlaps(pages);
}

std::optional<MappingInfo> recall(Range pages) {
  if (!in_use() || !process.registry.may_touch_registered(pages)) return std::nullopt;
  const auto record = lock_record(sys::kNever);
  const std::optional<Mapping> mapping = record ? record->known().find(pages) : std::nullopt;
  if (!mapping) return std::nullopt;
  MappingInfo memory = MappingInfo::within(*mapping, pages);
  memory.remembered = true;
  memory.mappings = pages;
  return memory;
}

int add(Watch& watch, Source& own, const MappingInfo& memory, Range pinned) {
  const Range pages = watch.range().pages();
  if (memory.remembered) return process.registry.note_source(watch, own, {}, false), 0;
  const Range mappings = memory.mappings;
  if (!may_have_split.load()) may_have_split.store(true);
  if (add_to_source(mappings) != 0) return -EOPNOTSUPP;
  const bool had_them = process.registry.note_source(watch, own, mappings, memory.is_anonymous());
  // It costs a second look, which pays only for a mapping that has more than one miss.
  if (had_them && !pinned.empty() && memory.first_mapping.range.contains(pages)) {
    remember_mapping(pages, pinned);
  }
  return 0;
}

void remove_unwatched(Range pages) {
  // A file has no fault-around while it is registered, so neither its size nor a neighbour keeps
  // it.
  auto record = lock_record(sys::kNever);
  const bool is_of_a_file = record && record->anonymous().run_at(pages.start).empty();
  const Range with_file = is_of_a_file ? record->all().run_at(pages.start) : Range{};
  record.reset();
  if (!with_file.empty()) unregister(with_file, pages);
  Range previous;
  for (const uintptr_t address : {pages.start - 1, pages.start, pages.end}) {
    const Range run = process.registry.unwatched_run_at(address);
    if (run.empty() || run.size() > kLargestUnregistered || std::exchange(previous, run) == run) {
      continue;
    }
    unregister(run, run);
  }
}

}  // namespace whole_mappings

void join_new_mapping(Range pages) {
  if (!process.registry.may_touch_registered(pages)) return;
  if (const auto record = whole_mappings::lock_current_record();
      !record || !record->anonymous().touches(pages)) {
    return;
  }
  // Locked pages are faulted in by now, and can no longer merge. If they were registered all the
  // same, neither could the next ones, and each call would add a mapping.
  if (is_resident(pages.start)) return;
  // They may have merged with a neighbour that is not registered.
  const Range mappings = pages.hull(mappings_of(pages));
  // Under the lock, so that the neighbour is not unregistered in between.
  const auto record = whole_mappings::lock_current_record();
  if (record && record->anonymous().touches(mappings) && !record->all().contains(mappings) &&
      whole_mappings::register_anonymous(*record, mappings)) {
    // The caller's mmap has not returned these pages yet, so no other thread changes them.
    record->known().add({.range = pages, .readable = true, .writable = true});
  }
}

// mprotect faults locked pages in, so they can join a mapping only during that call.
void prepare_writable_pages(Range pages) {
  if (pages.empty() || !process.registry.may_touch_registered(pages)) return;
  const auto record = whole_mappings::lock_current_record();
  if (record && record->anonymous().touches(pages) && !record->all().overlaps(pages) &&
      is_locked(pages) && !MappingInfo::of(pages).has_inode) {
    whole_mappings::register_anonymous(*record, pages);
  }
}

bool joins_mappings() { return whole_mappings::in_use(); }

// The program may have split a mapping itself, as with mlock, before a piece was registered.
void join_changed_pages(Range pages, bool may_be_anonymous) {
  if (!process.registry.may_touch_registered(pages)) return;
  note_mapping_change(pages);
  const auto join_ends = [&](Range part, bool anonymous) {
    if (anonymous && !may_be_anonymous) return;  // before Linux 6.11 the looks are slow
    if (part.start >= pages.start) whole_mappings::join_at(part.start);
    if (part.end <= pages.end) whole_mappings::join_at(part.end);
  };
  whole_mappings::for_each_registered_part(pages.with_edges(), false, join_ends);
}

}  // namespace pinwatch::notifier
