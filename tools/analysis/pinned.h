// The bytes that each process has pinned, over time, in bounded memory.
#pragma once

#include <map>
#include <string>
#include <tuple>
#include <utility>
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
  bool stands_for_many = false;  // so its sums mean nothing
  uint32_t starts = 0;           // each exec adds one, and ends the registrations before it
  bool may_have_died = false;    // the trace has its start, and not its exit
  uint32_t switches = 0;         // a bit for each of kSwitches that turns a middleware's cache off
  std::string label;
  uint64_t pinned = 0;
  uint64_t peak = 0;
  uint64_t memlock = 0;
  Stack peak_at;
  std::vector<Sample> samples;
  int64_t sample_width = 1;

  // One unmap gives an event for each registration. These are hashes of the latest such unmap and
  // of the first registration that it hit.
  uint64_t change = 0;
  uint64_t first_hit = 0;
  Range changed;
  uint64_t changes = 0;  // it counts such unmaps
};

// Processes, by their numbers.
class ProcessSet {
 public:
  void add(size_t number) {
    uint64_t& word = words_[number / 64];
    const uint64_t bit = uint64_t{1} << number % 64;
    if ((std::exchange(word, word | bit) & bit) == 0) ++size_;
  }
  [[nodiscard]] size_t size() const { return size_; }

  void for_each(auto visit) const {
    for (auto [index, word] : words_) {
      for (; word != 0; word &= word - 1) {
        visit(64 * index + static_cast<size_t>(std::countr_zero(word)));
      }
    }
  }

 private:
  std::map<size_t, uint64_t> words_;
  size_t size_ = 0;
};

class Processes {
 public:
  // Beyond a few hundred thousand, all further processes count as one.
  Process& add(const Event& event);

  // Those that have pinned anything, the highest peak first.
  [[nodiscard]] std::vector<const Process*> by_peak() const;

  // Such as "rank 2" or "ranks 0-3, 7". Empty if they have none.
  [[nodiscard]] std::string ranks_of(const ProcessSet& some) const;

 private:
  // By pid, rank and host. Ranks in containers may share the first and the last.
  using All = std::map<std::tuple<int, int, std::string>, Process>;

  Process& find_or_add(const Event& event);

  All all_;
  std::vector<int> ranks_{-1};  // by the numbers of the processes
  All::value_type* latest_ = nullptr;
};

}  // namespace pinwatch::tool
