// An event as reports show it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "notifier/trace_format.h"

namespace pinwatch::tool {

// Members that are not known are empty, or zero.
struct Frame {
  std::string module;
  uint64_t offset = 0;
  std::string function;
  std::string file;
  int line = 0;
};

struct Event {
  int64_t time = 0;
  int process = 0;
  int thread = 0;
  std::string_view cause;
  std::string_view source;
  Range range;
  std::vector<Frame> stack;
  std::optional<trace::Registration> registration;  // the one that it invalidated
  std::vector<Frame> registered_at;
};

}  // namespace pinwatch::tool
