#include "tools/analysis/findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace pinwatch::tool {
namespace {

using trace::Kind;

constexpr size_t kMostGroups = 1000;  // of each topic
constexpr size_t kMostRemembered = 200000;
constexpr size_t kMostRevocations = 2000000;
constexpr size_t kMostRemoteAccessErrors = 10000;
constexpr size_t kMostKeysNamed = 3;
constexpr uint64_t kOften = 8;

bool is_the_programs(Kind kind) {
  return kind == Kind::kVerbs || kind == Kind::kIoUring || kind == Kind::kDmaBuf ||
         kind == Kind::kDevx;
}

// A buffer that several domains register is no repeat.
uint64_t number_of_buffer(const Event& event, const Process& process) {
  const uint64_t owner = mixed(mixed(0, process.number), event.registration.domains);
  return mixed(mixed(owner, event.range.start), event.range.end);
}

uint64_t number_of_registration(const Event& event, const Process& process) {
  return mixed(mixed(number_of_buffer(event, process), event.registration.lkey),
               static_cast<uint64_t>(event.registration.kind));
}

// A middleware may end its own receives in any order as it shuts down. Under the sanitizer, the
// user hears nothing of what a cache does by design, or of a middleware's own registrations.
bool is_of_interest(Topic topic, const Event& event) {
  const trace::Stacks<Stack>& stacks = event.stacks;
  if (topic == Topic::kInFlight) {
    return !stacks.own.is_middlewares() || !stacks.released_at.is_middlewares() ||
           std::ranges::any_of(stacks.released_at.frames(), [](const Frame& frame) {
             return frame.function.ends_with("MPI_Free_mem");
           });
  }
  if (!event.sanitized || trace::is_an_error(event.type)) return true;
  return topic != Topic::kUnmapped &&
         !(topic == Topic::kRevoked ? stacks.registered_at : stacks.own).is_middlewares();
}

void count_in(Group& group, size_t process, uint64_t bytes) {
  group.processes.add(process);
  ++group.count;
  add_at_most(group.bytes, bytes);
}

}  // namespace

std::pair<const Findings::GroupKey, Group>& Findings::group_of(Topic topic, const Event& event,
                                                               uint64_t more, bool is_suppressed) {
  const trace::Stacks<Stack>& stacks = event.stacks;
  Showing showing = Showing::kShown;
  if (is_suppressed || suppressions_.hide(topic, stacks)) showing = Showing::kSuppressed;
  if (!is_of_interest(topic, event)) showing = Showing::kOfNoInterest;
  if (topic == Topic::kRevoked) more = stacks.registered_at.site_number();
  GroupKey key(
      topic, showing,
      mixed(mixed(mixed(1, more), stacks.own.site_number()), stacks.released_at.site_number()));
  if (const auto known = groups_.find(key); known != groups_.end()) return *known;
  const bool has_room = groups_of_topic_.at(static_cast<size_t>(topic))++ < kMostGroups;
  if (!has_room) std::get<uint64_t>(key) = 0;
  const auto [entry, is_new] = groups_.try_emplace(key);
  if (is_new) entry->second.first = event;
  // The first error's stacks are better than none.
  if (!has_room && !trace::is_an_error(event.type)) entry->second.first.stacks = {};
  return *entry;
}

std::optional<Finding> Findings::add(const Event& event, const Process& process) {
  switch (event.type) {
    case Type::kStaleKey:
      return add_error(Topic::kStaleKey, event, process);
    case Type::kInFlight:
      return add_error(Topic::kInFlight, event, process);
    case Type::kWriteAfterFree:
      return add_error(Topic::kWriteAfterFree, event, process);
    case Type::kRemoteAccessError:
      if (remote_access_errors_.size() == kMostRemoteAccessErrors) {
        return add_error(Topic::kRemoteAccess, event, process);
      }
      remote_access_errors_.emplace(event.registration.rkey,
                                    RemoteAccessError{event, &process, std::nullopt});
      break;
    case Type::kRegistration:
      add_registration(event, process);
      break;
    case Type::kDeregistration:
      if (const auto live = live_.find(number_of_registration(event, process));
          live != live_.end()) {
        live_.erase(live);
      }
      break;
    case Type::kInvalidation:
      add_invalidation(event, process);
      break;
    default:
      break;
  }
  return std::nullopt;
}

std::optional<Finding> Findings::add_error(Topic topic, const Event& event,
                                           const Process& process) {
  auto& [key, group] = group_of(topic, event);
  count_in(group, process.number, event.range.size());
  if (group.count != 1 || std::get<Showing>(key) != Showing::kShown) return std::nullopt;
  return describe(topic, group, uses_jemalloc_);
}

void Findings::add_registration(const Event& event, const Process& process) {
  // A cache that has to register reports that just before the program's own registration.
  if (pinned_anew_.size() == kMostRemembered) pinned_anew_.clear();
  if (event.cost.inner) return void(pinned_anew_.emplace(process.number, event.thread));
  const bool pins = pinned_anew_.erase({process.number, event.thread}) != 0 || event.cost.pins;
  const Kind kind = event.registration.kind;
  if (registered_before_.size() == kMostRemembered) registered_before_.clear();
  if (!registered_before_.insert(number_of_buffer(event, process)).second) {
    Group& group = group_of(Topic::kRepeated, event).second;
    count_in(group, process.number, event.range.size());
    add_at_most(group.nanoseconds, event.cost.nanoseconds);
    if (kind == Kind::kVerbs && !pins) ++group.served_by_the_cache;
    has_repeats_ = true;
  }
  // A cache keeps its regions by design.
  if (!is_the_programs(kind)) return;
  lost_track_ |= live_.size() == kMostRemembered;
  if (live_.size() == kMostRemembered) return;
  live_.emplace(number_of_registration(event, process),
                Live{&group_of(Topic::kLeaked, event).second, process.number, event.range.size()});
}

void Findings::add_invalidation(const Event& event, const Process& process) {
  const trace::Registration& hit = event.registration;
  const std::span<const Frame> frames = event.stacks.own.frames();
  uses_jemalloc_ |= !frames.empty() && frames[0].module.find("jemalloc") != std::string::npos;
  if (!hit.revoked && !hit.in_use && !is_the_programs(hit.kind)) return;
  Group& group = group_of(hit.revoked ? Topic::kRevoked : Topic::kUnmapped, event).second;
  count_in(group, process.number, event.range.size());
  if (!hit.revoked) return;
  if (group.revoked.size() < kMostKeysNamed) group.revoked.emplace_back(hit.rkey, event.time);
  if (revocations_.size() == kMostRevocations) {
    forgot_revocations_ = true;
    join_remote_access_errors();
  }
  revocations_.push_back({hit.range, event.time, hit.rkey, event.cause, &process, &group});
}

// Keys and addresses repeat, over time and between hosts, and the hosts' clocks differ. So the
// cause is the revocation of that key and address that is nearest in time.
void Findings::join_remote_access_errors() {
  for (const Revocation& revocation : std::exchange(revocations_, {})) {
    const auto [first, end] = remote_access_errors_.equal_range(revocation.rkey);
    std::for_each(first, end, [&](auto& entry) {
      RemoteAccessError& error = entry.second;
      const auto distance = [&](const Revocation& other) {
        return std::abs(other.time - error.event.time);
      };
      if (revocation.range.overlaps(error.event.range) &&
          (!error.cause || distance(revocation) < distance(*error.cause))) {
        error.cause = revocation;
      }
    });
  }
}

void Findings::add_remote_access_errors(std::vector<Finding>& findings) {
  join_remote_access_errors();
  bool lacks_a_cause = false;
  for (const auto& [rkey, error] : remote_access_errors_) {
    const std::optional<Revocation>& cause = error.cause;
    const trace::Stacks<Stack> stacks = cause ? cause->group->first.stacks : trace::Stacks<Stack>{};
    Group& group =
        group_of(Topic::kRemoteAccess, error.event, cause ? mixed(1, stacks.own.site_number()) : 0,
                 suppressions_.hide(Topic::kRemoteAccess, stacks))
            .second;
    count_in(group, (cause ? cause->process : error.process)->number, error.event.range.size());
    lacks_a_cause |= !cause;
    if (!cause || group.count != 1) continue;
    group.revocation = Event{
        {.time = cause->time, .cause = cause->cause, .call = cause->group->first.call}, {}, stacks};
    group.revoked_in = cause->process;
    group.failed_in = error.process;
  }
  if (lacks_a_cause && forgot_revocations_) {
    findings.push_back({Level::kNotice,
                        "there were too many revocations to keep; to join them all, name the trace "
                        "with the remote access error first"});
  }
}

std::optional<Finding> Findings::peak_finding(const Processes& processes) {
  const std::vector<const Process*> by_peak = processes.by_peak();
  const Process* highest = nullptr;
  ProcessSet near_limit;
  bool is_suppressed = false;
  for (const Process* process : by_peak) {
    if (!is_near_limit(*process)) continue;
    if (suppressions_.hide(Topic::kPinned, {.own = process->peak_at})) {
      is_suppressed = true;
      continue;
    }
    if (highest == nullptr) highest = process;
    near_limit.add(process->number);
  }
  suppressed_ += is_suppressed ? 1 : 0;
  if (highest == nullptr) {
    if (by_peak.empty() || is_suppressed || by_peak.front()->sanitized) return std::nullopt;
    highest = by_peak.front();
  }
  Finding finding = describe_peak(*highest, near_limit.size());
  finding.ranks = processes.ranks_of(near_limit);
  return finding;
}

std::vector<Finding> Findings::conclude(const Processes& processes, bool whole) {
  for (const auto& [number, live] : live_) {
    if (whole) count_in(*live.group, live.process, live.bytes);
  }
  std::vector<Finding> findings;
  add_remote_access_errors(findings);
  std::vector<std::pair<Topic, const Group*>> kept;
  for (const auto& [key, group] : groups_) {
    const auto [topic, showing, sites] = key;
    if (group.count < (topic == Topic::kRepeated ? kOften : 1)) continue;
    if (showing == Showing::kShown) kept.emplace_back(topic, &group);
    if (showing == Showing::kSuppressed) ++suppressed_;
  }
  std::stable_sort(kept.begin(), kept.end(), [](const auto& one, const auto& other) {
    return std::tuple(one.first, other.second->count, one.second->first.time) <
           std::tuple(other.first, one.second->count, other.second->first.time);
  });
  if (lost_track_) {
    findings.push_back(
        {Level::kNotice, fmt::format("only {} live registrations were followed", kMostRemembered)});
  }
  if (std::optional<Finding> peak = peak_finding(processes)) findings.push_back(std::move(*peak));
  for (const auto& [topic, group] : kept) {
    findings.push_back(describe(topic, *group, uses_jemalloc_));
    findings.back().ranks = processes.ranks_of(group->processes);
  }
  std::stable_sort(findings.begin(), findings.end(), [](const Finding& one, const Finding& other) {
    return one.level < other.level;
  });
  return findings;
}

}  // namespace pinwatch::tool
