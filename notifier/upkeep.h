// Changes of the registration with userfaultfd that are left to the worker thread, because the
// program is likely to undo them first. In a process that has no worker, both functions refuse.
#pragma once

#include "notifier/registered_mappings.h"

namespace pinwatch::notifier::upkeep {

// Leaves the mappings of these pages registered for a moment. A program that registers for each
// message is about to need them again, and unregistering walks all their pages. The caller holds
// the registry's lock.
bool remove_later(RegisteredMappings& record, Range pages);

// Leaves pages unregistered that an allocator has just discarded, because it will discard them
// again. That splits a mapping, but only within memory that nobody calls mremap on. A miss there
// registers its own pages. It is safe in a hook.
bool suspend(Range pages);
// `own` is the scope of the caller's hooked call.
void end_suspensions(Range own = {});
// Whether a hook has to wait for the registry's lock before it unmaps, since pages may be
// suspended.
bool may_have_suspensions();
// The caller is about to register these mappings.
void forget_suspension(Range mappings);

}  // namespace pinwatch::notifier::upkeep
