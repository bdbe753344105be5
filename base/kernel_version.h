#pragma once

#include <sys/utsname.h>

#include <cstdlib>
#include <utility>

#include "base/sys.h"

namespace pinwatch {

// For behaviour that cannot be tried out.
inline bool kernel_is_at_least(long major, long minor) {
  utsname name{};
  if (sys::call(SYS_uname, &name) != 0) return false;
  char* rest = nullptr;
  const long running = std::strtol(name.release, &rest, 10);
  return std::pair(running, std::strtol(rest + 1, nullptr, 10)) >= std::pair(major, minor);
}

}  // namespace pinwatch
