// libibverbs can keep registered pages from children, with MADV_DONTFORK. ibv_fork_init and two
// environment variables turn that on.
#pragma once

#include "base/export.h"

namespace pinwatch::cache::fork_protection {

// Like a registration, the question makes it too late to turn protection on. So the answer stays
// true, and it must be asked only just before one.
PINWATCH_EXPORT bool is_on();

// From Linux 5.12 a child gets a copy of each pinned page.
bool is_unneeded();

}  // namespace pinwatch::cache::fork_protection
