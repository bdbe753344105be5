// RLIMIT_MEMLOCK is one limit for all of a process's registrations and queues, so the caches that
// have no limit of their own share one budget.
#pragma once

#include <atomic>
#include <cstddef>

#include "base/export.h"

namespace pinwatch::cache::pin_budget {

// The program's queues and its own registrations count against the limit too, so it keeps some.
size_t default_bytes();

bool memlock_is_finite();

// The limit that the kernel applies to this process, or SIZE_MAX.
PINWATCH_EXPORT size_t enforced_memlock();

// What the sharing caches have cached, or are about to. It starts at zero in a child.
std::atomic<size_t>& used();

}  // namespace pinwatch::cache::pin_budget
