// A running process that offers its status.
#pragma once

#include <optional>
#include <string>

#include "tools/shared.h"
#include "trace/format.h"

namespace pinwatch::tool {

struct Target {
  Descriptor file;
  Shared<trace::Status> status;

  // Nothing if it offers none, or none that is ours to open.
  static std::optional<Target> find(int process);
};

// All of /proc/PROCESS/NAME, or nothing.
std::string read_proc(int process, const std::string& name);

}  // namespace pinwatch::tool
