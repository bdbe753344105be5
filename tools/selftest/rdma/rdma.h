// The checks on one RDMA device, between two queue pairs of one port. Each runs in a child process.
#pragma once

#include "examples/loopback/verbs.h"
#include "tools/selftest/checks/keys.h"

namespace pinwatch::selftest::rdma {

// `name` is that of a device, or has a port after a colon. Without one it takes the first active
// port, or else port 1. It throws CannotRun if the device cannot be opened.
std::shared_ptr<loopback::Verbs> open(const std::string& name);

// Whether a write has succeeded, or else has been refused for its key. Any other error is thrown.
bool is_accepted(ibv_wc_status status);
// It has new queue pairs for each write, since a refusal breaks them.
Peer peer_on(const loopback::Verbs& device);

// Without pinwatch, on each port that the name allows. The fact "port" is the first that works.
Result check_transfer(const std::string& name);
// Without pinwatch: that a write with a deregistered key ends with an error.
Result check_refusal(loopback::Verbs& device);

Result check_grants(loopback::Verbs& device);
Result check_windows(loopback::Verbs& device);
Result check_odp(loopback::Verbs& device);
Result check_key_order(loopback::Verbs& device);
// Replaces the process by one under the preload.
[[noreturn]] void start_under_the_preload(const std::string& name);

// For the times. It throws CannotRun if the device has no type 1 windows.
std::function<void()> prepare_bind(const loopback::Verbs& device, void* address, size_t bytes);

}  // namespace pinwatch::selftest::rdma
