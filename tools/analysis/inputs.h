// The two places that events come from: the ring of a running process, and a trace file.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "tools/analysis/analysis.h"
#include "tools/symbols/symbolizer.h"

namespace pinwatch::tool {

// The reading end of a ring. Traced programs may be corrupting memory, so nothing in it is trusted.
class RingReader {
 public:
  // It skips the events that an earlier reader has left in the ring.
  RingReader(trace::Ring& ring, Analysis& analysis);

  // Gives some events to the analysis, so that the caller can see to signals however fast events
  // come. Returns whether more may be ready.
  bool read_some();

  // Gives the remaining events to the analysis, without waiting for a writer.
  void finish();

  [[nodiscard]] uint64_t lost() const { return ring_.lost - lost_before_; }

 private:
  std::optional<Event> next();
  bool writer_has_died();
  Stack resolve(trace::Stack stack, int process);

  trace::Ring& ring_;
  Analysis& analysis_;
  uint64_t position_;
  uint64_t lost_before_;
  std::optional<uint64_t> end_;
  std::optional<std::chrono::steady_clock::time_point> stalled_since_;
  Symbolizer symbolizer_;
  StackCache stacks_;
};

std::string host_name();

// Reads trace files, a line at a time.
class TraceParser {
 public:
  // `name` makes a Stack of frames that may lack their names. It is called once for equal stacks.
  using Name = std::function<Stack(std::vector<Frame> frames, const Event& of)>;
  explicit TraceParser(Name name) : name_(std::move(name)) {}

  // "-" is standard input. Returns the number of events that the file says were lost. A bad line is
  // a Failure that names it, unless it is a last one that was cut off.
  uint64_t parse(const std::string& path, const std::function<void(const Event&)>& take,
                 const std::function<void(size_t bytes)>& progress = nullptr);

 private:
  Name name_;
  StackCache stacks_;
};

// Parses the files on several threads, and gives `take` their events in order, on the calling
// thread. Returns the number of lost events. Each must be a regular file, so that no read waits for
// long.
uint64_t parse_in_parallel(std::span<const std::string> paths, const TraceParser::Name& name,
                           const std::function<void(const Event&)>& take,
                           const std::function<void(size_t bytes)>& progress);

}  // namespace pinwatch::tool
