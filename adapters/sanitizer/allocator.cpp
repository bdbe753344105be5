// libpinwatch-sanitizer.so: free and realloc. A block that stays in its heap reaches no hook, and
// the sanitizer must see it go. No other library of ours has these names.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "adapters/sanitizer/releases.h"
#include "base/loader/search_order.h"

namespace pinwatch::sanitizer {

using search_order::next;

extern "C" {

PINWATCH_EXPORT void free(void* block) noexcept { free_block(block, next<::free>("free")); }

// It copies, as realloc may always do. The old block then goes where a freed one does.
PINWATCH_EXPORT void* realloc(void* block, size_t size) noexcept {
  const size_t old_size = before_realloc(block);
  if (old_size == 0 || size == 0) return next<::realloc>("realloc")(block, size);
  void* const copy = std::malloc(size);
  if (copy == nullptr) return nullptr;
  std::memcpy(copy, block, std::min(old_size, size));
  free_block(block, next<::free>("free"));
  return copy;
}

}  // extern "C"

}  // namespace pinwatch::sanitizer
