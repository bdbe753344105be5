#include <filesystem>
#include <utility>

#include "tools/analysis/inputs.h"
#include "tools/commands/commands.h"
#include "tools/failure.h"

namespace pinwatch::tool {
namespace {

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

int report(const std::vector<std::string>& paths, const AnalysisOptions& options) {
  Analysis analysis(options, stdout);
  for (const std::string& output : analysis.output_paths()) {
    for (const std::string& input : paths) {
      std::error_code ignored;
      if (std::filesystem::equivalent(input, output, ignored)) {
        throw Failure(kBadUsage, output + " is one of the traces to read");
      }
    }
  }
  const uint64_t lost = read_all(paths, analysis, options.quiet);
  const Analysis::Outcome outcome = analysis.finish({std::nullopt, lost});
  return outcome.status.value_or(outcome.written ? 0 : int{kToolFailed});
}

}  // namespace pinwatch::tool
