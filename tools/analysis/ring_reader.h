#pragma once

#include <chrono>
#include <optional>

#include "tools/analysis/analysis.h"
#include "tools/analysis/symbolizer.h"

namespace pinwatch::tool {

// The reading end of a ring. Traced programs may be corrupting memory, so nothing in it is trusted.
class RingReader {
 public:
  // What an earlier reader has left there is not ours.
  RingReader(trace::Ring& ring, Analysis& analysis);

  // Passes on one portion, so that the caller can see to signals however fast events come. Returns
  // whether more may be ready.
  bool read_some();

  // Passes on what is there already, and waits for no writer.
  void finish();

  [[nodiscard]] uint64_t lost() const { return ring_.lost - lost_before_; }

 private:
  std::optional<Event> next();
  bool writer_has_died();
  Stack resolve(const trace::Stack& stack);

  trace::Ring& ring_;
  Analysis& analysis_;
  uint64_t position_;
  uint64_t lost_before_;
  std::optional<uint64_t> end_;
  std::optional<std::chrono::steady_clock::time_point> stalled_since_;
  Symbolizer symbolizer_;
};

std::string host_name();

}  // namespace pinwatch::tool
