// A verbs device that does nothing, in place of libibverbs and librdmacm. With it libfabric's verbs
// provider, and so its cache, runs on a machine that has no device.
#pragma once

#include <cstdint>

namespace pinwatch::test {

// Those of the calling thread.
extern thread_local uint64_t idle_verbs_registrations;

}  // namespace pinwatch::test
