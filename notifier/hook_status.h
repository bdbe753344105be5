// How the hooks tell the notifier whether the program's calls reach them.
//
// Some code may call glibc directly, although the hooks are in effect for the rest of the program.
// While there is such code, the process is in the mode that it would have without hooks.
#pragma once

#include <cstdint>

#include "base/export.h"
#include "base/range.h"

namespace pinwatch::notifier {

enum class Rebound : uint8_t { kAll, kTryLater, kNotAll };
// Points the calls of every object that was opened with RTLD_DEEPBIND at the hooks.
using RebindDeepObjects = Rebound();

struct HookEffect {
  bool symbols = false;     // calls of every hooked symbol reach us
  bool allocator = false;   // so do the allocator's unmaps, or the calls of its free
  bool glibc_free = false;  // that allocator is glibc's
  bool trims = false;       // calls of malloc_trim reach us
  bool look_ups = false;    // so do those of dlsym and dlopen, and no wrapper sees dlsym's answers
  Range allocator_code{};   // another allocator's, if it has a library of its own
  // These two are set if `symbols` is false. `allocator` and `glibc_free` then hold after
  // rebinding.
  bool (*start_rebinding)(bool glibc_free) = nullptr;
  bool (*rebind_new_objects)() = nullptr;
  RebindDeepObjects* rebind_deep_objects = nullptr;  // set if `symbols` is true
};

// The hooks are a layer above this one, so they pass in the self-test that start() runs.
using HookTest = HookEffect();
PINWATCH_EXPORT void set_hook_test(HookTest* test);

// False if the environment turns the hooks off. They then only forward their calls.
PINWATCH_EXPORT bool hooks_wanted();

// Runs in each process before any watch is armed. `rebind` is null if the hooks are not in effect.
void follow_deep_objects(RebindDeepObjects* rebind);

// Records that the hooks are bypassed from now on, in children too.
PINWATCH_EXPORT void note_bypass();

// The calling thread is about to load objects with RTLD_DEEPBIND. The hooks count as bypassed until
// the same thread calls rebind_deep_objects(), since only that shows that the load has ended.
PINWATCH_EXPORT void note_deep_load();
PINWATCH_EXPORT bool has_deep_objects();

// Rebinds those objects, if there are any. It takes the loader's lock.
PINWATCH_EXPORT void rebind_deep_objects();
// Does the same, and where the hooks are in effect by rebinding, rebinds every other new object
// too.
void rebind_new_objects();

}  // namespace pinwatch::notifier
