#pragma once

#include <stdexcept>

namespace pinwatch::selftest {

// Thrown by a check for which this kernel, allocator, driver or device lacks something.
struct CannotRun : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace pinwatch::selftest
