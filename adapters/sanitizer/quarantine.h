// Freed memory that a peer can still write to. It is filled with a pattern and kept from the
// program for a while, so that a write shows.
//
// A block of a heap is simply not freed yet. Pages that are to be unmapped are moved to another
// address, where the device's pins still lead to them. Their old address is then reused as it would
// be without pinwatch, so the bugs that depend on that still show.
#pragma once

#include "adapters/sanitizer/records.h"

namespace pinwatch::sanitizer::quarantine {

// Before a key is added. It makes system calls.
void update_limit();

// These two need the lock.
bool would_take(Range bytes);
void check_writes_through(const Key& key);

// For a hook. The first returns whether it has kept the block.
bool keep_block(void* block, Range bytes);
void keep_pages(Range bytes, uint32_t cause);

// At exit. It checks everything, and gives it back.
void empty();

}  // namespace pinwatch::sanitizer::quarantine
