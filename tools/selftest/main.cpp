// The program behind `pinwatch selftest`. See docs/selftest.md.
#include <CLI/CLI.hpp>
#include <csignal>
#include <sstream>

#include "tools/failure.h"
#include "tools/output/text.h"
#include "tools/selftest/child.h"
#include "tools/selftest/json.h"
#include "tools/selftest/table.h"
#include "tools/selftest/targets.h"

namespace pinwatch::selftest {
namespace {

using tool::Failure;

enum ExitStatus : int { kAllPassed = 0, kOneFailed = 1, kTooLittleShown = 3 };

constexpr double kSecondsForTheSample = 55;
constexpr double kSecondsForAll = 900;

struct Options {
  std::vector<std::string> devices;
  double seconds = 0;
  bool all_cells = false;
  bool as_json = false;
  bool verbose = false;

  [[nodiscard]] sys::Nanos time() const {
    const double usual = all_cells ? kSecondsForAll : kSecondsForTheSample;
    return static_cast<sys::Nanos>((seconds != 0 ? seconds : usual) * sys::kSecond);
  }
};

struct Target {
  Kind kind;
  std::string name;
  std::function<void(DeviceRun&)> check;
};

Result isolated(const Options& options, const char* name, const Work& work) {
  return DeviceRun(options.time(), false, {}).isolated(name, work);
}

// A driver that crashes or hangs while it lists its devices becomes a target that fails.
std::vector<std::string> find_devices(const Options& options, Kind kind, const Work& list,
                                      Report& report, std::vector<Target>& targets) {
  const Result found = isolated(options, "list", list);
  if (found.verdict == Verdict::kSkipped) {
    report.absent[kind] = found.detail;
  } else if (found.verdict != Verdict::kPassed) {
    targets.push_back({kind, name_of(kind), [found](DeviceRun& run) { run.record(found); }});
  }
  std::vector<std::string> names;
  std::ranges::transform(found.parts, std::back_inserter(names), &Result::name);
  return names;
}

Target rdma_target(const std::string& name) {
  return {Kind::kRdma, name, [name](DeviceRun& run) { check_rdma_device(run, name); }};
}

std::vector<Target> find_targets(const Options& options, Report& report) {
  std::vector<Target> targets;
  const std::vector<std::string> cards =
      find_devices(options, Kind::kRdma, list_rdma_devices, report, targets);
  std::ranges::transform(cards, std::back_inserter(targets), rdma_target);
  targets.push_back({Kind::kIoUring, "io_uring", check_io_uring});
  // Starting CUDA takes seconds.
  const auto is_found = [&](const std::string& name) {
    return std::ranges::count(targets, name.substr(0, name.find(':')), &Target::name) != 0;
  };
  if (!options.devices.empty() && std::ranges::all_of(options.devices, is_found)) return targets;
  int ordinal = 0;
  for (const std::string& name : find_devices(options, Kind::kGpu, list_gpus, report, targets)) {
    targets.push_back({Kind::kGpu, name,
                       [cards, gpu = ordinal++](DeviceRun& run) { check_gpu(run, gpu, cards); }});
  }
  return targets;
}

Target target_named(const std::string& name, const std::vector<Target>& targets) {
  std::string names;
  for (const Target& target : targets) {
    if (target.name == name) return target;
    if (target.kind == Kind::kRdma && name.starts_with(target.name + ':')) return rdma_target(name);
    names += ' ' + target.name;
  }
  throw Failure(tool::kBadUsage, "there is no device " + name + "; this machine has" + names);
}

int run(const Options& options) {
  const Result machine = isolated(options, "start", describe_machine);
  if (machine.verdict != Verdict::kPassed) {
    throw Failure(tool::kToolFailed, "the library does not start: " + machine.detail);
  }
  Report report{machine.facts, {}, {}, !options.devices.empty()};
  std::vector<Target> targets = find_targets(options, report);
  if (report.devices_were_named) {
    const std::vector<Target> all = std::exchange(targets, {});
    for (const std::string& name : options.devices) targets.push_back(target_named(name, all));
    report.absent.clear();
  }

  const auto show = [&](const std::string& text) {
    if (options.as_json) return;
    tool::put(stdout, text);
    tool::flush_stdout();
  };
  show(format_machine(report));
  for (const Target& target : targets) {
    show(format_heading(target.name));
    DeviceRun checks(options.time(), options.all_cells,
                     [&](const Result& check) { show(format_check(check, options.verbose)); });
    target.check(checks);
    report.devices.push_back({target.kind, checks.sum_up()});
    report.devices.back().result.name = target.name;
  }
  tool::put(stdout, options.as_json ? to_json(report) : format_conclusion(report));
  const Verdict verdict = conclusion_of(report).verdict;
  if (verdict == Verdict::kPassed) return kAllPassed;
  return verdict == Verdict::kFailed ? kOneFailed : kTooLittleShown;
}

int dispatch(int argc, char** argv) {
  Options options;
  std::string preloaded;
  CLI::App app("Moves real bytes on each device, to show whether pinwatch is safe there.",
               "pinwatch selftest");
  app.add_option("--device", options.devices,
                 "Only this one, such as mlx5_0, mlx5_0:2, io_uring or gpu0")
      ->allow_extra_args(false)
      ->option_text("NAME");
  app.add_flag("--all", options.all_cells, "Play every way to lose a page, in place of a sample");
  app.add_option("--timeout", options.seconds, "For each device; default: 55, or 900 with --all")
      ->option_text("SECONDS")
      ->check(CLI::Range(1.0, 86400.0));
  app.add_flag("--verbose", options.verbose, "Print each case of each check");
  app.add_flag("--json", options.as_json, "Print JSON, which has every case");
  app.add_option("--under-the-preload", preloaded)->group("");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    std::ostringstream help;
    const int status = app.exit(request, help);
    tool::put(stdout, help.str());
    return status;
  } catch (const CLI::ParseError& error) {
    throw Failure(tool::kBadUsage, std::string(error.what()) + "; see --help");
  }
  if (!preloaded.empty()) {
    answer(attempt("preload", [&] { return check_under_the_preload(preloaded); }));
  }
  return run(options);
}

}  // namespace
}  // namespace pinwatch::selftest

int main(int argc, char** argv) try {
  std::signal(SIGCHLD, SIG_DFL);  // if it were ignored, no child could be waited for
  const int status = pinwatch::selftest::dispatch(argc, argv);
  return pinwatch::tool::finish_standard_streams() || status != 0 ? status
                                                                  : pinwatch::tool::kToolFailed;
} catch (const pinwatch::tool::Failure& failure) {
  pinwatch::tool::say(failure.what());
  return failure.status();
} catch (const std::exception& error) {
  pinwatch::tool::say(error.what());
  return pinwatch::tool::kToolFailed;
}
