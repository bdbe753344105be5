// The bytes that each process has pinned, over time, in bounded memory.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/analysis/event.h"

namespace pinwatch::tool {

struct Process {
  // The highest and the last value from `time` until the next sample.
  struct Sample {
    int64_t time;
    uint64_t highest;
    uint64_t last;
  };

  size_t number = 0;
  std::string label;
  uint64_t pinned = 0;
  uint64_t peak = 0;
  uint64_t memlock = 0;
  Stack peak_at;
  std::vector<Sample> samples;
  int64_t sample_width = 1;
};

class Processes {
 public:
  // Beyond a few thousand, all further processes count as one.
  Process& add(const Event& event);

  // Those that have pinned anything, the highest peak first.
  [[nodiscard]] std::vector<const Process*> by_peak() const;

 private:
  std::map<std::pair<std::string, int>, Process> all_;
};

// The frames up to main, from the first that is the program's own if one is.
Stack from_call_site(const Stack& stack);

}  // namespace pinwatch::tool
