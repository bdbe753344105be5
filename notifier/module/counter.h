// The module's counter, which moves before each change of watched memory.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/export.h"

namespace pinwatch::notifier {

// The counter is at the start of what the descriptor maps. Without the module, `value` is null.
struct EventCounter {
  const std::atomic<uint64_t>* value = nullptr;
  int descriptor = -1;
};
PINWATCH_EXPORT EventCounter event_counter();
// Moves it for a change that the kernel does not see. Watch::changed() may call this.
PINWATCH_EXPORT void advance_event_counter();

}  // namespace pinwatch::notifier
