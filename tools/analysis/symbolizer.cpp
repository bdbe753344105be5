#include "tools/analysis/symbolizer.h"

#include <cstdio>
#include <utility>

namespace pinwatch::tool {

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
