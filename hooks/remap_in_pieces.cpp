#include "hooks/remap_in_pieces.h"

#include "notifier/mapping_info.h"

namespace pinwatch::hooks {
namespace {

// The last piece goes first, because only its growth can be refused for lack of memory.
long move_pieces(Range pages, size_t growth, int flags, uintptr_t target) {
  for (int failures = 0; !pages.empty();) {
    const Range piece =
        pages.intersection(notifier::mappings_of({pages.end - page_size(), pages.end}));
    const long result =
        piece.empty() ? -EFAULT
                      : sys::call(SYS_mremap, piece.start, piece.size(), piece.size() + growth,
                                  flags | MREMAP_MAYMOVE | MREMAP_FIXED,
                                  piece.rebased(pages.start, target).start);
    // A miss in another thread may have split the piece since the look.
    if (result < 0 && (result != -EFAULT || ++failures == 8)) return result;
    if (result >= 0) pages.end = piece.start, growth = 0;
  }
  return sys::word(target);
}

}  // namespace

long remap_in_pieces(Range old_pages, size_t new_size, int flags, uintptr_t target) {
  const Range kept = old_pages.intersection(Range::clamped(old_pages.start, new_size));
  if (kept.empty() || !MappingReader::are_alike(kept)) return -EFAULT;
  const size_t growth = new_size - kept.size();
  if ((flags & MREMAP_FIXED) != 0) {
    const long result = move_pieces(kept, growth, flags, target);
    if (result >= 0) sys::call(SYS_munmap, kept.end, old_pages.end - kept.end);
    return result;
  }
  if ((flags & MREMAP_DONTUNMAP) == 0) {
    const size_t page = page_size();
    const long result = sys::call(SYS_mremap, kept.end - page, page, page + growth, 0);
    if (result >= 0) return sys::word(kept.start);
    if ((flags & MREMAP_MAYMOVE) == 0) return result;
  }
  const long place =
      sys::call(SYS_mmap, 0, new_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (place < 0) return place;
  const long result = move_pieces(kept, growth, flags, static_cast<uintptr_t>(place));
  if (result < 0 && is_mapped(kept)) sys::call(SYS_munmap, place, new_size);
  return result;
}

}  // namespace pinwatch::hooks
