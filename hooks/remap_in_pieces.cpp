#include "hooks/remap_in_pieces.h"

#include "notifier/mapping_info.h"

namespace pinwatch::hooks {
namespace {

// The last piece goes first, because its growth may be refused. `pages` keeps what has not moved.
long move_pieces(Range& pages, size_t growth, int flags, uintptr_t target) {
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
    if (result < 0) continue;
    pages.end = piece.start;
    growth = 0;
  }
  return sys::word(target);
}

}  // namespace

long remap_in_pieces(Range old_pages, size_t new_size, int flags, uintptr_t target, Call call) {
  const Range kept = old_pages.intersection(Range::clamped(old_pages.start, new_size));
  const bool is_fixed = (flags & MREMAP_FIXED) != 0;
  const bool keeps_place = (flags & MREMAP_DONTUNMAP) != 0;
  const bool is_invalid =
      is_fixed && ((flags & MREMAP_MAYMOVE) == 0 || (keeps_place && new_size != old_pages.size()) ||
                   old_pages.overlaps(Range::clamped(target, new_size)));
  if (is_invalid || kept.empty() || !MappingReader::are_alike(kept)) return call();
  const size_t growth = new_size - kept.size();
  if (!is_fixed && !keeps_place) {
    const long result =
        sys::call(SYS_mremap, kept.end - page_size(), page_size(), page_size() + growth, 0);
    if (result >= 0) return sys::word(kept.start);
    if ((flags & MREMAP_MAYMOVE) == 0) return result;
  }
  const long place =
      is_fixed ? sys::word(target)
               : sys::call(SYS_mmap, 0, new_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (place < 0 && !is_fixed) return place;
  Range left = kept;
  const long result = move_pieces(left, growth, flags, static_cast<uintptr_t>(place));
  if (result >= 0) {
    sys::call(SYS_munmap, kept.end, old_pages.end - kept.end);
    return result;
  }
  // With MREMAP_DONTUNMAP each piece needs more memory, so a later one can be refused too.
  Range moved = kept.after(left).rebased(kept.start, static_cast<uintptr_t>(place));
  if (keeps_place) move_pieces(moved, 0, 0, left.end);
  if (!is_fixed && moved.empty()) sys::call(SYS_munmap, place, new_size);
  return result;
}

}  // namespace pinwatch::hooks
