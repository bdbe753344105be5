#include <CLI/CLI.hpp>
#include <algorithm>
#include <string_view>

#include "tools/failure.h"
#include "tools/run.h"
#include "tools/text_report.h"

namespace pinwatch::tool {
namespace {

int dispatch(int argc, char** argv) {
  CLI::App app("Shows when registered memory loses its pages.", "pinwatch");
  app.set_version_flag("--version", "pinwatch " PINWATCH_VERSION);

  RunOptions options;
  CLI::App* run_command =
      app.add_subcommand("run", "Run a program, and print each invalidation on stderr");
  run_command->add_flag("--all", options.all_releases, "Print every release, registered or not");
  run_command
      ->add_option("--json", options.json_path, "Also write the events to FILE as JSON Lines")
      ->type_name("FILE");
  const auto setting = [&](const char* flag, const char* variable, const char* value,
                           const char* help) {
    const auto keep = [&options, variable](const std::string& text) {
      options.settings[variable] = text;
    };
    run_command->add_option_function<std::string>(flag, keep, help)->type_name(value);
  };
  setting("--protect", "PINWATCH_PROTECT", "HOW",
          "For remote keys: revoke (default), odp or report");
  run_command->add_flag_callback(
      "--linger", [&] { options.settings["PINWATCH_LINGER"] = "1"; },
      "Also cache registrations with remote rights");
  setting("--max-pinned", "PINWATCH_MAX_PINNED", "BYTES",
          "The limit of each domain's cache, such as 64M");
  setting("--adapters", "PINWATCH_ADAPTERS", "LIST",
          "all (default), none, or of libfabric,ucx,ummunotify");
  run_command->footer(
      "The program and its arguments follow --:\n  pinwatch run [OPTIONS] -- PROGRAM [ARGS...]");

  // The parser never sees the program's words, so it cannot reinterpret any.
  char** const end = argv + argc;
  char** const separator = std::find(argv, end, std::string_view("--"));
  if (separator != end) options.command.assign(separator + 1, end);
  try {
    app.parse(static_cast<int>(separator - argv), argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw Failure(kBadUsage, std::string(error.what()) + "; see pinwatch run --help");
  }
  if (!run_command->parsed() || options.command.empty()) {
    throw Failure(kBadUsage, "usage: pinwatch run [OPTIONS] -- PROGRAM [ARGS...]");
  }
  return run(options);
}

}  // namespace
}  // namespace pinwatch::tool

int main(int argc, char** argv) {
  using pinwatch::tool::say;
  try {
    return pinwatch::tool::dispatch(argc, argv);
  } catch (const pinwatch::tool::Failure& failure) {
    say(failure.what());
    return failure.status();
  } catch (const std::exception& error) {
    say(error.what());
    return pinwatch::tool::kToolFailed;
  }
}
