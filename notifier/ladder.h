// Finds out which sources this process has, and starts them.
#pragma once

#include <cstdint>

#include "base/export.h"
#include "notifier/bypass.h"

namespace pinwatch::notifier {

struct HookEffect {
  bool symbols = false;    // calls of every hooked symbol reach us
  bool allocator = false;  // and so do the allocator's releases, or its frees
  bool glibc_free = false;
  // Set if `symbols` is false. The two flags above then say how it would be after rebinding.
  bool (*start_rebinding)(bool glibc_free) = nullptr;
  bool (*rebind_new_objects)() = nullptr;
  // Set if `symbols` is true.
  RebindDeepObjects* rebind_deep_objects = nullptr;
};

// Hooks are a layer above this one, so they hand their test in.
using HookTest = HookEffect();
PINWATCH_EXPORT void set_hook_test(HookTest* test);

// False if the environment turns the hooks off. They then only forward.
PINWATCH_EXPORT bool hooks_wanted();

// Does its work once in each process. -EINVAL: a bad environment variable.
PINWATCH_EXPORT int start();

// Zero before start(), and different in the child of a fork.
PINWATCH_EXPORT uint32_t incarnation();

// Writes "pinwatch: ", the text and a newline to stderr.
PINWATCH_EXPORT void complain(const char* text);

}  // namespace pinwatch::notifier
