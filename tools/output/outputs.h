// The four outputs of an analysis.
#pragma once

#include <cstdio>
#include <map>
#include <string>

#include "tools/analysis/findings.h"
#include "tools/output/output_file.h"

namespace pinwatch::tool {

// What the user reads in a terminal.
class TextReport {
 public:
  explicit TextReport(FILE* stream) : stream_(stream) {}

  void count(const Event& event);
  void show(const Event& event) const;
  void show(const std::vector<Finding>& findings) const;
  void summarize(uint64_t registrations, uint64_t lost) const;

 private:
  FILE* stream_;
  std::map<std::string, uint64_t> invalidations_;  // by cause
  uint64_t in_use_ = 0;
  uint64_t other_changes_ = 0;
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
std::string render_page(const std::vector<Finding>& findings, const Processes& processes,
                        uint64_t events, uint64_t lost);

// --json: the lines of a trace file. docs/trace-format.md gives their format.
std::string to_line(const Event& event);
std::string line_for_lost(uint64_t count);

// Returns a JSON string with its quotes. Bytes that are not UTF-8 are replaced.
std::string json_string(const std::string& text);

}  // namespace pinwatch::tool
