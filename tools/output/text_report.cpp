#include "tools/output/outputs.h"

#include <fmt/format.h>

#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

constexpr size_t kFindingsOfALevel = 10;
constexpr size_t kFramesOfAFinding = 4;

std::string format_registration(const trace::Registration& registration) {
  using trace::Kind;
  std::string text =
      fmt::format("  hit {} {}", name_of(registration.kind), format_range(registration.range));
  if (registration.kind == Kind::kWatch || registration.kind >= Kind::kLibfabric) return text;
  text += registration.kind == Kind::kIoUring
              ? fmt::format(", buffer {}", registration.lkey)
              : fmt::format(", lkey {:#x}, rkey {:#x}", registration.lkey, registration.rkey);
  if (registration.revoked) return text + ", revoked";
  return text + (registration.in_use ? ", in use" : ", idle");
}

std::string format_finding(const Finding& finding, FILE* stream) {
  constexpr std::array kColours{Colour::kRed, Colour::kYellow, Colour::kCyan};
  const std::string_view level = name_of(finding.level);
  std::string text =
      wrapped(fmt::format("pinwatch: {}: {}", level, printable(finding.title)), "  ");
  text.replace(text.find(level), level.size(),
               coloured(level, kColours.at(static_cast<size_t>(finding.level)), stream));
  for (const auto& [label, stack] : finding.stacks) {
    if (!stack.empty()) {
      text += fmt::format("  {}:\n{}", label, format_stack(stack, kFramesOfAFinding));
    }
  }
  return finding.advice.empty() ? text : text + wrapped("  To do: " + finding.advice, "    ");
}

}  // namespace

void TextReport::count(const Event& event) {
  if (event.type == Type::kMemoryChange) ++other_changes_;
  if (event.type != Type::kInvalidation) return;
  ++invalidations_[event.cause];
  if (event.registration.in_use) ++in_use_;
}

void TextReport::show(const Event& event) const {
  if (event.type != Type::kMemoryChange && event.type != Type::kInvalidation) return;
  std::string text = fmt::format("pinwatch: {}: {} {}\n  source {}, pid {}, thread {}{}\n",
                                 trace::kTypes.at(static_cast<size_t>(event.type)), event.cause,
                                 format_range(event.range), event.source, event.process,
                                 event.thread != 0 ? std::to_string(event.thread) : "unknown",
                                 event.rank >= 0 ? fmt::format(", rank {}", event.rank) : "");
  text += format_stack(event.stack);
  if (event.type == Type::kInvalidation) {
    text += wrapped(format_registration(event.registration), "      ") +
            format_stack(event.registered_at);
  }
  put(stream_, text);
}

void TextReport::show(const std::vector<Finding>& findings) const {
  std::map<Level, size_t> shown;
  size_t left_out = 0;
  for (const Finding& finding : findings) {
    if (++shown[finding.level] <= kFindingsOfALevel) {
      put(stream_, format_finding(finding, stream_));
    } else {
      ++left_out;
    }
  }
  if (left_out != 0) {
    put(stream_,
        fmt::format("pinwatch: --html also shows {}\n", counted(left_out, "lesser finding")));
  }
}

void TextReport::summarize(uint64_t registrations, uint64_t lost) const {
  uint64_t total = 0;
  std::string causes;
  for (const auto& [cause, count] : invalidations_) {
    total += count;
    causes += fmt::format("{}{} {}", causes.empty() ? "" : ", ", count, cause);
  }
  std::string line =
      fmt::format("pinwatch: summary: {}, {}", counted(registrations, "registration"),
                  counted(total, "invalidation"));
  if (total != 0) line += fmt::format(" ({}; {} in use)", causes, in_use_);
  if (other_changes_ != 0) line += ", " + counted(other_changes_, "other release");
  if (lost != 0) line += ", " + counted(lost, "event") + " lost";
  put(stream_, wrapped(line, "  "));
}

}  // namespace pinwatch::tool
