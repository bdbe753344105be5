#include "tools/findings/findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace pinwatch::tool {
namespace {

using trace::Kind;

constexpr size_t kMostGroups = 1000;  // of each topic
constexpr size_t kMostRemembered = 200000;
constexpr size_t kMostInCaches = 100000;  // of those
constexpr size_t kMostFailuresWithHolders = 100;
constexpr size_t kMostHolders = 3;
constexpr size_t kMostKeysNamed = 3;
constexpr uint64_t kOften = 8;

bool is_the_programs(Kind kind) {
  return kind == Kind::kVerbs || kind == Kind::kIoUring || kind == Kind::kDmaBuf ||
         kind == Kind::kDevx;
}

uint64_t number_of_registration(const Event& event, const Process& process) {
  const trace::Registration& made = event.registration;
  const uint64_t owner = mixed(mixed(mixed(0, process.number), made.domains), made.lkey);
  return mixed(mixed(mixed(owner, event.range.start), event.range.end),
               static_cast<uint64_t>(made.kind));
}

uint64_t number_of_attempt(const Event& event, const Process& process) {
  return mixed(mixed(0, process.number), event.range.pages().start);
}

// Programs find out what a device can do by a registration that they expect to fail: of the whole
// address space, of no dma-buf, or with flags that it may not know.
bool is_a_probe(const Event& event) {
  const int error = event.refusal.error;
  if (event.range.size() >= uint64_t{1} << 47 || error == EBADF) return true;
  const bool is_unsupported =
      error == EOPNOTSUPP || error == EPROTONOSUPPORT || error == ENOSYS || error == EINVAL;
  return is_unsupported && (event.range.empty() || event.stacks.own.is_middlewares() ||
                            event.registration.kind == Kind::kDmaBuf);
}

// A middleware may end its own receives in any order as it shuts down. Under the sanitizer, the
// user hears nothing of what a cache does by design, or of a middleware's own registrations. Nor
// of repeats, since the sanitizer turns off the cache that would serve them.
bool is_of_interest(Topic topic, const Event& event) {
  const trace::Stacks<Stack>& stacks = event.stacks;
  if (topic == Topic::kInFlight) {
    // UCX may take a peer's reply for a completion. What it still holds is followed at its own
    // calls.
    if (event.registration.kind != Kind::kUcx && stacks.own.is_through_ucp()) return false;
    return !stacks.own.is_middlewares() || !stacks.released_at.is_middlewares() ||
           std::ranges::any_of(stacks.released_at.frames(), [](const Frame& frame) {
             return frame.function.ends_with("MPI_Free_mem");
           });
  }
  if (topic == Topic::kFailedRegistration) return !is_a_probe(event);
  if (topic == Topic::kLeaked && !is_the_programs(event.registration.kind)) return false;
  if (!event.sanitized || trace::is_an_error(event.type) || event.type == Type::kUnfollowed) {
    return true;
  }
  return topic != Topic::kUnmapped && topic != Topic::kRepeated &&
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
      if (!revocations_.add_error(event, process)) {
        return add_error(Topic::kRemoteAccess, event, process);
      }
      break;
    case Type::kRegistration:
      add_registration(event, process);
      break;
    case Type::kDeregistration:
      if (const auto live = live_.find(number_of_registration(event, process));
          live != live_.end()) {
        live_.erase(live);
        if (!is_the_programs(event.registration.kind)) --live_in_caches_;
      }
      break;
    case Type::kInvalidation:
      add_invalidation(event, process);
      break;
    case Type::kFailedRegistration:
      add_failure(event, process);
      break;
    case Type::kUnfollowed:
      add_gap(event, process);
      break;
    case Type::kFollowed:
      follows_a_middleware_ |=
          event.registration.kind == Kind::kUcx || event.registration.kind == Kind::kLibfabric;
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
  return describe(topic, group, must_be_traced_);
}

void Findings::add_registration(const Event& event, const Process& process) {
  if (const auto failed = failed_.extract(number_of_attempt(event, process))) {
    failed.mapped().group->recovered += failed.mapped().times;
  }
  if (const auto repeat = repeats_.add_registration(event, process)) {
    Group& group = group_of(Topic::kRepeated, event).second;
    count_in(group, process.number, event.range.size());
    add_at_most(group.nanoseconds, event.cost.nanoseconds);
    group.switches |= process.switches;
    if (repeat->loss != nullptr && group.after_a_loss++ == 0) group.loss = *repeat->loss;
    has_repeats_ = true;
  }
  // A cache keeps its regions by design. They are followed only to say who holds pinned memory.
  const bool is_cached = !is_the_programs(event.registration.kind);
  if (process.stands_for_many || (is_cached && live_in_caches_ == kMostInCaches)) return;
  if (!is_cached && live_.size() - live_in_caches_ == kMostRemembered) {
    lost_track_ = true;
    return;
  }
  if (is_cached) ++live_in_caches_;
  live_.emplace(number_of_registration(event, process),
                Live{&group_of(Topic::kLeaked, event).second, &process, event.range.size(),
                     event.cost.pins, process.starts});
}

void Findings::add_invalidation(const Event& event, const Process& process) {
  const trace::Registration& hit = event.registration;
  repeats_.add_invalidation(event, process);
  if (!hit.revoked && !hit.in_use && !is_the_programs(hit.kind)) return;
  Group& group = group_of(hit.revoked ? Topic::kRevoked : Topic::kUnmapped, event).second;
  const std::pair change(process.number, process.changes);
  if (std::exchange(group.last_change, change) != change || hit.revoked) {
    count_in(group, process.number, event.range.size());
  }
  if (!hit.revoked) return;
  if (group.revoked.size() < kMostKeysNamed) group.revoked.emplace_back(hit.rkey, event.time);
  revocations_.add({hit.range, event.time, hit.rkey, event.cause, &process, &group});
}

void Findings::add_failure(const Event& event, const Process& process) {
  const uint64_t kind = mixed(static_cast<uint64_t>(event.refusal.error),
                              trace::name_at(trace::kFaults, event.refusal.fault));
  auto& [key, group] = group_of(Topic::kFailedRegistration, event, kind);
  count_in(group, process.number, event.range.size());
  if (std::get<Showing>(key) == Showing::kOfNoInterest) return;
  if (group.count == 1 && failures_with_holders_++ < kMostFailuresWithHolders) {
    find_holders(group, process);
  }
  if (failed_.size() == kMostRemembered) failed_.clear();
  Failed& failed = failed_[number_of_attempt(event, process)];
  if (failed.group != &group) failed = {&group, 0};
  ++failed.times;
}

void Findings::find_holders(Group& failure, const Process& process) const {
  std::unordered_map<const Group*, Holder> by_site;
  for (const auto& [number, live] : live_) {
    if (live.process != &process || !live.pins || live.starts != process.starts) continue;
    for (Holder* holder : {&by_site[live.group], &failure.pinned}) {
      add_at_most(holder->bytes, live.bytes);
      ++holder->count;
    }
  }
  for (const auto& [site, holder] : by_site) {
    failure.holders.push_back({holder.bytes, holder.count, site->first.stacks.own});
  }
  std::ranges::sort(failure.holders, std::greater(), [](const Holder& holder) {
    return std::tuple(holder.bytes, holder.count, holder.stack.site_number());
  });
  failure.holders.resize(std::min(failure.holders.size(), kMostHolders));
}

void Findings::add_gap(const Event& event, const Process& process) {
  const Topic topic = topic_of(event.gap);
  const std::string_view name = event.call.text();
  Group& group = group_of(topic, event, mixed(static_cast<uint64_t>(event.gap), name),
                          suppressions_.hide(topic, name))
                     .second;
  count_in(group, process.number, 0);
  if (group.numbers.size() < kMostKeysNamed &&
      std::ranges::count(group.numbers, event.number) == 0) {
    group.numbers.push_back(event.number);
  }
}

// A middleware's transfers are followed where they begin, whatever queues serve them. And it tries
// a registration again by design, with fewer rights or after an eviction.
bool Findings::is_worth_showing(Topic topic, const Group& group) const {
  const Event& first = group.first;
  if (topic == Topic::kUnfollowed && first.gap <= trace::Gap::kDirectQueuePair) {
    return !follows_a_middleware_ || !first.stacks.own.is_middlewares();
  }
  if (topic == Topic::kFailedRegistration && group.recovered >= group.count) {
    return !first.sanitized && !first.stacks.own.is_middlewares();
  }
  return group.count >= (topic == Topic::kRepeated ? kOften : 1);
}

void Findings::add_remote_access_errors(std::vector<Finding>& findings) {
  bool lacks_a_cause = false;
  for (const Revocations::Error& error : revocations_.join()) {
    const std::optional<Revocations::Revocation>& cause = error.cause;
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
  if (lacks_a_cause && revocations_.has_forgotten()) {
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
    if (suppressions_.hide(Topic::kPinned, trace::Stacks<Stack>{.own = process->peak_at})) {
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
    // A process that was killed could not deregister, and has not looked for closed rings.
    if (whole && !live.process->may_have_died && live.starts == live.process->starts) {
      count_in(*live.group, live.process->number, live.bytes);
    }
  }
  std::vector<Finding> findings;
  add_remote_access_errors(findings);
  std::vector<std::pair<Topic, const Group*>> kept;
  for (const auto& [key, group] : groups_) {
    const auto [topic, showing, sites] = key;
    if (!is_worth_showing(topic, group)) continue;
    if (showing == Showing::kShown) {
      kept.emplace_back(topic, &group);
      shown_.at(static_cast<size_t>(topic)) += group.count;
    }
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
  std::optional<Finding> peak = peak_finding(processes);
  for (const auto& [topic, group] : kept) {
    if (peak && topic > Topic::kPinned) findings.push_back(*std::exchange(peak, std::nullopt));
    findings.push_back(describe(topic, *group, must_be_traced_));
    findings.back().ranks = processes.ranks_of(group->processes);
  }
  if (peak) findings.push_back(*peak);
  std::stable_sort(findings.begin(), findings.end(), [](const Finding& one, const Finding& other) {
    return one.level < other.level;
  });
  return findings;
}

}  // namespace pinwatch::tool
