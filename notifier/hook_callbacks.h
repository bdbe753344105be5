#pragma once

#include <atomic>

#include "base/export.h"

namespace pinwatch::notifier {

// For adapters that must do work that Watch::changed() may not do under the registry's lock. Each
// may be null. They may run inside an allocator or a signal handler.
struct HookCallbacks {
  void (*before_call)() = nullptr;      // in a hook that has just notified the watches
  void (*after_call)() = nullptr;       // in that hook, after it has forwarded the call
  void (*before_delivery)() = nullptr;  // at the start of a source's Delivery; it must not wait
  std::atomic<bool> added{false};
  HookCallbacks* next_in_stack = nullptr;
};

namespace hook_callbacks {
// Callbacks are never removed, and a child inherits them. Adding the same ones again does nothing.
PINWATCH_EXPORT void add(HookCallbacks& callbacks);
void call(void (*HookCallbacks::*which)());
}  // namespace hook_callbacks

}  // namespace pinwatch::notifier
