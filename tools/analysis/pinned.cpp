#include "tools/analysis/pinned.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace pinwatch::tool {
namespace {

constexpr size_t kMostProcesses = 4096;
constexpr size_t kMostSamples = 400;

void add_sample(std::vector<Process::Sample>& samples, Process::Sample sample, int64_t width) {
  if (samples.empty() || sample.time - samples.back().time >= width) {
    return samples.push_back(sample);
  }
  samples.back().highest = std::max(samples.back().highest, sample.highest);
  samples.back().last = sample.last;
}

void record(Process& process, int64_t time) {
  add_sample(process.samples, {time, process.pinned, process.pinned}, process.sample_width);
  while (process.samples.size() > kMostSamples) {
    process.sample_width *= 2;
    for (const Process::Sample& sample : std::exchange(process.samples, {})) {
      add_sample(process.samples, sample, process.sample_width);
    }
  }
}

}  // namespace

Process& Processes::find_or_add(const Event& event) {
  if (latest_ != nullptr && latest_->first.second == event.process &&
      latest_->first.first == event.host) {
    return latest_->second;
  }
  std::pair key(event.host, event.process);
  if (all_.size() >= kMostProcesses && !all_.contains(key)) key = {"", -1};
  const auto [entry, is_new] = all_.try_emplace(key);
  Process& process = entry->second;
  if (is_new) {
    process.number = all_.size();
    process.label =
        fmt::format("pid {}{}{}", key.second, key.first.empty() ? "" : " on ", key.first);
    if (event.rank >= 0) process.label = fmt::format("rank {} ({})", event.rank, process.label);
    if (key.second == -1) process.label = "all further processes";
    process.rank = key.second != -1 ? event.rank : -1;
  }
  latest_ = &*entry;
  return process;
}

Process& Processes::add(const Event& event) {
  Process& process = find_or_add(event);
  process.sanitized = event.sanitized;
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

std::set<int> Processes::ranks_of(const ProcessSet& some) const {
  std::set<int> ranks;
  for (const auto& [key, process] : all_) {
    if (process.rank >= 0 && some.contains(process.number)) ranks.insert(process.rank);
  }
  return ranks;
}

std::vector<const Process*> Processes::by_peak() const {
  std::vector<const Process*> sorted;
  for (const auto& [key, process] : all_) {
    if (process.peak != 0) sorted.push_back(&process);
  }
  std::stable_sort(sorted.begin(), sorted.end(), [](const Process* one, const Process* other) {
    return one->peak > other->peak;
  });
  return sorted;
}

}  // namespace pinwatch::tool
