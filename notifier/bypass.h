// Code that calls glibc directly, although the hooks are in effect for the rest of the program.
//
// While there is any, the process is in the mode that it would have without hooks: every hit
// probes, and what the kernel source cannot watch in full is not cached.
#pragma once

#include <cstdint>

#include "base/export.h"

namespace pinwatch::notifier {

enum class Rebound : uint8_t { kAll, kTryLater, kNotAll };

// Points the calls of every object that is loaded by now at the hooks.
using RebindDeepObjects = Rebound();

// In each process, before any watch is armed. `rebind` is null if the hooks are not in effect.
void follow_deep_objects(RebindDeepObjects* rebind);

// The hooks are bypassed for good, in children too.
PINWATCH_EXPORT void note_bypass();

// The calling thread is about to load objects with RTLD_DEEPBIND. The hooks count as bypassed until
// the same thread calls rebind_deep_objects(), since only that shows that the load has ended.
PINWATCH_EXPORT void note_deep_load();
PINWATCH_EXPORT bool has_deep_objects();

// Does nothing if there are none. It takes the loader's lock.
PINWATCH_EXPORT void rebind_deep_objects();

// The same, and where the hooks are in effect by rebinding, also for every other new object.
void rebind_new_objects();

}  // namespace pinwatch::notifier
