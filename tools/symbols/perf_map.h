#pragma once

#include <map>
#include <string>

#include "tools/analysis/stack.h"

namespace pinwatch::tool {

// The names that a process gives to the code that it generates, in /tmp/perf-PID.map.
class PerfMap {
 public:
  explicit PerfMap(int process);

  // For a frame whose offset is an address. It first reads what the file has gained.
  void add_name(Frame& frame);

 private:
  void read_more();

  struct Function {
    uint64_t end;
    std::string name;
  };

  std::string path_;
  std::streamoff read_ = 0;
  std::map<uint64_t, Function> functions_;  // by their start
};

}  // namespace pinwatch::tool
