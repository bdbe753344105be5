#include "tools/findings/suppressions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include "tools/analysis/lines.h"
#include "tools/failure.h"
#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

constexpr size_t kMostRules = 10000;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

uint32_t topics_named(std::string_view name) {
  if (name == "*") return UINT32_MAX;
  const auto* topic = std::ranges::find(kTopics, name);
  if (topic == kTopics.end()) {
    throw BadLine(fmt::format("it must start with * or one of {}, and then a colon",
                              fmt::join(kTopics, ", ")));
  }
  return 1U << (topic - kTopics.begin());
}

// A path may be given from any of its folders on.
bool matches_path(const std::string& pattern, const std::string& path) {
  for (size_t start = 0; start < path.size();
       start = std::min(path.find('/', start), path.size()) + 1) {
    if (fnmatch(pattern.c_str(), &path[start], 0) == 0) return true;
  }
  return false;
}

bool matches(const std::string& pattern, const Frame& frame) {
  const auto is = [&](const std::string& name) {
    return !name.empty() && (name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0);
  };
  return is(frame.function) || is(short_name(frame.function)) ||
         matches_path(pattern, frame.module) || matches_path(pattern, frame.file) ||
         matches_path(pattern, place_of(frame));
}

}  // namespace

void Suppressions::read(const std::string& path) {
  for_each_line(path, kBadUsage, [&](std::string_view line, uint64_t /*number*/) {
    line = trimmed(line);
    if (line.find('\r') != std::string_view::npos) throw BadLine("its lines end in CR alone");
    if (line.starts_with('#')) return;
    line = line.substr(0, std::min(line.find(" #"), line.find("\t#")));
    const size_t colon = std::min(line.find(':'), line.size());
    const Rule rule{topics_named(trimmed(line.substr(0, colon))),
                    std::string(trimmed(line.substr(std::min(colon + 1, line.size()))))};
    if (rule.pattern.empty()) throw BadLine("it needs a colon and a pattern, as in leak:open_*");
    if (rules_.size() == kMostRules) throw BadLine("there are more than 10,000 suppressions");
    rules_.push_back(rule);
  });
}

uint32_t Suppressions::topics_of(const Stack& stack) const {
  if (stack.empty()) return 0;
  std::optional<uint32_t>& known = stack.suppressed_topics();
  if (known) return *known;
  uint32_t topics = 0;
  for (const Rule& rule : rules_) {
    const auto is_named = [&](const Frame& frame) { return matches(rule.pattern, frame); };
    if (std::ranges::any_of(stack.frames(), is_named)) topics |= rule.topics;
  }
  known = topics;
  return topics;
}

bool Suppressions::hide(Topic topic, std::string_view name) const {
  const std::string program(name);
  const bool may_be_cut = name.size() == sizeof(trace::CallName);
  return !name.empty() && std::ranges::any_of(rules_, [&](const Rule& rule) {
    return (rule.topics >> static_cast<unsigned>(topic) & 1) != 0 &&
           (matches_path(rule.pattern, program) || (may_be_cut && rule.pattern.starts_with(name)));
  });
}

bool Suppressions::hide(Topic topic, const trace::Stacks<Stack>& stacks) const {
  const uint32_t topics =
      topics_of(stacks.own) | topics_of(stacks.registered_at) | topics_of(stacks.released_at);
  return (topics >> static_cast<unsigned>(topic) & 1) != 0;
}

}  // namespace pinwatch::tool
