#include "tools/run.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "base/file_name.h"
#include "notifier/settings.h"
#include "tools/failure.h"
#include "tools/json_report.h"
#include "tools/program.h"
#include "tools/text_report.h"
#include "tools/trace_reader.h"

namespace pinwatch::tool {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPreload = "libpinwatch-preload.so";

// An installed tree may have been moved, and the build tree keeps its tool in bin.
fs::path library_folder() {
  const fs::path bin = fs::read_symlink("/proc/self/exe").parent_path();
  fs::path folder = (bin / PINWATCH_BIN_TO_LIB).lexically_normal();
  if (!fs::exists(folder / kPreload)) {
    throw Failure(kToolFailed, "cannot find " + (folder / kPreload).string());
  }
  return folder;
}

std::string in_front_of(const char* variable, const std::string& ours) {
  const char* theirs = std::getenv(variable);
  return theirs != nullptr && *theirs != '\0' ? ours + ':' + theirs : ours;
}

}  // namespace

int run(const RunOptions& options) {
  for (const auto& [name, value] : options.settings) setenv(name.c_str(), value.c_str(), 1);
  const auto settings = notifier::Settings::from_environment();
  if (settings.error != nullptr) throw Failure(kBadUsage, settings.error);

  // The loader splits LD_PRELOAD at spaces and colons and expands $, with no way to quote them.
  fs::path folder = library_folder();
  const Descriptor folder_by_number = Descriptor::open(folder.c_str(), O_PATH);
  if (folder.string().find_first_of(" :$") != std::string::npos) folder = path_of(folder_by_number);

  TraceReader trace(options.all_releases);
  TextReport text;
  std::optional<JsonReport> json;
  if (options.json_path || settings.trace_file != nullptr) {
    const std::string pattern = options.json_path ? *options.json_path : settings.trace_file;
    std::string path;
    expand_file_name(pattern, getpid(), [&](std::string_view piece) { path += piece; });
    json.emplace(path);
  }
  Program program(options.command,
                  {{"LD_PRELOAD", in_front_of("LD_PRELOAD", folder / kPreload)},
                   // Or a program built with AddressSanitizer refuses to start behind us.
                   {"ASAN_OPTIONS", in_front_of("ASAN_OPTIONS", "verify_asan_link_order=0")},
                   {trace::kRingVariable, trace.path()}});
  if (json) json->begin();

  // In portions, so that signals are passed on however fast events come.
  const auto report_some = [&] {
    int room = 256;
    for (std::optional<Event> event; room > 0 && (event = trace.next()); --room) {
      text.add(*event);
      if (json) json->add(*event);
    }
    if (json) json->flush();
    return room == 0;
  };
  std::optional<int> status;
  while (!status) status = program.wait_for(std::chrono::milliseconds(report_some() ? 0 : 10));
  trace.finish();
  while (report_some()) {
  }

  if (json) json->finish(trace.lost());
  if (trace.processes() == 0) {
    say("nothing was traced: a static or set-user-ID program does not load the library");
  }
  if (trace.devices_opened() != 0 && trace.registrations() == 0) {
    say("an RDMA device was opened, and no registration was seen");
  }
  if (const uint64_t count = trace.lookups_confirmed()) {
    say("lookups of a middleware's cache that were found right: " + std::to_string(count));
  }
  text.summarize(trace.registrations(), trace.lost(), options.all_releases);
  return Program::imitate(*status);
}

}  // namespace pinwatch::tool
