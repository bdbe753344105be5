#include "tools/output/outputs.h"

#include <fmt/format.h>

#include <utility>

#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

constexpr size_t kMostErrors = 100;
constexpr size_t kFindingsOfALevel = 10;
constexpr size_t kFramesOfAFinding = 4;
constexpr size_t kFramesOfAnError = 8;

std::string format_domains(uint64_t set) {
  std::string text = std::has_single_bit(set) ? "domain" : "domains";
  for (; set != 0; set &= set - 1) text += fmt::format(" {}", std::countr_zero(set));
  return text;
}

std::string format_registration(const trace::Registration& registration) {
  using trace::Kind;
  std::string text =
      fmt::format("  hit {} {}{}", name_of(registration.kind), registration.chunk ? "chunk " : "",
                  format_range(registration.range));
  if (registration.is_on_gpu()) text += fmt::format(", GPU {}", registration.device);
  if (registration.kind == Kind::kRequest) return text + ", cancelled";
  if (registration.domains != 0) text += ", " + format_domains(registration.domains);
  if (registration.kind == Kind::kWatch || registration.kind == Kind::kLibfabric ||
      registration.kind == Kind::kUcx || registration.kind == Kind::kOpenMpi) {
    return text;
  }
  if (registration.kind == Kind::kDevx) {
    return text + fmt::format(", umem {:#x}", registration.lkey);
  }
  text += registration.kind == Kind::kIoUring
              ? fmt::format(", buffer {}", registration.lkey)
              : fmt::format(", lkey {:#x}, rkey {:#x}", registration.lkey,
                            registration.wide_key != 0 ? registration.wide_key : registration.rkey);
  if (registration.revoked) return text + ", revoked";
  return text + (registration.in_use ? ", in use" : ", idle");
}

std::string format_change(const Event& event) {
  return fmt::format("pinwatch: {}: {} {}\n  source {}, pid {}, thread {}{}\n", name_of(event.type),
                     printable(event.cause_and_call()), format_range(event.range),
                     trace::name_of_bit(event.source, trace::kSources), event.process,
                     event.thread != 0 ? std::to_string(event.thread) : "unknown",
                     event.rank >= 0 ? fmt::format(", rank {}", event.rank) : "") +
         format_stack(event.stacks.own.frames());
}

std::string format_finding(const Finding& finding, FILE* stream) {
  constexpr std::array kColours{Colour::kRed, Colour::kYellow, Colour::kCyan};
  const std::string_view level = name_of(finding.level);
  std::string text =
      wrapped(fmt::format("pinwatch: {}: {}", level, printable(finding.title)), "  ");
  text.replace(text.find(level), level.size(),
               coloured(level, kColours.at(static_cast<size_t>(finding.level)), stream));
  if (const std::string heading = heading_of(finding, kColumns); !heading.empty()) {
    text.insert(0, wrapped(heading, "  "));
  }
  const size_t frames = finding.level == Level::kError ? kFramesOfAnError : kFramesOfAFinding;
  for (const auto& [label, stack] : finding.stacks) {
    if (!stack.empty()) {
      text += fmt::format("  {}:\n{}", label, format_stack(stack.from_call_site(), frames));
    }
  }
  return finding.advice.empty() ? text : text + wrapped("  To do: " + finding.advice, "    ");
}

}  // namespace

std::string heading_of(const Finding& finding, size_t columns) {
  std::string text;
  if (const Frame* site = finding.guilty.call_site()) {
    text = keep_end(printable(place_of(*site)), columns - 1) + ':';
    if (!site->function.empty()) {
      text += " in " + keep_end(printable(short_name(site->function)), columns / 2);
    }
  }
  if (!finding.ranks.empty()) {
    if (!text.empty()) text += text.ends_with(':') ? " " : ", ";
    const size_t end = finding.ranks.find(", ", 4 * columns);
    text += end != std::string::npos ? finding.ranks.substr(0, end) + " and more" : finding.ranks;
  }
  return text.empty() || text.ends_with(':') ? text : text + ':';
}

void TextReport::count(const Event& event) {
  if (event.type == Type::kMemoryChange) ++other_changes_;
  if (event.cost.background) ++in_background_;
  counts_transfers_ |= event.type == Type::kStart && event.sanitized;
  if (event.type == Type::kFollowed) add_at_most(followed_[event.registration.kind], event.count);
  if (event.type != Type::kInvalidation) return;
  if (event.registration.kind == trace::Kind::kRequest) return void(++cancelled_);
  ++invalidations_[event.cause_name()];
  if (event.registration.revoked) ++revoked_;
  if (event.registration.in_use) ++in_use_;
}

// One unmap is shown once, with a line for each registration that it has hit.
void TextReport::show(const Event& event, const Process& process) {
  if (event.type != Type::kMemoryChange && event.type != Type::kInvalidation) return;
  const bool is_invalidation = event.type == Type::kInvalidation;
  const bool continues = is_invalidation && std::exchange(changes_shown_[process.number],
                                                          process.changes) == process.changes;
  const bool is_adjacent =
      std::exchange(shown_last_, is_invalidation ? &process : nullptr) == &process;
  std::string text;
  if (!continues) {
    text = format_change(event);
  } else if (!is_adjacent) {
    text = fmt::format("pinwatch: the last invalidation in pid {} goes on\n", event.process);
  }
  if (is_invalidation) {
    text += wrapped(format_registration(event.registration), "      ");
    const Stack& stack = event.stacks.registered_at;
    const Stack before = std::exchange(registered_last_at_, stack);
    if (!continues || !is_adjacent || before.frames().data() != stack.frames().data()) {
      text += format_stack(stack.frames());
    }
  }
  put(stream_, text);
}

void TextReport::show(const std::vector<Finding>& findings) const {
  std::map<Level, size_t> shown;
  size_t left_out = 0;
  for (const Finding& finding : findings) {
    if (++shown[finding.level] <=
        (finding.level == Level::kError ? kMostErrors : kFindingsOfALevel)) {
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

void TextReport::show(const std::vector<Slowdown>& slowdowns) const {
  for (const Slowdown& slowdown : slowdowns) {
    std::string text = wrapped("pinwatch: slow: " + slowdown.title, "  ");
    if (const Frame* site = slowdown.first_at.call_site()) {
      text += "  first at: " + format_frame(*site, kColumns - 12) + '\n';
    }
    put(stream_, text + wrapped(fmt::format("  To do: {}", slowdown.advice), "    "));
  }
}

void TextReport::show_early(const Finding& error) const {
  const Frame* site = error.guilty.call_site();
  put(stream_, wrapped(fmt::format("pinwatch: found a bug{}; the report comes at the end",
                                   site != nullptr ? " at " + printable(place_of(*site)) : ""),
                       "  "));
}

// A middleware's own work requests count too, so the transfers that were given to it are named.
std::string TextReport::describe_coverage(const Totals& totals) const {
  std::string text;
  if (counts_transfers_) {
    uint64_t total = 0;
    std::string parts;
    for (const auto& [kind, count] : followed_) {
      add_at_most(total, count);
      if (kind != trace::Kind::kUcx && kind != trace::Kind::kLibfabric) continue;
      parts += fmt::format("{}{} {}", parts.empty() ? " (" : ", ", count, name_of(kind));
    }
    text = fmt::format(", {} followed{}{}", counted(total, "transfer"), parts,
                       parts.empty() ? "" : ")");
    if (total == 0 && totals.registrations == 0) text += ", so nothing was checked";
  }
  if (totals.unfollowed != 0) text += ", " + counted(totals.unfollowed, "queue") + " not followed";
  if (totals.untraced != 0) text += ", " + counted(totals.untraced, "process") + " not traced";
  if (totals.still_running != 0) {
    text += ", " + counted(totals.still_running, "process") + " still running";
  }
  return text;
}

void TextReport::summarize(const Totals& totals) const {
  uint64_t total = 0;
  std::string causes;
  for (const auto& [cause, count] : invalidations_) {
    total += count;
    causes += fmt::format("{}{} {}", causes.empty() ? "" : ", ", count, cause);
  }
  std::string line =
      fmt::format("pinwatch: summary: {}, {}", counted(totals.registrations, "registration"),
                  counted(total, "invalidation"));
  if (total != 0 && !counts_transfers_) line += fmt::format(" ({}; {} in use)", causes, in_use_);
  line += describe_coverage(totals);
  if (in_background_ != 0) {
    line += ", " + counted(in_background_, "key") + " made in the background";
  }
  if (cancelled_ != 0) line += ", " + counted(cancelled_, "request") + " cancelled";
  if (other_changes_ != 0) line += ", " + counted(other_changes_, "other release");
  if (totals.lost != 0) line += ", " + counted(totals.lost, "event") + " lost";
  if (revoked_ != 0) line += ", " + counted(revoked_, "key") + " revoked";
  if (totals.errors != 0) line += ", " + counted(totals.errors, "error");
  if (totals.suppressed != 0) line += ", " + counted(totals.suppressed, "finding") + " suppressed";
  put(stream_, wrapped(line, "  "));
}

}  // namespace pinwatch::tool
