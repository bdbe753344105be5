// Whether a device's on-demand paging moves the right bytes. Soft-RoCE in Linux 7.3 claims ODP, and
// copies each packet to or from the start of its page, with a good completion.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

namespace pinwatch::odp_trial {

enum class Result : uint8_t { kPassed, kWrongBytes, kCannotBeTried };

// Sends unaligned bytes into and out of a region with the access flag `paging`, through a queue
// pair that is connected to itself. It opens the device again, so the program sees none of its
// events.
Result run(ibv_device* device, unsigned paging = IBV_ACCESS_ON_DEMAND);

}  // namespace pinwatch::odp_trial
