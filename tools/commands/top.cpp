#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "tools/commands/commands.h"
#include "tools/commands/target.h"
#include "tools/output/text.h"
#include "tools/symbols/symbolizer.h"

namespace pinwatch::tool {
namespace {

struct Sample {
  sys::Nanos time = 0;
  uint64_t hits = 0;
  uint64_t misses = 0;
  uint64_t invalidations = 0;
};

std::map<int, Target> find_targets() {
  std::map<int, Target> targets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const int process = std::atoi(entry.path().filename().c_str());
    struct stat status {};
    if (process <= 0 || stat(entry.path().c_str(), &status) != 0 || status.st_uid != geteuid()) {
      continue;
    }
    if (std::optional<Target> target = Target::find(process)) {
      targets.emplace(process, std::move(*target));
    }
  }
  return targets;
}

// A process that is stopped or has no cache does not answer, and shows its last totals.
void ask_for_totals(const std::map<int, Target>& targets) {
  for (const auto& [process, target] : targets) {
    ++target.status->asked;
    target.status->wake_up.signal();
  }
  sys::poll_until(200 * sys::kMillisecond, [&] {
    return std::all_of(targets.begin(), targets.end(), [](const auto& entry) {
      return entry.second.status->answered == entry.second.status->asked;
    });
  });
}

// This is the kernel's count, so it includes what is registered outside any cache.
uint64_t pinned_bytes(int process) {
  const std::string status = read_proc(process, "status");
  const size_t line = status.find("\nVmPin:");
  return line != std::string::npos ? std::strtoull(&status[line + 7], nullptr, 10) * 1024 : 0;
}

std::string format_row(int process, const trace::Status& status, const Sample& now,
                       const Sample& before) {
  const auto since = [](uint64_t later, uint64_t earlier) {
    return static_cast<double>(later - std::min(later, earlier));
  };
  const double hits = since(now.hits, before.hits);
  const double lookups = hits + since(now.misses, before.misses);
  const auto each_second = [&](double count) {
    return before.time == 0
               ? "-"
               : fmt::format("{:.0f}", count * 1e9 / static_cast<double>(now.time - before.time));
  };
  const std::string name = read_proc(process, "comm");
  return fmt::format(
      "{:>7} {:>5} {:<15} {:>10} {:>8} {:>7} {:>9} {:>9} {:>11} {:>8}\n", process,
      status.rank >= 0 ? std::to_string(status.rank) : "-",
      keep_start(printable(name.substr(0, name.size() - 1)), 15), each_second(lookups),
      lookups == 0 ? "-" : fmt::format("{:.1f}%", 100 * hits / lookups), status.totals.regions,
      format_bytes(status.totals.bytes), format_bytes(pinned_bytes(process)), now.invalidations,
      each_second(since(now.invalidations, before.invalidations)));
}

// Empty for a process that has neither.
std::string format_domains_and_requests(int process, const trace::Status& status) {
  const uint64_t domains = status.totals.domains;
  const uint64_t requests = status.totals.requests;
  if (domains == 0 && requests == 0) return {};
  const std::string shared = domains != 0 ? fmt::format("{} domains share regions, ", domains) : "";
  return fmt::format("pinwatch: pid {}: {}{} in the background\n", process, shared,
                     counted(requests, "request"));
}

// A process takes the stack of the first slow lookup after a tool has asked for its totals.
std::vector<Slowdown> find_slowdowns(const std::map<int, Target>& targets, Symbolizer& symbolizer) {
  sys::poll_until(100 * sys::kMillisecond, [&] {
    return std::ranges::all_of(targets, [](const auto& entry) {
      return std::ranges::all_of(entry.second.status->slowdowns, [](const auto& shown) {
        return shown.count == 0 || shown.first != trace::Stack::kNone;
      });
    });
  });
  Slowdowns all;
  for (const auto& [process, target] : targets) {
    for (size_t reason = 0; reason < trace::kReasons.size(); ++reason) {
      const trace::Status::Slowdown& shown = target.status->slowdowns.at(reason);
      all.add(static_cast<trace::Reason>(reason), shown.count,
              symbolizer.name(target.status->ring, shown.first, process));
    }
  }
  return all.conclude(true);
}

}  // namespace

int top(const TopOptions& options) {
  const bool redraws = isatty(STDOUT_FILENO) != 0 && options.count != 1;
  std::map<int, Sample> samples;
  Symbolizer symbolizer;
  for (unsigned shown = 0; options.count == 0 || shown < options.count; ++shown) {
    if (shown != 0) sys::sleep_for(static_cast<sys::Nanos>(options.interval * sys::kSecond));
    const std::map<int, Target> targets = find_targets();
    ask_for_totals(targets);
    std::string table =
        fmt::format("{}{:>7} {:>5} {:<15} {:>10} {:>8} {:>7} {:>9} {:>9} {:>11} {:>8}\n",
                    redraws ? "\x1b[H\x1b[2J" : "", "PID", "RANK", "COMMAND", "LOOKUPS/S",
                    "HIT RATE", "REGIONS", "CACHED", "PINNED", "INVALIDATED", "PER S");
    std::map<int, Sample> earlier = std::exchange(samples, {});
    for (const auto& [process, target] : targets) {
      const trace::Status& status = *target.status;
      samples[process] = {sys::now(), status.totals.hits, status.totals.misses,
                          status.invalidations};
      table += format_row(process, status, samples[process], earlier[process]);
    }
    for (const auto& [process, target] : targets) {
      table += format_domains_and_requests(process, *target.status);
    }
    const std::vector<Slowdown> slowdowns = find_slowdowns(targets, symbolizer);
    put(stdout, targets.empty() ? table + "No process of yours is using pinwatch.\n" : table);
    TextReport(stdout).show(slowdowns);
    if (std::fflush(stdout) != 0) throw Failure(kToolFailed, "cannot write the table", errno);
  }
  return 0;
}

}  // namespace pinwatch::tool
