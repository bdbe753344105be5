#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tools/analysis/event.h"

struct Dwfl;
struct Dwfl_Module;

namespace pinwatch::tool {

// Names code from the files on disk, so it works after the process has gone.
class Symbolizer {
 public:
  // Several frames, innermost first, where the call was inlined. They last until the next call.
  const std::vector<Frame>& describe(const std::string& path, uint64_t return_offset);

 private:
  struct Module {
    std::shared_ptr<Dwfl> session;
    Dwfl_Module* contents = nullptr;
    std::map<uint64_t, std::vector<Frame>> frames;
  };

  static Module open(const std::string& path);

  std::map<std::string, Module> modules_;
  size_t remembered_ = 0;
};

}  // namespace pinwatch::tool
