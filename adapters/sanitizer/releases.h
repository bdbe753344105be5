// How libpinwatch-sanitizer.so shows the sanitizer the blocks that the program frees. Both
// functions leave errno alone, and do no more than forward while the sanitizer is off.
#pragma once

#include <cstddef>

#include "base/export.h"

namespace pinwatch::sanitizer {

using Free = void(void* block);

// It may keep the block, and pass it to `next` later.
PINWATCH_EXPORT void free_block(void* block, Free* next);

// Returns the block's size if realloc is to copy and free it, else 0.
PINWATCH_EXPORT size_t before_realloc(void* block);

}  // namespace pinwatch::sanitizer
