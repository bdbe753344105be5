// Takes the events of `run`, `attach` or `report`, and makes every output of them.
#pragma once

#include <optional>

#include "tools/findings/findings.h"
#include "tools/output/outputs.h"

namespace pinwatch::tool {

struct Filter {
  std::vector<std::string> causes;
  size_t least_bytes = 0;
  std::optional<uint64_t> address;
  std::optional<uint64_t> key;

  [[nodiscard]] bool accepts(const Event& event) const;
};

struct AnalysisOptions {
  Filter filter;
  bool quiet = false;  // no line for each event
  bool shows_errors_early = false;
  bool is_silent_if_clean = false;
  std::vector<std::string> suppression_paths;
  std::optional<int> error_status;
  std::optional<std::string> json_path;
  std::optional<std::string> timeline_path;
  std::optional<std::string> page_path;
};

class Analysis {
 public:
  Analysis(const AnalysisOptions& options, FILE* stream);

  // Refuses to write to one of these files.
  void check_outputs_against(std::span<const std::string> inputs) const;

  // The events are about to come.
  void begin();
  void add(const Event& event);
  void flush();
  [[nodiscard]] bool has_failed_registrations() const { return has_failures_; }

  struct Ending {
    std::optional<uint64_t> registrations;  // if they were counted apart from the events
    uint64_t lost = 0;
    bool saw_every_start = true;  // and every end, of the processes
    uint64_t still_running = 0;   // processes that have outlived the program
  };
  struct Outcome {
    std::optional<int> status;  // that --error-exitcode calls for
    bool written = true;
  };
  Outcome finish(const Ending& ending);

 private:
  [[nodiscard]] std::vector<std::string> output_paths() const;

  const AnalysisOptions& options_;
  Suppressions suppressions_;  // first, so that a bad file is found before any output is made
  TextReport text_;
  std::optional<OutputFile> json_;
  std::optional<Timeline> timeline_;
  std::optional<OutputFile> page_;
  Processes processes_;
  Findings findings_{suppressions_, options_.error_status.has_value()};
  Slowdowns slowdowns_;
  size_t errors_shown_ = 0;
  bool has_failures_ = false;
  uint64_t events_ = 0;
  uint64_t registrations_ = 0;
};

}  // namespace pinwatch::tool
