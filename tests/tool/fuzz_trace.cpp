// A libFuzzer target: any file either fails with a message, or gives findings, a page and events
// that read back as they were written. scripts/fuzz builds and runs it.
#include <sys/mman.h>

#include "tools/analysis/inputs.h"
#include "tools/failure.h"
#include "tools/output/outputs.h"

namespace pinwatch::tool {

static void parse(std::string_view text, const std::function<void(const Event&)>& take) {
  static const int file = memfd_create("trace", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, text.data(), text.size(), 0) < 0) std::abort();
  TraceParser([](std::vector<Frame> frames, const Event&) {
    return Stack(std::move(frames));
  }).parse("/proc/self/fd/" + std::to_string(file), take);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static FILE* const nowhere = std::fopen("/dev/null", "w");
  TextReport report(nowhere);
  Processes processes;
  const Suppressions none;
  Findings findings(none);
  Slowdowns slowdowns;
  std::string written;
  try {
    parse({data, size}, [&](const Event& event) {
      const Process& process = processes.add(event);
      findings.add(event, process);
      slowdowns.add(event.reason, event.count, event.stacks.own);
      report.show(event, process);
      written += to_line(event);
    });
  } catch (const Failure&) {
    return 0;
  }
  const std::vector<Finding> found = findings.conclude(processes, true);
  report.show(found);
  if (render_page(found, slowdowns.conclude(true), processes, 1, 0).find("<script") !=
      std::string::npos) {
    std::abort();
  }
  std::string written_again;
  parse(written, [&](const Event& event) { written_again += to_line(event); });
  if (written_again != written) std::abort();
  return 0;
}

}  // namespace pinwatch::tool
