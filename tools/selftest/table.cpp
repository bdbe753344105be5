#include "tools/selftest/table.h"

#include <fmt/format.h>

#include "tools/output/text.h"

namespace pinwatch::selftest {
namespace {

constexpr size_t kFailuresShown = 5;
constexpr size_t kDetailColumn = 27;

std::string format_verdict(Verdict verdict, size_t columns) {
  std::string word =
      fmt::format("{:<{}}", verdict == Verdict::kFailed ? "FAILED" : name_of(verdict), columns);
  if (verdict == Verdict::kPassed || verdict == Verdict::kSkipped) return word;
  return tool::coloured(
      word, verdict == Verdict::kFailed ? tool::Colour::kRed : tool::Colour::kYellow, stdout);
}

// The lines of a text that starts in the column of the details.
std::string in_column(const std::string& text) {
  const std::string indent(kDetailColumn, ' ');
  return tool::wrapped(indent + tool::printable(text), indent);
}

std::string format_nanoseconds(std::optional<double> time) {
  if (!time) return "-";
  if (*time < 1e3) return fmt::format("{:.1f} ns", *time);
  return *time < 1e6 ? fmt::format("{:.1f} us", *time / 1e3)
                     : fmt::format("{:.1f} ms", *time / 1e6);
}

std::string format_times(const std::vector<Times>& times) {
  const auto row = [](const std::string& size, const std::string& registration,
                      const std::string& bind, const std::string& hit) {
    return fmt::format("{:{}}{:>8}{:>15}{:>14}{:>11}\n", "", kDetailColumn, size, registration,
                       bind, hit);
  };
  std::string text = times.empty() ? "" : row("size", "registration", "window bind", "hit");
  for (const Times& each : times) {
    text += row(tool::format_bytes(each.bytes), format_nanoseconds(each.registration),
                format_nanoseconds(each.bind), format_nanoseconds(each.hit));
  }
  return text;
}

}  // namespace

std::string format_machine(const Report& report) {
  const auto& facts = report.machine;
  return tool::wrapped(
      tool::printable(fmt::format("pinwatch {} on Linux {}, monitoring mode {}, ulimit -l {}",
                                  facts.at("pinwatch"), facts.at("linux"), facts.at("mode"),
                                  facts.at("memlock"))),
      "");
}

std::string format_heading(const std::string& device) {
  return '\n' + tool::printable(device) + '\n';
}

std::string format_check(const Result& check, bool each_case) {
  std::string text = fmt::format("  {} {:<11} ", format_verdict(check.verdict, 12), check.name) +
                     in_column(check.detail + '.').substr(kDetailColumn);
  size_t failures = 0;
  std::string limits;
  for (const Result& one : check.parts) {
    if (one.verdict == Verdict::kLimit) limits += ' ' + one.name;
    if (!each_case && (one.verdict != Verdict::kFailed || ++failures > kFailuresShown)) continue;
    text += in_column(fmt::format("- {}: {}{}{}", one.name, name_of(one.verdict),
                                  one.detail.empty() ? "" : ", ", one.detail));
  }
  if (!each_case && !limits.empty()) text += in_column("- limits:" + limits);
  return text + format_times(check.times);
}

std::string format_conclusion(const Report& report) {
  std::string text = "\n";
  for (const auto& [kind, why] : report.absent) {
    text +=
        tool::wrapped(fmt::format("No {} was checked: {}.",
                                  kind == Kind::kGpu ? "GPU" : "RDMA device", tool::printable(why)),
                      "");
  }
  const Result conclusion = conclusion_of(report);
  return text + tool::wrapped(fmt::format("Result: {}. {}", format_verdict(conclusion.verdict, 1),
                                          tool::printable(conclusion.detail)),
                              "");
}

}  // namespace pinwatch::selftest
