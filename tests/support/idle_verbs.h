// A verbs device that does nothing, in place of libibverbs and librdmacm. With it libfabric's verbs
// provider, and so its cache, runs on a machine that has no device.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pinwatch::test {

#pragma GCC visibility push(default)

// Those of the calling thread.
extern thread_local uint64_t idle_verbs_registrations;

// Is told of each registration and deregistration, if it is set.
struct IdleVerbsObserver {
  void (*registered)(const void* address, size_t length) = nullptr;
  void (*deregistered)(const void* address, size_t length) = nullptr;
};
extern IdleVerbsObserver idle_verbs_observer;

#pragma GCC visibility pop

}  // namespace pinwatch::test
