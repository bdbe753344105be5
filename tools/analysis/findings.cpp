#include "tools/analysis/findings.h"

#include <fmt/format.h>

#include <algorithm>

#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

using trace::Kind;

constexpr size_t kMostGroups = 1000;
constexpr size_t kMostRemembered = 200000;
constexpr uint64_t kOften = 8;

constexpr const char* kGlibcSetting =
    "GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x7fffffffffff";
constexpr const char* kJemallocSetting =
    "MALLOC_CONF=dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0";

bool is_the_programs(Kind kind) { return kind == Kind::kVerbs || kind == Kind::kIoUring; }

// A library has another address in each process, but the same offsets.
std::string site_of(const Stack& stack) {
  const Stack own = from_call_site(stack);
  if (own.empty()) return {};
  return own[0].file.empty() ? fmt::format("{}+{}", own[0].module, own[0].offset)
                             : fmt::format("{}:{}", own[0].file, own[0].line);
}

Finding describe_peak(const Process& process) {
  std::string title =
      fmt::format("pinned memory peaked at {} in {}", format_bytes(process.peak), process.label);
  if (process.memlock == 0) return {Level::kNotice, title + ", with no memlock limit", {}, ""};
  const double part = static_cast<double>(process.peak) / static_cast<double>(process.memlock);
  title += fmt::format(", {:.0f} % of the memlock limit of {}", 100 * part,
                       format_bytes(process.memlock));
  if (part < 0.8) return {Level::kNotice, title, {}, ""};
  return {Level::kWarning,
          title,
          {{"reached at", process.peak_at}},
          "Registrations fail at the limit. Raise it, with ulimit -l, memlock in limits.conf or "
          "LimitMEMLOCK= in a systemd unit, or deregister sooner."};
}

}  // namespace

Findings::Group& Findings::group_of(Topic topic, const Event& event, const Process& process) {
  std::pair key(topic, site_of(event.stack));
  const bool has_room = groups_.size() < kMostGroups || groups_.contains(key);
  if (!has_room) key.second = "further sites";
  const auto [entry, is_new] = groups_.try_emplace(key);
  Group& group = entry->second;
  if (is_new && has_room) {
    group.first.stack = from_call_site(event.stack);
    group.first.registered_at = from_call_site(event.registered_at);
    group.first.lost_at = from_call_site(event.lost_at);
  }
  if (is_new) {
    group.first.cause = event.cause;
    group.first.registration = event.registration;
  }
  group.processes.insert(process.number);
  ++group.count;
  add_at_most(group.bytes, event.range.size());
  return group;
}

void Findings::add(const Event& event, const Process& process) {
  const trace::Registration& registration = event.registration;
  if (event.type == Type::kStaleKey) {
    group_of(Topic::kStaleKey, event, process);
  } else if (event.type == Type::kRegistration) {
    add_registration(event, process);
  } else if (event.type == Type::kDeregistration) {
    const auto live = live_.find(
        {process.number, registration.kind, registration.lkey, event.range.start, event.range.end});
    if (live == live_.end()) return;
    --live->second->count;
    live->second->bytes -= std::min(live->second->bytes, event.range.size());
    live_.erase(live);
  } else if (event.type == Type::kInvalidation) {
    uses_jemalloc_ |=
        !event.stack.empty() && event.stack[0].module.find("jemalloc") != std::string::npos;
    if (is_the_programs(registration.kind) || registration.in_use) {
      group_of(Topic::kUnmapped, event, process);
    }
  }
}

void Findings::add_registration(const Event& event, const Process& process) {
  // A cache that has to register reports that just before the program's own registration.
  if (pinned_anew_.size() == kMostRemembered) pinned_anew_.clear();
  if (event.cost.inner) return void(pinned_anew_.emplace(process.number, event.thread));
  const bool pins = pinned_anew_.erase({process.number, event.thread}) != 0 || event.cost.pins;
  const trace::Registration& registration = event.registration;
  if (registered_before_.size() == kMostRemembered) registered_before_.clear();
  const size_t buffer = std::hash<std::string>()(
      fmt::format("{} {} {}", process.number, event.range.start, event.range.end));
  if (!registered_before_.insert(buffer).second) {
    Group& group = group_of(Topic::kRepeated, event, process);
    add_at_most(group.nanoseconds, event.cost.nanoseconds);
    if (registration.kind == Kind::kVerbs && !pins) ++group.served_by_the_cache;
  }
  // A cache keeps its regions by design.
  if (!is_the_programs(registration.kind)) return;
  lost_track_ |= live_.size() == kMostRemembered;
  if (live_.size() == kMostRemembered) return;
  live_.emplace(Identity{process.number, registration.kind, registration.lkey, event.range.start,
                         event.range.end},
                &group_of(Topic::kLeaked, event, process));
}

Finding Findings::describe(Topic topic, const Group& group) const {
  const Event& first = group.first;
  const std::string where =
      group.processes.size() > 1 ? " in " + counted(group.processes.size(), "process") : "";
  const std::string times = counted(group.count, "time") + where;
  const std::string churn =
      fmt::format("If the allocator gave the pages back to the kernel, {} makes it keep them.",
                  uses_jemalloc_ ? kJemallocSetting : kGlibcSetting);
  switch (topic) {
    case Topic::kStaleKey:
      return {Level::kError,
              fmt::format("a work request used lkey {:#x} after its memory was {}, {}",
                          first.registration.lkey, first.cause, times),
              {{"posted at", first.stack},
               {"released at", first.lost_at},
               {"registered at", first.registered_at}},
              "The device used the old pages. Deregister before the memory is freed or unmapped, "
              "or take keys from pinwatch_acquire."};
    case Topic::kRepeated:
      return {
          Level::kWarning,
          fmt::format(
              "the same buffers were registered again {}, which took {}{}", times,
              format_time(group.nanoseconds),
              group.served_by_the_cache != 0
                  ? fmt::format(" with {} of them not pinned anew", group.served_by_the_cache)
                  : ""),
          {{"registered at", first.stack}},
          is_the_programs(first.registration.kind)
              ? "Keep the registration, or cache it with pinwatch_acquire. The preload caches "
                "verbs registrations, and with --linger also those with remote rights. If a cache "
                "is in "
                "use, its memory may be going away between uses. " +
                    churn
              : "Its memory goes away between uses, or the cache's limits are too low. " + churn};
    case Topic::kLeaked:
      return {Level::kWarning,
              fmt::format("{} never deregistered, {} in all",
                          group.count == 1 ? "1 registration was"
                                           : fmt::format("{} registrations were", group.count),
                          format_bytes(group.bytes)),
              {{"registered at", first.stack}},
              "Its pages stay pinned, and its keys work, until the process ends. Deregister when "
              "the buffer is done with."};
    case Topic::kUnmapped:
      break;
  }
  return {Level::kNotice,
          fmt::format("memory was {} under a live registration, {}", first.cause, times),
          {{"released at", first.stack}, {"registered at", first.registered_at}},
          "A lazy cache does this by design. Anything else should deregister first, and "
          "--check-keys shows whether the key is used again. " +
              churn};
}

std::vector<Finding> Findings::conclude(const Processes& processes, bool whole) const {
  std::vector<std::pair<Topic, const Group*>> kept;
  for (const auto& [key, group] : groups_) {
    if (group.count < (key.first == Topic::kRepeated ? kOften : 1)) continue;
    if (key.first != Topic::kLeaked || whole) kept.emplace_back(key.first, &group);
  }
  std::stable_sort(kept.begin(), kept.end(), [](const auto& one, const auto& other) {
    return std::pair(one.first, other.second->count) < std::pair(other.first, one.second->count);
  });
  std::vector<Finding> findings;
  if (lost_track_) {
    findings.push_back({Level::kNotice,
                        fmt::format("only {} live registrations were followed", kMostRemembered),
                        {},
                        ""});
  }
  const std::vector<const Process*> by_peak = processes.by_peak();
  for (const Process* process : by_peak) {
    Finding peak = describe_peak(*process);
    if (peak.level != Level::kNotice || process == by_peak.front()) {
      findings.push_back(std::move(peak));
    }
  }
  for (const auto& [topic, group] : kept) findings.push_back(describe(topic, *group));
  std::stable_sort(findings.begin(), findings.end(), [](const Finding& one, const Finding& other) {
    return one.level < other.level;
  });
  return findings;
}

}  // namespace pinwatch::tool
