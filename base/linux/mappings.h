#pragma once

#include <array>
#include <string_view>

#include "base/linux/descriptor.h"
#include "base/range.h"

namespace pinwatch {

enum class Backing : uint8_t {
  kAnonymous,
  kSharedAnonymous,  // has an inode, but no name by which anyone could truncate it
  kFile,
  kSystemV,
  kDevice,
};

struct Mapping {
  Range range;
  uint64_t inode = 0;
  uint64_t offset = 0;  // of range.start in the file
  uint64_t device = 0;  // of the file system, for a file that may be on a disk; else 0
  Backing backing = Backing::kAnonymous;
  bool readable = false;
  bool writable = false;
  bool executable = false;
  bool shared = false;
};

// Walks the mappings of this process upwards, by PROCMAP_QUERY (Linux 6.11) or else by reading
// /proc/self/maps from its start. It does not allocate, so a hook may use it.
class MappingReader {
 public:
  // Keeps a descriptor open from now on, which saves each reader an open and a close.
  static void keep_descriptor();
  static void drop_descriptor();
  // Whether the kernel is known to lack PROCMAP_QUERY.
  static bool must_read_text();
  // Whether the pages have no hole, the same flags but for userfaultfd's, and one stretch of a file
  // if any. It is slow, because the kernel walks the page tables of all memory up to there.
  static bool are_alike(Range pages);

  // Finds the first mapping that ends above `address`, which must not go down from call to call.
  // Returns 0, -ENOENT if there is none, or another error if the mappings cannot be read.
  int find(uintptr_t address, Mapping& mapping);

 private:
  int open_own();
  int query(uintptr_t address, Mapping& mapping);
  int parse(uintptr_t address, Mapping& mapping);
  int read_line(std::string_view& line);

  bool reads_text_ = must_read_text();
  Descriptor own_;
  std::string_view unread_;
  std::array<char, 160> line_;    // the rest of a longer line does not matter
  std::array<char, 512> buffer_;  // small, because malloc may come here on a coroutine's stack
};

inline bool is_mapped(Range pages) {
  return sys::call(SYS_msync, pages.start, pages.size(), MS_ASYNC) != -ENOMEM;
}

// The kernel refuses MS_INVALIDATE for locked memory, and otherwise ignores it.
inline bool is_locked(Range pages) {
  return sys::call(SYS_msync, pages.start, pages.size(), MS_ASYNC | MS_INVALIDATE) == -EBUSY;
}

inline bool is_resident(uintptr_t page) {
  unsigned char state = 0;
  return sys::call(SYS_mincore, page, 1, &state) == 0 && (state & 1U) != 0;
}

// Whether the file system with this device number keeps its files in memory alone, as tmpfs does.
// Any other can drop a page from the page cache while it is pinned, and no source reports that.
bool keeps_files_in_memory(uint64_t device);

}  // namespace pinwatch
