// The verbs that make and end queues. Queues are pinned under the same limit as registrations, so a
// call that fails with ENOMEM is repeated once the caches have given up what is idle.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>

namespace pinwatch::preload {

// For the extended calls, which are inline and go through the context.
void follow_queues_of(ibv_context& device);

// The transports of the queue pairs made so far, as a mask of enum pinwatch_transport. RC is always
// among them. Nothing if one was of a type for which a device does not report its ODP support.
std::optional<uint64_t> transports_in_use();

}  // namespace pinwatch::preload
