// What the user reads in a terminal.
#pragma once

#include <cstdio>
#include <map>

#include "tools/analysis/findings.h"

namespace pinwatch::tool {

class TextReport {
 public:
  explicit TextReport(FILE* stream) : stream_(stream) {}

  void count(const Event& event);
  void show(const Event& event) const;
  void show(const std::vector<Finding>& findings) const;
  void summarize(uint64_t registrations, uint64_t lost) const;

 private:
  FILE* stream_;
  std::map<std::string, uint64_t> invalidations_;  // by cause
  uint64_t in_use_ = 0;
  uint64_t other_changes_ = 0;
};

}  // namespace pinwatch::tool
