// What matters in a stream of events, grouped by call site. It needs bounded memory.
#pragma once

#include <map>
#include <set>
#include <unordered_set>

#include "tools/analysis/pinned.h"

namespace pinwatch::tool {

enum class Level : uint8_t { kError, kWarning, kNotice };

constexpr std::string_view name_of(Level level) {
  return std::array{"error", "warning", "notice"}.at(static_cast<size_t>(level));
}

struct Finding {
  Level level;
  std::string title;
  std::vector<std::pair<std::string, Stack>> stacks;  // of the first time, each with its label
  std::string advice;
};

class Findings {
 public:
  void add(const Event& event, const Process& process);

  // The gravest first. A registration can be called leaked only if the trace is `whole`.
  [[nodiscard]] std::vector<Finding> conclude(const Processes& processes, bool whole) const;

 private:
  enum class Topic : uint8_t { kStaleKey, kRepeated, kLeaked, kUnmapped };

  struct Group {
    uint64_t count = 0;
    uint64_t bytes = 0;
    int64_t nanoseconds = 0;
    uint64_t served_by_the_cache = 0;
    std::set<size_t> processes;
    Event first;
  };

  // A live registration is identified by its process, kind, lkey and range.
  using Identity = std::tuple<size_t, trace::Kind, uint32_t, uintptr_t, uintptr_t>;

  Group& group_of(Topic topic, const Event& event, const Process& process);
  void add_registration(const Event& event, const Process& process);
  [[nodiscard]] Finding describe(Topic topic, const Group& group) const;

  std::map<std::pair<Topic, std::string>, Group> groups_;
  std::multimap<Identity, Group*> live_;
  bool lost_track_ = false;
  std::unordered_set<size_t> registered_before_;  // hashes
  std::set<std::pair<size_t, int>> pinned_anew_;  // by process and thread
  bool uses_jemalloc_ = false;
};

}  // namespace pinwatch::tool
