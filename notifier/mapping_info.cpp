#include "notifier/mapping_info.h"

#include <sys/shm.h>

#include <cerrno>

#include "base/linux/mapping_probes.h"
#include "base/loader/loader.h"
#include "base/loader/loader_lock.h"

namespace pinwatch::notifier {
namespace {

enum class Owner : uint8_t { kNone, kImage, kUnknown };

// The zeroed data of an image can share a mapping with whatever lies above it.
Owner owner_of(Range part) {
  const ObjectLookups lookups;
  if (!lookups.allowed()) return Owner::kUnknown;
  return object_at(part.pointer()) != nullptr ? Owner::kImage : Owner::kNone;
}

// `rest` is what the earlier mappings have left of `pages`, and starts in this one.
void add(const Mapping& mapping, Range rest, Range pages, MappingInfo& info, Owner owner) {
  // A segment's inode is its id: a small number, maybe 0, that no file should be taken for.
  const auto file =
      static_cast<FileId>(mapping.backing == Backing::kSystemV ? ~mapping.inode : mapping.inode);
  const uint64_t offset = rest.rebased(mapping.range.start, mapping.offset).start;
  if (rest == pages) {
    info.first_mapping = mapping;
    info.file = file;
    info.file_offset = offset;
  } else if (file != info.file || offset != rest.rebased(pages.start, info.file_offset).start) {
    info.file = kAnyFile;
  }
  const bool file_backed =
      mapping.backing == Backing::kFile || mapping.backing == Backing::kSystemV;
  info.device_memory |=
      mapping.backing == Backing::kDevice || !(mapping.readable || mapping.writable);
  info.read_only |= !mapping.writable;
  info.shared |= mapping.shared;
  info.has_private_pages |= !mapping.shared;
  info.system_v |= mapping.backing == Backing::kSystemV;
  info.has_inode |= file_backed || mapping.inode != 0;
  info.file_backed |= file_backed;
  // A process whose own code is truncated dies, with or without a cache.
  const bool may_be_data = owner != Owner::kImage;
  info.others_can_discard |= may_be_data && (file_backed || mapping.shared);
  if (mapping.device != 0 && may_be_data) {
    const bool same = info.device == 0 || info.device == mapping.device;
    info.device = same ? mapping.device : MappingInfo::kSeveralDevices;
  }
  info.in_image |= owner != Owner::kNone;
  info.mappings = info.mappings.hull(mapping.range);
}

// For anonymous memory the loader is not asked, and `in_image` is set.
MappingInfo within(const Mapping& mapping, Range pages) {
  MappingInfo info{.all_mapped = true};
  const bool is_anonymous = mapping.backing == Backing::kAnonymous && !mapping.shared;
  add(mapping, pages, pages, info, is_anonymous ? Owner::kUnknown : owner_of(pages));
  return info;
}

}  // namespace

MappingInfo MappingInfo::recalled(const Mapping& mapping, Range pages) {
  MappingInfo info = within(mapping, pages);
  info.remembered = true;
  info.mappings = pages;
  return info;
}

MappingInfo MappingInfo::of(Range pages, Images images) {
  MappingInfo info;
  MappingReader reader;
  Mapping mapping;
  for (Range rest = pages; !rest.empty(); rest = rest.after(mapping.range)) {
    const int error = reader.find(rest.start, mapping);
    if (error != 0 || mapping.range.start > rest.start) {
      // The text of the mappings is no snapshot, so it does not prove a hole.
      info.all_mapped = is_mapped(pages);
      info.unknown = info.all_mapped || (error != 0 && error != -ENOENT);
      return info;
    }
    add(mapping, rest, pages, info, images == Images::kAsk ? owner_of(rest) : Owner::kUnknown);
  }
  info.all_mapped = true;
  return info;
}

MappingInfo MappingInfo::of_pinned(Range pages, Range callers_pages) {
  const auto mapping = MappingReader::must_read_text()
                           ? mapping_probes::anonymous_mapping_around(callers_pages)
                           : std::nullopt;
  return mapping && mapping->range.contains(pages) ? within(*mapping, pages)
                                                   : of(pages, Images::kAsk);
}

Range mappings_of(Range pages) {
  if (MappingReader::must_read_text()) {
    if (const auto whole = mapping_probes::mapping_around(pages)) return *whole;
    if (!is_mapped(pages)) return {};
  }
  const MappingInfo memory = MappingInfo::of(pages);
  return memory.all_mapped && !memory.unknown ? memory.mappings : Range{};
}

Attachment Attachment::at(uintptr_t address) {
  Attachment found;
  MappingReader reader;
  Mapping mapping;
  int error = 0;
  uintptr_t end = UINTPTR_MAX;
  for (uintptr_t next = address; next < end && (error = reader.find(next, mapping)) == 0;
       next = mapping.range.end) {
    if (mapping.backing != Backing::kSystemV || mapping.range.start != address + mapping.offset) {
      continue;
    }
    found.exact &= found.range.empty() || found.range.end == mapping.range.start;
    found.range = found.range.hull(mapping.range);
    // The kernel looks no further than the segment's size either.
    if (shmid_ds status{}; sys::call(SYS_shmctl, mapping.inode, IPC_STAT, &status) == 0) {
      end = address + status.shm_segsz;
    }
  }
  return error == 0 || error == -ENOENT ? found : Attachment{{address, kAddressLimit}, false};
}

}  // namespace pinwatch::notifier
