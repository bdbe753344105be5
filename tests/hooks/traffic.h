// The traffic of test_grid.py. Each cache that takes part is a library that defines send_from().
#pragma once

#include <cstddef>

namespace pinwatch::test {

// Uses the buffer through the cache, and returns how many registrations that has made so far.
size_t send_from(void* buffer, size_t bytes);

}  // namespace pinwatch::test
