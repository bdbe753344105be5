#include <algorithm>
#include <filesystem>
#include <utility>

#include "tools/analysis/inputs.h"
#include "tools/commands/commands.h"
#include "tools/failure.h"

namespace pinwatch::tool {
namespace {

// The names of 100,000 traces do not fit a command line.
std::vector<std::string> with_folders_listed(const std::vector<std::string>& names) {
  std::vector<std::string> paths;
  for (const std::string& name : names) {
    if (std::error_code error; name == "-" || !std::filesystem::is_directory(name, error)) {
      paths.push_back(name);
      continue;
    }
    const auto first = std::ssize(paths);
    for (const auto& entry : std::filesystem::directory_iterator(name)) {
      if (entry.path().extension() == ".jsonl") paths.push_back(entry.path());
    }
    if (std::ssize(paths) == first) {
      throw Failure(kToolFailed, "cannot read " + name + ": no file in it ends in .jsonl");
    }
    std::sort(paths.begin() + first, paths.end());
  }
  return paths;
}

// 0 unless each is a regular file.
uint64_t total_size(const std::vector<std::string>& paths) {
  uint64_t total = 0;
  for (const std::string& path : paths) {
    std::error_code error;
    total += std::filesystem::file_size(path, error);
    if (error || path == "-") return 0;
  }
  return total;
}

// A process that writes its own trace leaves the naming to us. Ranks on other hosts mostly run the
// same files, and where they are absent the frame stays as it is. Returns the events that were
// lost.
uint64_t read_all(const std::vector<std::string>& paths, Analysis& analysis, bool shows_progress) {
  const std::string host = host_name();
  Symbolizer symbolizer;
  const TraceParser::Name name = [&](std::vector<Frame> frames, const Event& event) {
    return symbolizer.name(std::move(frames), event.host == host ? event.process : 0);
  };
  const uint64_t total = total_size(paths);
  ProgressBar bar(total);
  const auto take = [&](const Event& event) { analysis.add(event); };
  const auto progress = [&](size_t bytes) {
    if (shows_progress) bar.advance(bytes);
  };
  if (total != 0) return parse_in_parallel(paths, name, take, progress);
  TraceParser parser(name);
  uint64_t lost = 0;
  for (const std::string& path : paths) add_at_most(lost, parser.parse(path, take, progress));
  return lost;
}

}  // namespace

int report(const std::vector<std::string>& names, const AnalysisOptions& options) {
  const std::vector<std::string> paths = with_folders_listed(names);
  Analysis analysis(options, stdout);
  analysis.check_outputs_against(paths);
  const uint64_t lost = read_all(paths, analysis, options.quiet);
  const Analysis::Outcome outcome = analysis.finish({std::nullopt, lost});
  return outcome.status.value_or(outcome.written ? 0 : int{kToolFailed});
}

}  // namespace pinwatch::tool
