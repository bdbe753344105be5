#include <filesystem>
#include <utility>

#include "tools/analysis/inputs.h"
#include "tools/commands/commands.h"
#include "tools/failure.h"

namespace pinwatch::tool {
namespace {

// A process that writes its own trace leaves the naming to us. Ranks on other hosts mostly run the
// same files, and where they are absent the frame stays as it is.
void add_names(Stack& stack, Symbolizer& symbolizer) {
  for (Frame& frame : std::exchange(stack, {})) {
    if (!frame.function.empty() || !frame.file.empty()) {
      stack.push_back(std::move(frame));
    } else {
      const Stack& file_backed = symbolizer.describe(frame.module, frame.offset);
      stack.insert(stack.end(), file_backed.begin(), file_backed.end());
    }
  }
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
  Symbolizer symbolizer;
  uint64_t lost = 0;
  for (const std::string& path : paths) {
    lost += parse_trace(path, [&](Event& event) {
      for (Stack* stack : {&event.stack, &event.registered_at, &event.lost_at}) {
        add_names(*stack, symbolizer);
      }
      analysis.add(event);
    });
  }
  const Analysis::Outcome outcome = analysis.finish({std::nullopt, lost});
  return outcome.status.value_or(outcome.written ? 0 : int{kToolFailed});
}

}  // namespace pinwatch::tool
