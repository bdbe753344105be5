// Whether a device does what it claims. Each trial opens the device again, so the program sees none
// of its events, and moves unaligned bytes through a queue pair that is connected to itself.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

namespace pinwatch::device_trials {

enum class Result : uint8_t { kPassed, kWrongBytes, kCannotBeTried };

// Sends bytes into and out of a region with the access flag `paging`. Soft-RoCE in Linux 7.3 claims
// ODP, and copies each packet to or from the start of its page, with a good completion.
Result odp(ibv_device* device, unsigned paging = IBV_ACCESS_ON_DEMAND);

// Binds a type 1 window through one queue pair, and writes, reads and adds through another. It then
// takes the window back, after which a write with the old key must fail and change nothing.
Result windows(ibv_device* device);

// Why the preload binds no windows on this device, or null if it does. Each device has one trial.
const char* fault_of_windows(ibv_context* device);

}  // namespace pinwatch::device_trials
