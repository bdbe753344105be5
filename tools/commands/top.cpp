#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "tools/analysis/inputs.h"
#include "tools/commands/commands.h"
#include "tools/commands/target.h"
#include "tools/output/text.h"
#include "tools/symbols/symbolizer.h"

namespace pinwatch::tool {
namespace {

// A process's counts, since it began or for one interval.
struct Sample {
  sys::Nanos time = 0;
  uint64_t hits = 0;
  uint64_t misses = 0;
  uint64_t invalidations = 0;
  std::array<uint64_t, trace::kReasons.size()> slowdowns{};

  static Sample of(const trace::Status& status) {
    Sample now{sys::now(), status.totals.hits, status.totals.misses, status.invalidations};
    std::ranges::transform(status.slowdowns, now.slowdowns.begin(),
                           [](const auto& shown) { return shown.count.load(); });
    return now;
  }

  // Its time is 0 if there was no earlier one.
  [[nodiscard]] Sample since(const Sample& before) const {
    const auto less = [](uint64_t later, uint64_t earlier) {
      return later - std::min(later, earlier);
    };
    Sample growth{before.time != 0 ? time - before.time : 0, less(hits, before.hits),
                  less(misses, before.misses), less(invalidations, before.invalidations)};
    std::ranges::transform(slowdowns, before.slowdowns, growth.slowdowns.begin(), less);
    return growth;
  }

  [[nodiscard]] double lookups() const {
    return static_cast<double>(hits) + static_cast<double>(misses);
  }
  [[nodiscard]] std::optional<double> hit_rate() const {
    return lookups() != 0 ? std::optional(static_cast<double>(hits) / lookups()) : std::nullopt;
  }
  [[nodiscard]] std::optional<double> each_second(double count) const {
    return time != 0 ? std::optional(count * 1e9 / static_cast<double>(time)) : std::nullopt;
  }

  // It takes one lookup in a hundred. A job registers its pools as it starts, and those are no
  // lookups. So in the first table they do not count against a hit rate of 100 %.
  [[nodiscard]] bool is_slow_for(size_t reason) const {
    const bool is_passed_on = static_cast<trace::Reason>(reason) <= trace::Reason::kForkProtection;
    if (is_passed_on && time == 0 && hit_rate().value_or(0) >= 0.99) return false;
    return slowdowns.at(reason) != 0 &&
           100 * static_cast<double>(slowdowns.at(reason)) >= lookups();
  }
};

struct Row {
  int process;
  const trace::Status* status;
  Sample total;
  Sample interval;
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

std::string command_of(int process) {
  const std::string name = read_proc(process, "comm");
  return name.substr(0, name.size() - 1);
}

std::string format_row(const Row& row) {
  const trace::Status& status = *row.status;
  const auto each_second = [&](double count) {
    const std::optional<double> rate = row.interval.each_second(count);
    return rate ? fmt::format("{:.0f}", *rate) : "-";
  };
  const std::optional<double> hit_rate = row.interval.hit_rate();
  return fmt::format(
      "{:>7} {:>5} {:<15} {:>10} {:>8} {:>7} {:>9} {:>9} {:>11} {:>8}\n", row.process,
      status.rank >= 0 ? std::to_string(status.rank) : "-",
      keep_start(printable(command_of(row.process)), 15), each_second(row.interval.lookups()),
      hit_rate ? fmt::format("{:.1f}%", 100 * *hit_rate) : "-", status.totals.regions,
      format_bytes(status.totals.bytes), format_bytes(pinned_bytes(row.process)),
      row.total.invalidations, each_second(static_cast<double>(row.interval.invalidations)));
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
std::vector<Slowdown> find_slowdowns(const std::vector<Row>& rows, Symbolizer& symbolizer) {
  const sys::Nanos deadline = sys::now() + 100 * sys::kMillisecond;
  Slowdowns all;
  for (const Row& row : rows) {
    for (size_t reason = 0; reason < trace::kReasons.size(); ++reason) {
      if (!row.interval.is_slow_for(reason)) continue;
      const trace::Status::Slowdown& shown = row.status->slowdowns.at(reason);
      sys::poll_until(std::max<sys::Nanos>(deadline - sys::now(), 0),
                      [&] { return shown.first != trace::Stack::kNone; });
      all.add(static_cast<trace::Reason>(reason), row.interval.slowdowns.at(reason),
              symbolizer.name(row.status->ring, shown.first, row.process));
      const std::string maps = read_proc(row.process, "maps");
      all.uses.own_cache |= maps.find("/libpinwatch-preload.so") == std::string::npos;
      all.uses.gpu |= maps.find("/libcuda.so") != std::string::npos;
    }
  }
  return all.conclude(true);
}

void show_table(const std::vector<Row>& rows, bool redraws, Symbolizer& symbolizer) {
  std::string table =
      fmt::format("{}{:>7} {:>5} {:<15} {:>10} {:>8} {:>7} {:>9} {:>9} {:>11} {:>8}\n",
                  redraws ? "\x1b[H\x1b[2J" : "", "PID", "RANK", "COMMAND", "LOOKUPS/S", "HIT RATE",
                  "REGIONS", "CACHED", "PINNED", "INVALIDATED", "PER S");
  for (const Row& row : rows) table += format_row(row);
  for (const Row& row : rows) table += format_domains_and_requests(row.process, *row.status);
  const std::vector<Slowdown> slowdowns = find_slowdowns(rows, symbolizer);
  put(stdout, rows.empty() ? table + "No process of yours is using pinwatch.\n" : table);
  TextReport(stdout).show(slowdowns);
}

// docs/tool.md has the fields.
std::string to_json(const std::vector<Row>& rows) {
  using Json = nlohmann::ordered_json;
  const auto or_null = [](std::optional<double> value) { return value ? Json(*value) : Json(); };
  Json processes = Json::array();
  for (const auto& [process, status, total, interval] : rows) {
    Json slow = Json::object();
    for (size_t reason = 0; reason < trace::kReasons.size(); ++reason) {
      if (!interval.is_slow_for(reason)) continue;
      slow[std::string(trace::kReasons.at(reason))] = interval.slowdowns.at(reason);
    }
    processes.push_back({{"pid", process},
                         {"rank", status->rank >= 0 ? Json(status->rank) : Json()},
                         {"command", command_of(process)},
                         {"hits", total.hits},
                         {"misses", total.misses},
                         {"invalidations", total.invalidations},
                         {"hit_rate", or_null(interval.hit_rate())},
                         {"lookups_per_second", or_null(interval.each_second(interval.lookups()))},
                         {"regions", status->totals.regions},
                         {"cached_bytes", status->totals.bytes},
                         {"pinned_bytes", pinned_bytes(process)},
                         {"domains", status->totals.domains},
                         {"requests", status->totals.requests},
                         {"slow", slow}});
  }
  const Json line{
      {"time_ns", sys::now(CLOCK_REALTIME)}, {"host", host_name()}, {"processes", processes}};
  return line.dump(-1, ' ', true, Json::error_handler_t::replace) + '\n';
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
    std::map<int, Sample> earlier = std::exchange(samples, {});
    std::vector<Row> rows;
    for (const auto& [process, target] : targets) {
      const Sample& now = samples[process] = Sample::of(*target.status);
      rows.push_back({process, target.status.get(), now, now.since(earlier[process])});
    }
    options.as_json ? put(stdout, to_json(rows)) : show_table(rows, redraws, symbolizer);
    if (std::fflush(stdout) != 0) throw Failure(kToolFailed, "cannot write the table", errno);
  }
  return 0;
}

}  // namespace pinwatch::tool
