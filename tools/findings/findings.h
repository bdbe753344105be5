// What matters in a stream of events, grouped by call site. It needs bounded memory.
#pragma once

#include <map>
#include <unordered_map>

#include "tools/findings/repeats.h"
#include "tools/findings/revocations.h"
#include "tools/findings/suppressions.h"

namespace pinwatch::tool {

class Findings {
 public:
  // With `must_be_traced`, a program that is not traced is an error.
  explicit Findings(const Suppressions& suppressions, bool must_be_traced = false)
      : suppressions_(suppressions), must_be_traced_(must_be_traced) {}

  // Returns the finding if the event is the first of an error.
  std::optional<Finding> add(const Event& event, const Process& process);

  // Once, at the end. The gravest comes first. A registration can be called leaked only if the
  // trace is `whole`.
  std::vector<Finding> conclude(const Processes& processes, bool whole);

  // These three hold after conclude(). The second counts queues or processes, by the topic.
  [[nodiscard]] bool has_repeated_registrations() const { return has_repeats_; }
  [[nodiscard]] uint64_t shown(Topic topic) const { return shown_.at(static_cast<size_t>(topic)); }
  [[nodiscard]] size_t suppressed() const { return suppressed_; }

 private:
  // A group that is not shown is kept all the same. It may explain a remote access error.
  enum class Showing : uint8_t { kShown, kSuppressed, kOfNoInterest };
  using GroupKey = std::tuple<Topic, Showing, uint64_t>;

  struct Live {
    Group* group;
    const Process* process;
    uint64_t bytes;
    bool pins;
    uint32_t starts;  // see Process
  };

  struct Failed {
    Group* group = nullptr;
    uint64_t times = 0;
  };

  // `more` tells groups apart that have the same call sites.
  std::pair<const GroupKey, Group>& group_of(Topic topic, const Event& event, uint64_t more = 0,
                                             bool is_suppressed = false);
  std::optional<Finding> add_error(Topic topic, const Event& event, const Process& process);
  void add_registration(const Event& event, const Process& process);
  void add_invalidation(const Event& event, const Process& process);
  void add_failure(const Event& event, const Process& process);
  void find_holders(Group& failure, const Process& process) const;
  void add_gap(const Event& event, const Process& process);
  [[nodiscard]] bool is_worth_showing(Topic topic, const Group& group) const;
  void add_remote_access_errors(std::vector<Finding>& findings);
  std::optional<Finding> peak_finding(const Processes& processes);

  const Suppressions& suppressions_;
  const bool must_be_traced_;
  std::map<GroupKey, Group> groups_;
  std::array<size_t, kTopics.size()> groups_of_topic_{};
  std::array<uint64_t, kTopics.size()> shown_{};
  std::unordered_multimap<uint64_t, Live> live_;  // by a hash of process, kind, lkey and range
  size_t live_in_caches_ = 0;
  std::unordered_map<uint64_t, Failed> failed_;  // by a hash of process and first page
  size_t failures_with_holders_ = 0;
  Repeats repeats_;
  Revocations revocations_;
  size_t suppressed_ = 0;
  bool lost_track_ = false;
  bool has_repeats_ = false;
  bool follows_a_middleware_ = false;
};

}  // namespace pinwatch::tool
