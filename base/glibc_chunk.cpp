#include "base/glibc_chunk.h"

#include "base/sys.h"

namespace pinwatch {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

// glibc adds less than this to a block inside a heap.
constexpr size_t kSlack = 64;

// `bytes` is what was asked for.
bool is_described(const void* block, size_t bytes) {
  const GlibcChunk chunk(block);
  const Range asked = Range::clamped(untagged(address_of(block)), bytes);
  if (!chunk.has_own_mapping()) {
    return chunk.bytes().contains(asked) && chunk.bytes().size() < bytes + kSlack;
  }
  const Range pages = chunk.mapping();
  return pages.contains(asked) && asked.start - pages.start < page_size() &&
         sys::is_mapped(pages.start, pages.size());
}

}  // namespace

// The second size gets its own mapping unless glibc has raised its threshold, and the third lies
// above the highest threshold. If that fails or lands in a heap too, then glibc makes no mappings
// for now, and the hook of free checks each that comes later.
bool has_glibc_chunks(const Allocator& allocator) {
  for (const size_t bytes : {size_t{200}, kMiB / 4, 33 * kMiB}) {
    void* block = allocator.allocate(bytes);
    if (block == nullptr) break;
    const bool known = is_described(block, bytes);
    const bool mapped = known && GlibcChunk(block).has_own_mapping();
    // Freeing a large mapping would raise the threshold to its size.
    void* const shrunk = bytes > kMiB / 8 ? allocator.resize(block, 1) : nullptr;
    allocator.give_back(shrunk != nullptr ? shrunk : block);
    if (!known || mapped) return known;
  }
  return true;
}

}  // namespace pinwatch
