#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/analysis/debug_info.h"

namespace pinwatch::tool {

// Names code from the files on disk, so it works after the process has gone.
class Symbolizer {
 public:
  // Several frames, innermost first, where the call was inlined. They last until the next call.
  const std::vector<Frame>& describe(const std::string& path, uint64_t return_offset);

 private:
  struct Module {
    DebugInfo contents;
    std::map<uint64_t, std::vector<Frame>> frames;
  };

  std::map<std::string, Module> modules_;
  size_t remembered_ = 0;
  bool has_warned_ = false;
};

}  // namespace pinwatch::tool
