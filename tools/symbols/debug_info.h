#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tools/analysis/event.h"

struct Dwfl;
struct Dwfl_Module;

namespace pinwatch::tool {

// The symbols and line tables of one file, as libdw reads them.
class DebugInfo {
 public:
#ifdef PINWATCH_HAS_DW_HEADERS
  static bool can_be_read();
  explicit DebugInfo(const std::string& path);
  // Adds what is known to a frame that has the offset of a return address. Gives several, innermost
  // first, where the call was inlined.
  [[nodiscard]] std::vector<Frame> describe(Frame frame) const;

 private:
  std::shared_ptr<Dwfl> session_;
  Dwfl_Module* contents_ = nullptr;
#else
  static bool can_be_read() { return false; }
  explicit DebugInfo(const std::string& /*path*/) {}
  static std::vector<Frame> describe(const Frame& frame) { return {frame}; }
#endif
};

}  // namespace pinwatch::tool
