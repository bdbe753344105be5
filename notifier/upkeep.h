// What the notifier leaves to the worker thread, for 100 ms. A process may have no worker.
#pragma once

#include "notifier/userfaultfd/registered_mappings.h"

namespace pinwatch::notifier::upkeep {

// Leaves the mappings of these pages registered with userfaultfd for a moment. A program that
// registers for each message is about to need them again, and unregistering walks all their pages.
// The caller holds the registry's lock. False if there is no worker.
bool remove_later(RegisteredMappings& record, Range pages);

// The worker also checks the hooks then. It is safe in a hook.
void schedule();

}  // namespace pinwatch::notifier::upkeep
