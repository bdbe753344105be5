// What glibc's allocator keeps in front of a block.
#pragma once

#include "base/range.h"

namespace pinwatch {

// There are two words. The second is the size and three flags. In a block with a mapping of its
// own, the first is the distance from the start of that mapping, and from glibc 2.43 has a flag
// too.
class GlibcChunk {
 public:
  explicit GlibcChunk(const void* block) : block_(untagged(address_of(block))), head_(word(1)) {}

  [[nodiscard]] bool has_own_mapping() const { return (head_ & 2) != 0; }
  [[nodiscard]] bool is_in_thread_arena() const { return (head_ & 4) != 0; }
  // Of a block inside a heap.
  [[nodiscard]] Range bytes() const { return {block_, block_ + size() - sizeof(size_t)}; }

  // Empty if the words describe no mapping, and so are not glibc's. From glibc 2.43 the size leaves
  // out the mapping's last 16 bytes.
  [[nodiscard]] Range mapping() const {
    const uintptr_t header = block_ - kHeader;
    const Range bytes{header - (word(2) & ~size_t{1}), header + size()};
    const Range pages = bytes.pages();
    return pages.start == bytes.start && pages.start <= header && pages.end - bytes.end <= kHeader
               ? pages
               : Range{};
  }

 private:
  static constexpr size_t kHeader = 2 * sizeof(size_t);

  // The load is atomic, because another thread may set a flag in the size word meanwhile.
  [[nodiscard]] size_t word(size_t back) const {
    return __atomic_load_n(pointer_to<size_t>(block_) - back, __ATOMIC_RELAXED);
  }
  [[nodiscard]] size_t size() const { return head_ & ~size_t{7}; }

  uintptr_t block_;
  size_t head_;
};

struct Allocator {
  void* (*allocate)(size_t bytes);
  void* (*resize)(void* block, size_t bytes);
  void (*give_back)(void* block);
};

// Tries GlibcChunk on a block inside a heap and on one with its own mapping. It leaves the
// allocator's thresholds as they were.
bool has_glibc_chunks(const Allocator& allocator);

}  // namespace pinwatch
