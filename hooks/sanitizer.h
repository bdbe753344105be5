// How the hooks show the preload's sanitizer what the program gives up. Each function is called
// before the real call, and leaves errno alone.
#pragma once

#include "base/range.h"

namespace pinwatch::hooks {

struct Sanitizer {
  // For any call that takes pages away. `cause` is of enum pinwatch_cause.
  void (*before_release)(Range pages, uint32_t cause);
  // In its place for a call that is sure to unmap the pages of these bytes, and reads none of the
  // bytes. It may take the pages away itself, and leave fresh ones there.
  void (*before_unmap)(Range bytes, uint32_t cause);
  // In its place for free. If it returns true, it will pass the block to free_at_once() later.
  bool (*keeps_block)(void* block);
  // In its place for realloc. Returns the block's size if realloc is to copy and free it, else 0.
  size_t (*before_realloc)(void* block);
};

// Null unless PINWATCH_SANITIZE is set. It is set before the program starts.
[[gnu::visibility("hidden")]] inline constinit const Sanitizer* sanitizer = nullptr;

inline void before_release(Range pages, uint32_t cause) {
  if (sanitizer != nullptr) [[unlikely]] {
    sanitizer->before_release(pages, cause);
  }
}

// The hook of free, without the sanitizer.
void free_at_once(void* block);

}  // namespace pinwatch::hooks
