// Reads a trace file, a line at a time.
#pragma once

#include <functional>
#include <string>

#include "tools/analysis/event.h"

namespace pinwatch::tool {

// "-" is standard input. Returns the number of events that the file says were lost. A bad line is a
// Failure that names it, unless it is a last one that was cut off.
uint64_t parse_trace(const std::string& path, const std::function<void(Event&)>& take);

}  // namespace pinwatch::tool
