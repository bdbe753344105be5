#include "tools/symbols/perf_map.h"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>

namespace pinwatch::tool {

PerfMap::PerfMap(int process) : path_(fmt::format("/tmp/perf-{}.map", process)) {}

// A line has a start and a length in hex, and a name. The last may be half written.
void PerfMap::read_more() {
  constexpr uintmax_t kLargestFile = uintmax_t{128} << 20;
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path_, error);  // of a regular file only
  if (error || size > kLargestFile || std::cmp_less_equal(size, read_)) return;
  std::ifstream file(path_);
  file.seekg(read_);
  for (std::string line; std::getline(file, line) && !file.eof();) {
    read_ += std::ssize(line) + 1;
    uint64_t start = 0;
    uint64_t length = 0;
    std::string name;
    std::istringstream fields(line);
    if (!std::getline(fields >> std::hex >> start >> length >> std::ws, name, '\r')) continue;
    // A compiler uses an address again for newer code.
    const uint64_t end = start + std::min(length, UINT64_MAX - start);
    functions_.erase(functions_.lower_bound(start), functions_.lower_bound(end));
    functions_[start] = {end, bounded_name(name)};
  }
}

void PerfMap::add_name(Frame& frame) {
  read_more();
  const auto after = functions_.lower_bound(frame.offset);  // which is a return address
  if (after == functions_.begin() || std::prev(after)->second.end < frame.offset) return;
  frame.function = std::prev(after)->second.name;
  // Python writes "py::FUNCTION:FILE".
  const size_t colon = frame.function.find(':', 4);
  if (!frame.function.starts_with("py::") || colon == std::string::npos) return;
  frame.file = frame.function.substr(colon + 1);
  frame.function.resize(colon);
}

}  // namespace pinwatch::tool
