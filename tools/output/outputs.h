// The outputs of an analysis.
#pragma once

#include <cstdio>
#include <map>
#include <string>

#include "base/linux/sys.h"
#include "base/scoped.h"
#include "tools/findings/slowdowns.h"
#include "tools/output/output_file.h"

namespace pinwatch::tool {

// What the user reads in a terminal.
class TextReport {
 public:
  explicit TextReport(FILE* stream) : stream_(stream) {}

  void count(const Event& event);
  void show(const Event& event, const Process& process);
  void show(const std::vector<Finding>& findings) const;
  void show(const std::vector<Slowdown>& slowdowns) const;
  // One line, for a user whose program may never end.
  void show_early(const Finding& error) const;

  struct Totals {
    uint64_t registrations = 0;
    uint64_t lost = 0;
    size_t errors = 0;
    size_t suppressed = 0;
    uint64_t unfollowed = 0;  // queues and endpoints
    uint64_t untraced = 0;    // programs
    uint64_t still_running = 0;
  };
  void summarize(const Totals& totals) const;

 private:
  [[nodiscard]] std::string describe_coverage(const Totals& totals) const;

  FILE* stream_;
  std::map<size_t, uint64_t> changes_shown_;  // Process::changes, by the number of the process
  const Process* shown_last_ = nullptr;
  Stack registered_last_at_;
  std::map<trace::Kind, uint64_t> followed_;
  bool counts_transfers_ = false;
  std::map<std::string_view, uint64_t> invalidations_;  // by cause
  uint64_t in_use_ = 0;
  uint64_t revoked_ = 0;
  uint64_t in_background_ = 0;
  uint64_t cancelled_ = 0;
  uint64_t other_changes_ = 0;
};

// Such as "app.c:20: in main, ranks 0-3:". Empty if the finding has neither a place nor ranks.
std::string heading_of(const Finding& finding, size_t columns);

// Shows on a terminal how much of the input has been read.
class ProgressBar : Immovable {
 public:
  // `total` is 0 if it is not known.
  explicit ProgressBar(uint64_t total);
  ~ProgressBar();

  void advance(size_t bytes);

 private:
  uint64_t total_;
  uint64_t done_ = 0;
  sys::Nanos next_drawing_;
  bool is_drawn_ = false;
};

// --trace: the events in the Trace Event Format, which Perfetto opens. It gathers them in a
// temporary file, so that a failure leaves an older timeline as it was.
class Timeline {
 public:
  explicit Timeline(const std::string& pattern);

  [[nodiscard]] const std::string& path() const { return file_.path(); }
  void add(const Event& event, const Process& process);
  bool finish();

 private:
  OutputFile file_;
  std::unique_ptr<FILE, int (*)(FILE*)> gathered_;
  size_t processes_named_ = 0;
};

// --html: one page that needs no other file, and runs no script.
std::string render_page(const std::vector<Finding>& findings,
                        const std::vector<Slowdown>& slowdowns, const Processes& processes,
                        uint64_t events, uint64_t lost);

// --json: the lines of a trace file. docs/trace-format.md gives their format.
std::string to_line(const Event& event);
std::string line_for_lost(uint64_t count);

// Returns a JSON string with its quotes. Bytes that are not UTF-8 are replaced.
std::string json_string(std::string_view text);

}  // namespace pinwatch::tool
