// What notifier/gpu/cuda.cpp relies on in NVIDIA's driver.
#pragma once

#include <span>

namespace pinwatch::selftest::cuda {

struct Assumption {
  const char* name;
  // The primary context must be current. It throws if the driver behaves otherwise.
  void (*check)();
};

// They can be checked in one process, in this order.
std::span<const Assumption> assumptions();

}  // namespace pinwatch::selftest::cuda
