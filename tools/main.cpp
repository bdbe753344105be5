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
    throw Failure(kBadUsage, "usage: pinwatch run [--all] [--json FILE] -- PROGRAM [ARGS...]");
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
