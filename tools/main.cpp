#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <climits>
#include <csignal>
#include <sstream>
#include <string_view>

#include "runtime/settings.h"
#include "tools/commands/commands.h"
#include "tools/failure.h"
#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

// In hex after 0x, and otherwise in decimal, whatever zeroes come first.
template <class Number>
Number to_number(const std::string& flag, const std::string& text) {
  const bool hex = text.starts_with("0x") || text.starts_with("0X");
  const char* end = text.data() + text.size();
  Number number = 0;
  const auto [stop, error] =
      std::from_chars(text.data() + (hex ? 2 : 0), end, number, hex ? 16 : 10);
  if (error != std::errc() || stop != end) {
    throw CLI::ValidationError(flag, text + " is not a number such as 4096 or 0x1000");
  }
  return number;
}

void add_text_option(CLI::App& command, const char* flag, const char* value, const char* help,
                     const std::function<void(const std::string&)>& take) {
  command.add_option_function<std::string>(flag, take, help)->type_name(value);
}

void add_analysis_options(CLI::App& command, AnalysisOptions& options) {
  Filter& filter = options.filter;
  command.add_option("--trace", options.timeline_path, "Write a timeline that Perfetto opens")
      ->type_name("FILE");
  command
      .add_option("--html", options.page_path, "Write a page with the findings and pinned bytes")
      ->type_name("FILE");
  command
      .add_option("--error-exitcode", options.error_status, "Exit with N if a finding is an error")
      ->option_text("N")
      ->check(CLI::Range(1, 255));
  command
      .add_option("--suppressions", options.suppression_paths,
                  "Hide the findings that this file names")
      ->allow_extra_args(false)
      ->option_text("FILE");
  command
      .add_option("--cause", filter.causes,
                  "Only of unmapped,replaced,discarded,moved,freed,requested")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->option_text("LIST")
      ->check(
          CLI::IsMember(std::vector<std::string>(trace::kCauses.begin(), trace::kCauses.end())));
  add_text_option(command, "--min-size", "BYTES", "Only events of this size or more, such as 1M",
                  [&](const std::string& text) {
                    if (!read_bytes(text, filter.least_bytes)) {
                      throw CLI::ValidationError("--min-size",
                                                 text + " is not a size such as 4096 or 1M");
                    }
                  });
  add_text_option(
      command, "--address", "ADDRESS", "Only events that cover this address",
      [&](const std::string& text) { filter.address = to_number<uint64_t>("--address", text); });
  add_text_option(
      command, "--key", "KEY", "Only events with this lkey or rkey",
      [&](const std::string& text) { filter.key = to_number<uint64_t>("--key", text); });
}

void add_live_options(CLI::App& command, RunOptions& live, AnalysisOptions& options) {
  command.add_flag("--all", live.all_changes,
                   "Show every unmap and discard, of registered memory or not");
  command.add_flag("--quiet", options.quiet, "Print only the findings and the summary");
  command.add_option("--json", options.json_path, "Also write the events as JSON Lines")
      ->type_name("FILE");
  command
      .add_option("--stack-depth", live.stack_depth, "Frames in a stack, up to 256; default: 64")
      ->option_text("N")
      ->check(CLI::Range(1U, trace::kGreatestStackDepth));
  add_analysis_options(command, options);
}

void add_preload_options(CLI::App& command, RunOptions& options) {
  const auto setting = [&](const char* flag, const char* variable, const char* value,
                           const char* help) {
    add_text_option(command, flag, value, help, [&options, variable](const std::string& text) {
      options.settings[variable] = text;
    });
  };
  const auto toggle = [&](const char* flag, const char* variable, const char* help) {
    command.add_flag_callback(
        flag, [&options, variable] { options.settings[variable] = "1"; }, help);
  };
  toggle("--sanitize", "PINWATCH_SANITIZE", "Turn on every check, and print only what is wrong");
  setting("--quarantine", "PINWATCH_QUARANTINE", "BYTES",
          "Freed memory that --sanitize keeps; default: 64M");
  toggle("--check-keys", "PINWATCH_CHECK_KEYS", "Find work requests whose memory was lost");
  setting("--protect", "PINWATCH_PROTECT", "HOW",
          "For remote keys: revoke (default), odp or report");
  toggle("--linger", "PINWATCH_LINGER", "Also cache registrations with remote rights");
  setting("--max-pinned", "PINWATCH_MAX_PINNED", "BYTES",
          "The limit of each domain's cache, such as 64M");
  setting("--adapters", "PINWATCH_ADAPTERS", "LIST",
          "all (default), none, or of libfabric,ucx,openmpi,ummunotify");
}

int dispatch(int argc, char** argv) {
  if (argc > 1 && argv[1] == std::string_view("selftest")) return selftest(argv + 1);
  CLI::App app("Shows when registered memory loses its pages, and why.", "pinwatch");
  app.set_version_flag("--version", "pinwatch " PINWATCH_VERSION_TEXT);
  app.require_subcommand(0, 1);
  AnalysisOptions analysis;

  RunOptions run_options;
  CLI::App& run_command = *app.add_subcommand("run", "Run a program, and end with what matters");
  add_live_options(run_command, run_options, analysis);
  add_preload_options(run_command, run_options);
  run_command.footer(
      "The program and its arguments follow --:\n  pinwatch run [OPTIONS] -- PROGRAM [ARGS...]\n"
      "In a FILE, %p is the tool's process id and %r the MPI or Slurm rank.");

  int process = 0;
  CLI::App& attach_command =
      *app.add_subcommand("attach", "Show the events of a process that has the library");
  attach_command.add_option("PID", process)
      ->required()
      ->check(CLI::Range(1, INT_MAX))
      ->option_text(" ");
  add_live_options(attach_command, run_options, analysis);

  std::vector<std::string> traces;
  bool shows_events = false;
  CLI::App& report_command = *app.add_subcommand("report", "Merge trace files into findings");
  report_command.add_option("FILE", traces,
                            "A trace, a folder of *.jsonl, or - for standard input");
  report_command.add_flag("--events", shows_events, "Also print each event");
  add_analysis_options(report_command, analysis);

  TopOptions top_options;
  CLI::App& top_command =
      *app.add_subcommand("top", "Show hit rate, pinned bytes and invalidations live");
  top_command.add_option("--interval", top_options.interval, "Between tables; default: 1")
      ->option_text("SECONDS")
      ->check(CLI::Range(0.05, 86400.0));
  top_command.add_option("--count", top_options.count, "Stop after N tables")
      ->option_text("N")
      ->check(CLI::Range(1, INT_MAX));
  top_command.add_flag("--json", top_options.as_json,
                       "Print a line of JSON in place of each table");

  DoctorOptions doctor_options;
  bool features = false;
  bool hook_verdict = false;
  CLI::App& doctor_command =
      *app.add_subcommand("doctor", "Say what this machine allows, and how to get more");
  doctor_command.add_flag("--json", doctor_options.as_json, "Print JSON");
  doctor_command
      .add_option("--require", doctor_options.least_mode,
                  "Fail below this mode: none, hooks, kernel, both or module")
      ->option_text("MODE")
      ->check(CLI::IsMember({"none", "hooks", "kernel", "both", "module"}));
  doctor_command.add_flag("--features", features)->group("");
  doctor_command.add_flag("--hook-verdict", hook_verdict)->group("");

  app.add_subcommand("selftest", "Move real bytes on each device, to show whether it is safe");

  // The parser never sees the program's words, so it cannot reinterpret any.
  char** const end = argv + argc;
  char** const separator = std::find(argv, end, std::string_view("--"));
  if (separator != end) run_options.command.assign(separator + 1, end);
  try {
    app.parse(static_cast<int>(separator - argv), argv);
  } catch (const CLI::Success& request) {
    std::ostringstream help;
    const int status = app.exit(request, help);
    put(stdout, help.str());
    return status;
  } catch (const CLI::ParseError& error) {
    // Newer releases of CLI11 put the program's name first, as we do.
    constexpr std::string_view kName = "pinwatch: ";
    std::string_view what = error.what();
    if (what.starts_with(kName)) what.remove_prefix(kName.size());
    throw Failure(kBadUsage, std::string(what) + "; see --help");
  }
  if (run_command.parsed()) {
    if (run_options.command.empty()) {
      throw Failure(kBadUsage, "usage: pinwatch run [OPTIONS] -- PROGRAM [ARGS...]");
    }
    return run(run_options, analysis);
  }
  if (report_command.parsed()) {
    traces.insert(traces.end(), run_options.command.begin(), run_options.command.end());
    if (traces.empty()) throw Failure(kBadUsage, "usage: pinwatch report [OPTIONS] FILE...");
    analysis.quiet = !shows_events;
    return report(traces, analysis);
  }
  if (attach_command.parsed()) return attach(process, run_options, analysis);
  if (top_command.parsed()) return top(top_options);
  if (hook_verdict) return show_hook_verdict();
  if (doctor_command.parsed()) return features ? show_features() : doctor(doctor_options);
  throw Failure(kBadUsage, "usage: pinwatch run|attach|report|top|doctor|selftest; see --help");
}

}  // namespace
}  // namespace pinwatch::tool

int main(int argc, char** argv) {
  namespace tool = pinwatch::tool;
  // A write beyond the file size limit then fails. Unlike SIG_IGN, a handler is not inherited by
  // exec.
  if (std::signal(SIGXFSZ, [](int) {}) == SIG_IGN) std::signal(SIGXFSZ, SIG_IGN);
  try {
    const int status = tool::dispatch(argc, argv);
    return tool::finish_standard_streams() || status != 0 ? status : tool::kToolFailed;
  } catch (const tool::Failure& failure) {
    tool::say(failure.what());
    return failure.status();
  } catch (const std::exception& error) {
    tool::say(error.what());
    return tool::kToolFailed;
  }
}
