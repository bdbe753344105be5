#include "tools/output/outputs.h"

#include <fmt/format.h>

#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>pinwatch report</title>
<style>
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 58rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
section { border-left: 4px solid var(--level); padding: 0 1rem; margin: 1.5rem 0 }
.error { --level: #d33 } .warning { --level: #b87800 } .notice { --level: #38a } .slow { --level: #888 }
h3 { font-size: 1rem; margin: 0 } h3 span { color: var(--level) }
.site { font: bold .9375rem ui-monospace, monospace; margin: 0 }
h4 { font-size: .875rem; font-weight: normal; margin: .5rem 0 0; opacity: .75 }
pre { font-size: .8125rem; margin: 0; white-space: pre-wrap }
svg { width: 100% } text { fill: currentColor; font-size: 13px }
line { stroke: #8886 } path { fill: none; stroke-width: 2 } .limit { stroke: #d33; stroke-dasharray: 6 4 }
ul { list-style: none; padding: 0; columns: 22rem }
</style>
<h1>pinwatch report</h1>
)";

constexpr std::array kColours{"#1b9e77", "#d95f02", "#7570b3", "#e7298a",
                              "#66a61e", "#c99700", "#1f78b4", "#888888"};

std::string escaped(std::string_view text) {
  std::string result;
  for (const char letter : printable(text)) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    result += is_markup ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return result;
}

// The least of 1, 2, 5, 10, 20 and so on that divides `span` into no more than `most` steps.
int64_t round_step(int64_t span, int64_t most) {
  for (int64_t power = 1;; power *= 10) {
    for (const int64_t step : {power, 2 * power, 5 * power}) {
      if (span / step < most) return step;
    }
  }
}

class Chart {
 public:
  explicit Chart(const std::vector<const Process*>& shown) : shown_(shown) {
    for (const Process* process : shown) {
      for (const Process::Sample& sample : process->samples) {
        start_ = std::min(start_, sample.time);
        end_ = std::max(end_, sample.time);
      }
    }
    const Process& highest = *shown.front();
    // A limit that is far away would flatten the lines.
    limit_ = highest.memlock / 4 <= highest.peak ? highest.memlock : 0;
    top_ = std::bit_ceil(std::min(std::max(highest.peak, limit_), uint64_t{1} << 63));
  }

  [[nodiscard]] std::string render() const {
    std::string svg =
        R"(<svg viewBox="0 0 900 310" role="img" aria-label="Pinned bytes over time">)";
    for (uint64_t quarter = 0; quarter <= 4; ++quarter) {
      const uint64_t bytes = top_ / 4 * quarter;
      svg += fmt::format(
          R"(<line x1="80" x2="860" y1="{0:.1f}" y2="{0:.1f}"/><text x="72" y="{0:.1f}" dy="4" text-anchor="end">{1}</text>)",
          y(bytes), format_bytes(bytes));
    }
    const int64_t step = round_step(end_ - start_, 8);
    for (int64_t tick = 0; tick <= (end_ - start_) / step; ++tick) {
      svg += fmt::format(
          R"(<line x1="{0:.1f}" x2="{0:.1f}" y1="275" y2="281"/><text x="{0:.1f}" y="300" text-anchor="middle">{1}</text>)",
          x(start_ + tick * step), tick == 0 ? "0" : format_time(tick * step));
    }
    if (limit_ != 0) {
      svg += fmt::format(
          R"(<line class="limit" x1="80" x2="860" y1="{0:.1f}" y2="{0:.1f}"/><text x="84" y="{0:.1f}" dy="-6">memlock limit</text>)",
          y(limit_));
    }
    std::string legend;
    for (size_t index = 0; index < shown_.size(); ++index) {
      const Process& process = *shown_[index];
      svg += fmt::format(R"(<path stroke="{}" d="{}"/>)", kColours.at(index), steps(process));
      legend += fmt::format(R"(<li><span style="color:{}">&#9632;</span> {}: peak {})",
                            kColours.at(index), escaped(process.label), format_bytes(process.peak));
    }
    return svg + "</svg>\n<ul>" + legend + "</ul>\n";
  }

 private:
  [[nodiscard]] double x(int64_t time) const {
    return 80 + 780 * static_cast<double>(time - start_) /
                    static_cast<double>(std::max<int64_t>(end_ - start_, 1));
  }
  [[nodiscard]] double y(uint64_t bytes) const {
    return 275 - 250 * static_cast<double>(bytes) / static_cast<double>(top_);
  }

  [[nodiscard]] std::string steps(const Process& process) const {
    std::string path = fmt::format("M{:.1f} {:.1f}", x(process.samples.front().time), y(0));
    for (const Process::Sample& sample : process.samples) {
      path +=
          fmt::format("H{:.1f}V{:.1f}V{:.1f}", x(sample.time), y(sample.highest), y(sample.last));
    }
    return path + "h6";
  }

  const std::vector<const Process*>& shown_;
  int64_t start_ = INT64_MAX;
  int64_t end_ = 0;
  uint64_t limit_ = 0;
  uint64_t top_ = 1;
};

std::string render(std::string_view level, const std::string& heading, const std::string& title,
                   const std::vector<std::pair<std::string, Stack>>& stacks,
                   std::string_view advice) {
  std::string html = fmt::format("<section class=\"{}\">", level);
  if (!heading.empty()) html += fmt::format("<p class=\"site\">{}</p>", escaped(heading));
  html += fmt::format("<h3><span>{}:</span> {}</h3>\n", level, escaped(title));
  for (const auto& [label, stack] : stacks) {
    if (stack.empty()) continue;
    html += fmt::format("<h4>{}</h4><pre>", label);
    for (const Frame& frame : stack.from_call_site()) {
      html += escaped(format_frame(frame, 4 * kColumns)) + '\n';
    }
    html += "</pre>\n";
  }
  if (!advice.empty()) html += fmt::format("<p><b>To do:</b> {}</p>", escaped(advice));
  return html + "</section>\n";
}

}  // namespace

std::string render_page(const std::vector<Finding>& findings,
                        const std::vector<Slowdown>& slowdowns, const Processes& processes,
                        uint64_t events, uint64_t lost) {
  std::string html =
      fmt::format("{}<p>{}, and {} lost.</p>\n<h2>Pinned bytes over time</h2>\n", kHead,
                  counted(events, "event"), lost == 0 ? "none" : std::to_string(lost));
  std::vector<const Process*> shown = processes.by_peak();
  if (shown.size() > kColours.size()) {
    html += fmt::format("<p>The {} highest of {} processes.</p>\n", kColours.size(), shown.size());
    shown.resize(kColours.size());
  }
  html += shown.empty() ? "<p>Nothing was pinned.</p>\n" : Chart(shown).render();
  html += findings.empty() ? "<h2>Findings</h2>\n<p>None.</p>\n" : "<h2>Findings</h2>\n";
  for (const Finding& finding : findings) {
    html += render(name_of(finding.level), heading_of(finding, 100 * kColumns), finding.title,
                   finding.stacks, finding.advice);
  }
  if (!slowdowns.empty()) html += "<h2>Why it is slow</h2>\n";
  for (const Slowdown& slowdown : slowdowns) {
    html += render("slow", "", slowdown.title, {{"first at", slowdown.first_at}}, slowdown.advice);
  }
  return html + "</html>\n";
}

}  // namespace pinwatch::tool
