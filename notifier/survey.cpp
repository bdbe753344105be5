#include "notifier/survey.h"

#include <sys/mman.h>

#include <cerrno>

#include "base/loader.h"
#include "base/mappings.h"
#include "base/page_set.h"
#include "base/sys.h"

namespace pinwatch::notifier {
namespace {

bool in_library(Range part) {
  // The zeroed data of an image can share a mapping with whatever lies above it.
  const link_map* object = object_at(part.pointer());
  return object != nullptr && !is_main_program(*object);
}

}  // namespace

Survey Survey::of(Range pages) {
  Survey survey;
  MappingReader reader;
  Mapping mapping;
  for (Range rest = pages; !rest.empty(); rest = rest.after(mapping.range)) {
    const int error = reader.find(rest.start, mapping);
    if (error != 0 && error != -ENOENT) {
      survey.unknown = true;
      survey.all_mapped = sys::call(SYS_msync, pages.start, pages.size(), MS_ASYNC) != -ENOMEM;
      return survey;
    }
    if (error != 0 || mapping.range.start > rest.start) return survey;
    // A segment's inode is its id: a small number, maybe 0, that no file should be taken for.
    const auto file =
        static_cast<FileId>(mapping.backing == Backing::kSystemV ? ~mapping.inode : mapping.inode);
    const uint64_t offset = rest.rebased(mapping.range.start, mapping.offset).start;
    if (rest == pages) {
      survey.first_mapping = mapping.range;
      survey.file = file;
      survey.file_offset = offset;
    } else if (file != survey.file ||
               offset != rest.rebased(pages.start, survey.file_offset).start) {
      survey.file = kAnyFile;
    }
    const bool named = mapping.backing == Backing::kFile || mapping.backing == Backing::kSystemV;
    survey.foreign |=
        mapping.backing == Backing::kDevice || !(mapping.readable || mapping.writable);
    survey.read_only |= !mapping.writable;
    survey.shared |= mapping.shared;
    survey.has_inode |= named || mapping.inode != 0;
    survey.named |= named;
    if (mapping.device != 0 && object_at(rest.pointer()) == nullptr) {
      const bool same = survey.device == 0 || survey.device == mapping.device;
      survey.device = same ? mapping.device : kSeveralDevices;
    }
    survey.loaded_image |= in_library(rest);
    survey.mappings = survey.mappings.hull(mapping.range);
  }
  survey.all_mapped = true;
  return survey;
}

Attachment Attachment::at(uintptr_t address) {
  Attachment found;
  MappingReader reader;
  Mapping mapping;
  int error = 0;
  for (uintptr_t next = address; (error = reader.find(next, mapping)) == 0;
       next = mapping.range.end) {
    if (mapping.backing != Backing::kSystemV || mapping.range.start != address + mapping.offset) {
      continue;
    }
    found.exact &= found.range.empty() || found.range.end == mapping.range.start;
    found.range = found.range.hull(mapping.range);
  }
  return error == -ENOENT ? found : Attachment{{address, PageSet::kLimit}, false};
}

}  // namespace pinwatch::notifier
