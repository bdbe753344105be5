// The registrations that are alive, by number and by address.
#pragma once

#include "adapters/sanitizer/records.h"
#include "base/function_ref.h"

namespace pinwatch::sanitizer {

// Does nothing unless keys are checked.
void add_key(Key& key, const KeyFacts& facts);

// Whether a transfer that still uses the key is an error.
enum class InFlight : bool { kAllowed, kError };
// Before the deregistration, and before the key's guard is destroyed.
void remove_key(Key& key, InFlight in_flight);

// These two need the lock.
Key* find_key(uintptr_t owner, uint32_t lkey);
void for_each_key(Range bytes, FunctionRef<void(Key&)> visit);

}  // namespace pinwatch::sanitizer
