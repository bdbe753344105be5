// Lines of the trace file. docs/trace-format.md gives its format.
#pragma once

#include <string>

#include "tools/analysis/event.h"

namespace pinwatch::tool {

std::string to_line(const Event& event);
std::string line_for_lost(uint64_t count);

// With its quotes. Bytes that are not UTF-8 are replaced.
std::string json_string(const std::string& text);

}  // namespace pinwatch::tool
