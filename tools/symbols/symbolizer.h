#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/symbols/debug_info.h"
#include "tools/symbols/perf_map.h"

namespace pinwatch::tool {

// Names code from the files on disk, so it works after the process has gone.
class Symbolizer {
 public:
  // Names the frames that have no names. One becomes several where a call was inlined. `process` is
  // the one on this machine that has the stack, or 0.
  Stack name(std::vector<Frame> frames, int process);

  // For a stack in a ring, which may hold anything.
  Stack name(const trace::Ring& ring, trace::Stack stack, int process);

 private:
  // They last until the next call.
  const std::vector<Frame>& describe(const std::string& path, uint64_t return_offset);

  struct Module {
    DebugInfo contents;
    std::map<uint64_t, std::vector<Frame>> frames;
  };

  std::map<std::string, Module> modules_;
  std::map<int, PerfMap> perf_maps_;
  size_t remembered_ = 0;
  bool has_warned_ = false;
};

}  // namespace pinwatch::tool
