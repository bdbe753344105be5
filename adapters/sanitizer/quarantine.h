// Freed memory that a peer can still write to. It is filled with a pattern and kept from the
// program for a while, so that a write shows.
//
// A block of a heap is simply not freed yet. Pages that are to be unmapped are moved to another
// address, where the device's pins still lead to them. Their old address is then reused as it would
// be without pinwatch, so the bugs that depend on that still show.
#pragma once

#include <optional>

#include "adapters/sanitizer/records.h"
#include "adapters/sanitizer/releases.h"

namespace pinwatch::sanitizer::quarantine {

// These need the lock. The first is told what the memlock limit leaves, whenever a key is added.
void set_room_to_pin(size_t bytes);
// The stack of the free, if some of the bytes lie in a block that is kept here.
std::optional<trace::Stack> where_freed(Range bytes);
bool would_take(Range bytes);
void check_writes_through(const Key& key);

// For free and for a hook. The first returns whether it has kept the block.
bool keep_block(void* block, Range bytes, Free* give_back);
void keep_pages(Range bytes, uint32_t cause);

// At exit. It checks everything, and gives it back.
void empty();

}  // namespace pinwatch::sanitizer::quarantine
