// fork copies a pinned page at once and leaves it writable, while it freezes the others. So beside
// another thread that writes, a child gets a pinned page in an earlier state than the rest of its
// memory, and malloc's lists are torn if the page has free blocks. The caches therefore unpin their
// idle private pages before each fork.
#pragma once

#include <atomic>

#include "base/containers/arena.h"

namespace pinwatch::fork_pins {

// The caches that have a region which pins host memory. A miss counts its region and then asks
// is_forking(), and a fork does the opposite.
extern ForkWiped<std::atomic<size_t>> caches;  // its increments pair with before_fork()

// Whether a thread is between its fork handlers. Meanwhile no private page may stay pinned after
// its lease, and none may be pinned that the caller has not asked for.
bool is_forking();

// Whether the allocator's heap is whole in a child although a leased region has pinned free blocks.
bool heap_survives_extra_pins();

}  // namespace pinwatch::fork_pins
