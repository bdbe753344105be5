#pragma once

#include "base/export.h"
#include "base/linux/mappings.h"
#include "notifier/watch.h"

namespace pinwatch::notifier {

// What kind of memory some pages are. Except for `all_mapped`, a flag is set if it holds for any of
// them.
struct MappingInfo {
  bool all_mapped = false;
  bool unknown = false;        // /proc cannot be read
  bool device_memory = false;  // PROT_NONE or a device's. A GPU pointer looks so.
  bool read_only = false;
  bool shared = false;
  bool has_private_pages = false;
  bool has_inode = false;
  bool file_backed = false;  // a file or System V segment: it can change with no kernel event
  bool system_v = false;     // the kernel does not report its end
  bool others_can_discard = false;  // by truncation or a hole, in this process or another
  bool in_image = false;            // of the program or of a library
  bool remembered = false;          // from an earlier look, so a raw mprotect may have outdated it
  Range mappings{};                 // the whole mappings that the pages lie in
  Mapping first_mapping{};
  FileId file = kAnyFile;  // set if the pages are one stretch of one file
  uint64_t file_offset = 0;

  uint64_t device = 0;  // see Mapping::device; the images of loaded objects do not count

  static constexpr uint64_t kSeveralDevices = UINT64_MAX;

  [[nodiscard]] Sharing sharing() const { return {has_inode, shared, !has_private_pages}; }
  [[nodiscard]] bool is_on_a_disk() const { return device != 0 && !keeps_files_in_memory(device); }
  // The kernel merges such a mapping with a neighbour of the same kind.
  [[nodiscard]] bool is_anonymous() const {
    return all_mapped && !unknown && !device_memory && !has_inode && !read_only;
  }

  // `in_image`, `others_can_discard` and `device` are exact only if the loader is asked,
  // which may take its lock.
  enum class Images : bool { kAssume, kAsk };

  // Does not allocate, so a hook may call it.
  PINWATCH_EXPORT static MappingInfo of(Range pages, Images images = Images::kAssume);
  // For a caller whose part of the pages is pinned, or about to be. That allows a faster way
  // before Linux 6.11.
  static MappingInfo of_pinned(Range pages, Range callers_pages);
  // From what was remembered of the pages' mapping.
  static MappingInfo recalled(const Mapping& mapping, Range pages);
};

// The whole mappings that the pages lie in, or an empty range if some are not mapped or that is not
// known. Before Linux 6.11, this and is_mapped() are far cheaper than MappingInfo::of().
Range mappings_of(Range pages);

// Covers what shmdt(address) would detach. If the mappings cannot be read, all above the address.
struct Attachment {
  Range range;
  bool exact = true;
  static Attachment at(uintptr_t address);
};

}  // namespace pinwatch::notifier
