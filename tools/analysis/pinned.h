// The bytes that each process has pinned, over time, in bounded memory.
#pragma once

#include <map>
#include <set>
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
  int rank = -1;
  bool sanitized = false;
  std::string label;
  uint64_t pinned = 0;
  uint64_t peak = 0;
  uint64_t memlock = 0;
  Stack peak_at;
  std::vector<Sample> samples;
  int64_t sample_width = 1;
};

// Processes, by their numbers.
class ProcessSet {
 public:
  void add(size_t number) {
    if (has_.size() <= number) has_.resize(number + 1);
    has_[number] = true;
  }
  [[nodiscard]] bool contains(size_t number) const { return number < has_.size() && has_[number]; }
  [[nodiscard]] size_t size() const {
    return static_cast<size_t>(std::count(has_.begin(), has_.end(), true));
  }

 private:
  std::vector<bool> has_;
};

class Processes {
 public:
  // Beyond a few thousand, all further processes count as one.
  Process& add(const Event& event);

  // Those that have pinned anything, the highest peak first.
  [[nodiscard]] std::vector<const Process*> by_peak() const;

  // In order, and each once.
  [[nodiscard]] std::set<int> ranks_of(const ProcessSet& some) const;

 private:
  using All = std::map<std::pair<std::string, int>, Process>;

  Process& find_or_add(const Event& event);

  All all_;
  All::value_type* latest_ = nullptr;
};

}  // namespace pinwatch::tool
