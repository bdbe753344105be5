// For adapters that must act at a moment when a watch's own callback, which runs under the
// registry's lock, cannot.
#pragma once

#include <atomic>

#include "base/export.h"

namespace pinwatch::notifier {

// Each may be null. They run with no lock of ours held, but maybe inside an allocator or a signal
// handler.
struct Companion {
  void (*posted)() = nullptr;    // in a hook: it has told the watches, and not yet made its call
  void (*released)() = nullptr;  // in that hook, after the call
  void (*draining)() = nullptr;  // on the reader, before it lets releasing threads go. Never waits.

  std::atomic<bool> added{false};
  Companion* next = nullptr;
};

namespace companions {

// For good, and for children too. Adding one again does nothing.
PINWATCH_EXPORT void add(Companion& companion);

void call(void (*Companion::*moment)());

}  // namespace companions
}  // namespace pinwatch::notifier
