// The kernel's interface, and no policy.
#pragma once

#include <span>

#include "base/descriptor.h"
#include "base/range.h"
#include "notifier/change.h"

namespace pinwatch::notifier::userfaultfd {

// A non-blocking descriptor that reports unmaps, discards and moves.
Descriptor open();

// Registers for write protection. Nothing is ever protected, so no fault comes to us.
int add(int descriptor, Range pages);
int remove(int descriptor, Range pages);

enum class Probe : uint8_t {
  kQuiet,
  kBusy,  // a thread is inside a call whose event has not been read
  kLost,  // the descriptor is not ours any more
};
Probe probe(int descriptor);

// Returns the part of `changes` that it filled. The threads that caused them go on at once.
std::span<Change> read(int descriptor, std::span<Change> changes);

}  // namespace pinwatch::notifier::userfaultfd
