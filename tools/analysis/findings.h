// What matters in a stream of events, grouped by call site. It needs bounded memory.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "tools/analysis/suppressions.h"

namespace pinwatch::tool {

class Findings {
 public:
  explicit Findings(const Suppressions& suppressions) : suppressions_(suppressions) {}

  // Returns the finding if the event is the first of an error.
  std::optional<Finding> add(const Event& event, const Process& process);

  // Once, at the end. The gravest comes first. A registration can be called leaked only if the
  // trace is `whole`.
  std::vector<Finding> conclude(const Processes& processes, bool whole);

  [[nodiscard]] bool has_repeated_registrations() const { return has_repeats_; }
  [[nodiscard]] size_t suppressed() const { return suppressed_; }

 private:
  // A group that is not shown is kept all the same. It may explain a remote access error.
  enum class Showing : uint8_t { kShown, kSuppressed, kOfNoInterest };
  using GroupKey = std::tuple<Topic, Showing, uint64_t>;

  struct Live {
    Group* group;
    size_t process;
    uint64_t bytes;
  };

  struct Revocation {
    Range range;
    int64_t time;
    uint32_t rkey;
    uint32_t cause;
    const Process* process;
    const Group* group;
  };

  struct RemoteAccessError {
    Event event;
    const Process* process;
    std::optional<Revocation> cause;
  };

  // `more` tells groups apart that have the same call sites.
  std::pair<const GroupKey, Group>& group_of(Topic topic, const Event& event, uint64_t more = 0,
                                             bool is_suppressed = false);
  std::optional<Finding> add_error(Topic topic, const Event& event, const Process& process);
  void add_registration(const Event& event, const Process& process);
  void add_invalidation(const Event& event, const Process& process);
  void join_remote_access_errors();
  void add_remote_access_errors(std::vector<Finding>& findings);
  std::optional<Finding> peak_finding(const Processes& processes);

  const Suppressions& suppressions_;
  std::map<GroupKey, Group> groups_;
  std::array<size_t, kTopics.size()> groups_of_topic_{};
  std::unordered_multimap<uint64_t, Live> live_;    // by a hash of process, kind, lkey and range
  std::unordered_set<uint64_t> registered_before_;  // hashes
  std::set<std::pair<size_t, int>> pinned_anew_;    // by process and thread
  std::deque<Revocation> revocations_;
  std::multimap<uint32_t, RemoteAccessError> remote_access_errors_;  // by rkey
  size_t suppressed_ = 0;
  bool lost_track_ = false;
  bool forgot_revocations_ = false;
  bool has_repeats_ = false;
  bool uses_jemalloc_ = false;
};

}  // namespace pinwatch::tool
