#include "tools/symbols/symbolizer.h"

#include <cstdio>
#include <utility>

namespace pinwatch::tool {

Stack Symbolizer::name(std::vector<Frame> frames, int process) {
  if (perf_maps_.size() > 64) perf_maps_.clear();
  std::vector<Frame> named;
  for (Frame& frame : frames) {
    const bool has_names = !frame.function.empty() || !frame.file.empty();
    if (!has_names && !frame.module.empty()) {
      const std::vector<Frame>& calls = describe(frame.module, frame.offset);
      named.insert(named.end(), calls.begin(), calls.end());
      continue;
    }
    if (!has_names && process != 0) {
      perf_maps_.try_emplace(process, process).first->second.add_name(frame);
    }
    named.push_back(std::move(frame));
  }
  return Stack(std::move(named));
}

Stack Symbolizer::name(const trace::Ring& ring, trace::Stack stack, int process) {
  std::vector<Frame> frames;
  for (const trace::Frame frame : ring.stacks.find(stack)) {
    frames.push_back({std::string(ring.module_of(frame)), frame.offset, {}, {}, 0});
  }
  return name(std::move(frames), process);
}

const std::vector<Frame>& Symbolizer::describe(const std::string& path, uint64_t return_offset) {
  if (!DebugInfo::can_be_read() && !std::exchange(has_warned_, true)) {
    std::fputs("pinwatch: without libdw of elfutils, stacks have no function names or lines\n",
               stderr);
  }
  // A trace file can name any number of modules and frames, so the cache of names is bounded.
  if (remembered_ > 50000 || modules_.size() > 500) {
    modules_.clear();
    remembered_ = 0;
  }
  auto known = modules_.find(path);
  if (known == modules_.end()) known = modules_.emplace(path, Module{DebugInfo(path), {}}).first;
  Module& module = known->second;
  const auto [entry, is_new] = module.frames.try_emplace(return_offset);
  if (!is_new) return entry->second;
  remembered_ += 1 + path.size() / 256;
  Frame frame;
  frame.module = path;
  frame.offset = return_offset;
  return entry->second = module.contents.describe(frame);
}

}  // namespace pinwatch::tool
