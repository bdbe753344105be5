// What the user reads on stderr.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "tools/event.h"

namespace pinwatch::tool {

// Writes "pinwatch: " and one line. Control characters in it are shown, not obeyed.
void say(std::string_view line);

class TextReport {
 public:
  void add(const Event& event);
  void summarize(uint64_t registrations, uint64_t lost, bool all_releases) const;

 private:
  std::map<std::string_view, uint64_t> invalidations_;  // by cause
  uint64_t in_use_ = 0;
  uint64_t releases_ = 0;
};

}  // namespace pinwatch::tool
