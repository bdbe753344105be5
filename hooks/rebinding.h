// When libc is searched before us, no call reaches a hook. Then we write the hooks' addresses into
// the words through which the loaded objects call. That changes data, and never code.
#pragma once

#include "base/mappings.h"
#include "notifier/hook_status.h"

namespace pinwatch::hooks {

// Leaves a word that no longer holds `expected`. `mapping` remembers the last one that was asked
// for. The loader makes most of these words read-only once it has filled them.
bool exchange(uintptr_t address, void* expected, void* hook, Mapping& mapping);

// Once in each process. False if libc does not come first, or if a caller could not be rebound.
// `with_allocator` takes in free and realloc, which must then be glibc's.
bool start_rebinding(bool with_allocator);

// Rebinds the objects that were loaded since. False from the first caller that cannot be rebound.
bool rebind_new_objects();

// For a process whose hooks are in effect, in front of glibc's allocator. Only objects that were
// opened with RTLD_DEEPBIND search libc first there.
notifier::Rebound rebind_deep_objects();

}  // namespace pinwatch::hooks
