// For programs that run with LeakSanitizer. It does not look for pointers in the pages that we map,
// and a child has none of their contents. So it would call the blocks that we hold lost, and fail a
// correct program. With PINWATCH_CHECKS it is told nothing, so that it finds our own leaks.
#pragma once

#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier): the names are LeakSanitizer's
extern "C" {
#pragma GCC visibility push(default)
[[gnu::weak]] void __lsan_do_leak_check();
[[gnu::weak]] void __lsan_disable();
[[gnu::weak]] void __lsan_enable();
[[gnu::weak]] void __lsan_register_root_region(const void* start, size_t bytes);
[[gnu::weak]] void __lsan_unregister_root_region(const void* start, size_t bytes);
#pragma GCC visibility pop
}
// NOLINTEND(bugprone-reserved-identifier)

namespace pinwatch::leak_checker {

inline bool runs() { return &__lsan_do_leak_check != nullptr; }
inline bool is_told() { return !PINWATCH_CHECKS && runs(); }

// For memory of ours that may hold the only pointer to a block of the program's. These take a lock.
inline void add_root(const void* start, size_t bytes) {
  if (is_told()) __lsan_register_root_region(start, bytes);
}
inline void remove_root(const void* start, size_t bytes) {
  if (is_told()) __lsan_unregister_root_region(start, bytes);
}

}  // namespace pinwatch::leak_checker
