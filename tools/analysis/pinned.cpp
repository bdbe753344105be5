#include "tools/analysis/pinned.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace pinwatch::tool {
namespace {

constexpr size_t kMostProcesses = 4096;
constexpr size_t kMostSamples = 400;
constexpr size_t kMostFrames = 8;
constexpr size_t kLongestName = 1024;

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

bool is_the_systems(const Frame& frame) {
  constexpr std::array kLibraries{"libc.so",  "libstdc++",   "libibverbs",  "librdmacm",
                                  "liburing", "libjemalloc", "libmimalloc", "libtcmalloc"};
  const std::string_view name = std::string_view(frame.module).substr(frame.module.rfind('/') + 1);
  return frame.file.starts_with("/usr/include/") ||
         frame.file.find("include/pinwatch/") != std::string::npos ||
         std::any_of(kLibraries.begin(), kLibraries.end(),
                     [&](const char* library) { return name.starts_with(library); });
}

}  // namespace

Stack from_call_site(const Stack& stack) {
  auto first = std::find_if_not(stack.begin(), stack.end(), is_the_systems);
  if (first == stack.end()) first = stack.begin();
  auto end =
      std::find_if(first, stack.end(), [](const Frame& frame) { return frame.function == "main"; });
  if (end != stack.end()) ++end;
  Stack kept(first, first + std::min<ptrdiff_t>(end - first, kMostFrames));
  for (Frame& frame : kept) {
    for (std::string* name : {&frame.module, &frame.function, &frame.file}) {
      *name = name->substr(0, kLongestName);
    }
  }
  return kept;
}

Process& Processes::add(const Event& event) {
  std::pair key(event.host.substr(0, kLongestName), event.process);
  if (all_.size() >= kMostProcesses && !all_.contains(key)) key = {"", -1};
  const auto [entry, is_new] = all_.try_emplace(key);
  Process& process = entry->second;
  if (is_new) {
    process.number = all_.size();
    process.label =
        fmt::format("pid {}{}{}", key.second, key.first.empty() ? "" : " on ", key.first);
    if (event.rank >= 0) process.label = fmt::format("rank {} ({})", event.rank, process.label);
    if (key.second == -1) process.label = "all further processes";
  }
  if (trace::has_cause(event.type) || !event.cost.pins) return process;
  const uint64_t bytes = event.range.pages().size();
  if (event.type == Type::kDeregistration) {
    process.pinned -= std::min(process.pinned, bytes);
  } else {
    add_at_most(process.pinned, bytes);
    process.memlock = event.cost.memlock;
  }
  if (process.pinned > process.peak) {
    process.peak = process.pinned;
    process.peak_at = from_call_site(event.stack);
  }
  record(process, event.time);
  return process;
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
