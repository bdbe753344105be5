#include "tools/analysis/pinned.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "tools/environment.h"
#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

constexpr size_t kMostProcesses = 250000;

// The page draws a coarser line for a process that is not among the first few thousand.
size_t most_samples(const Process& process) { return process.number <= 4096 ? 400 : 12; }

void add_sample(std::vector<Process::Sample>& samples, Process::Sample sample, int64_t width) {
  if (samples.empty() || sample.time - samples.back().time >= width) {
    return samples.push_back(sample);
  }
  samples.back().highest = std::max(samples.back().highest, sample.highest);
  samples.back().last = sample.last;
}

void record(Process& process, int64_t time) {
  add_sample(process.samples, {time, process.pinned, process.pinned}, process.sample_width);
  while (process.samples.size() > most_samples(process)) {
    process.sample_width *= 2;
    for (const Process::Sample& sample : std::exchange(process.samples, {})) {
      add_sample(process.samples, sample, process.sample_width);
    }
  }
}

// A new registration there lies between two unmaps that look alike. If none does, the
// second hits the same registration first, as two discards under one watch do.
void follow_changes(Process& process, const Event& event) {
  if (event.type == Type::kRegistration && event.range.overlaps(process.changed)) {
    process.change = 0;
  }
  if (event.type != Type::kInvalidation) return;
  uint64_t change = mixed(mixed(mixed(0, event.range.start), event.range.end), event.cause);
  change =
      mixed(mixed(change, static_cast<uint64_t>(event.thread)), event.stacks.own.site_number());
  const trace::Registration& hit = event.registration;
  const uint64_t first_hit =
      mixed(mixed(mixed(mixed(0, hit.range.start), hit.range.end), hit.lkey), name_of(hit.kind));
  if (change == process.change && first_hit != process.first_hit) return;
  ++process.changes;
  process.change = change;
  process.changed = event.range;
  process.first_hit = first_hit;
}

}  // namespace

Process& Processes::find_or_add(const Event& event) {
  if (latest_ != nullptr && latest_->first == std::tie(event.process, event.rank, event.host)) {
    return latest_->second;
  }
  All::key_type key(event.process, event.rank, event.host);
  if (all_.size() >= kMostProcesses && !all_.contains(key)) key = {-1, -1, ""};
  const auto [entry, is_new] = all_.try_emplace(key);
  Process& process = entry->second;
  if (is_new) {
    const auto& [id, rank, host] = key;
    process.number = all_.size();
    process.rank = rank;
    process.stands_for_many = id == -1;
    process.label = fmt::format("pid {}{}{}", id, host.empty() ? "" : " on ", host);
    if (rank >= 0) process.label = fmt::format("rank {} ({})", rank, process.label);
    if (process.stands_for_many) process.label = "all further processes";
    ranks_.push_back(rank);
  }
  latest_ = &*entry;
  return process;
}

Process& Processes::add(const Event& event) {
  Process& process = find_or_add(event);
  process.sanitized = event.sanitized;
  if (event.type == Type::kStart) {
    ++process.starts;
    process.may_have_died = true;
    process.pinned = 0;
  }
  if (event.type == Type::kExit) process.may_have_died = false;
  follow_changes(process, event);
  if (event.type == Type::kSetting) {
    const auto* known = std::ranges::find_if(kSwitches, [&](const Switch& one) {
      return one.name == event.call.text() && !one.cache_of.empty();
    });
    if (known != kSwitches.end()) process.switches |= 1U << (known - kSwitches.begin());
  }
  if (process.stands_for_many) return process;
  if (!trace::has_cost(event.type) || !event.cost.pins || event.registration.is_on_gpu()) {
    return process;
  }
  const uint64_t bytes = event.range.pages().size();
  if (event.type == Type::kDeregistration) {
    process.pinned -= std::min(process.pinned, bytes);
  } else {
    add_at_most(process.pinned, bytes);
    process.memlock = event.cost.memlock;
  }
  if (process.pinned > process.peak) {
    process.peak = process.pinned;
    process.peak_at = event.stacks.own;
  }
  record(process, event.time);
  return process;
}

std::string Processes::ranks_of(const ProcessSet& some) const {
  std::vector<int> ranks;
  some.for_each([&](size_t number) {
    if (ranks_[number] >= 0) ranks.push_back(ranks_[number]);
  });
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return format_ranks(ranks);
}

std::vector<const Process*> Processes::by_peak() const {
  std::vector<const Process*> sorted;
  for (const auto& [key, process] : all_) {
    if (process.peak != 0) sorted.push_back(&process);
  }
  std::sort(sorted.begin(), sorted.end(), [](const Process* one, const Process* other) {
    return std::pair(other->peak, one->number) < std::pair(one->peak, other->number);
  });
  return sorted;
}

}  // namespace pinwatch::tool
