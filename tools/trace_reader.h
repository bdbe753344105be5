#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "base/descriptor.h"
#include "notifier/trace_format.h"
#include "tools/event.h"
#include "tools/symbolizer.h"

namespace pinwatch::tool {

// A name by which another process of this user can open one of our descriptors.
std::string path_of(const Descriptor& descriptor);

// Owns the ring. It is an anonymous file, so nothing is left behind however the tool ends. Traced
// programs may be corrupting memory, so nothing in it is trusted.
class TraceReader {
 public:
  explicit TraceReader(bool all_releases);
  ~TraceReader();
  TraceReader(const TraceReader&) = delete;
  TraceReader& operator=(const TraceReader&) = delete;

  [[nodiscard]] std::string path() const { return path_of(file_); }

  // Nothing if no event is ready.
  std::optional<Event> next();

  // From now on, next() gives only what is there already and waits for no writer.
  void finish();

  [[nodiscard]] uint64_t processes() const { return ring_->processes; }
  [[nodiscard]] uint64_t registrations() const { return ring_->registrations; }
  [[nodiscard]] uint64_t devices_opened() const { return ring_->devices_opened; }
  [[nodiscard]] uint64_t lookups_confirmed() const { return ring_->lookups_confirmed; }
  [[nodiscard]] uint64_t lost() const { return ring_->lost; }

 private:
  bool writer_has_died();
  std::vector<Frame> resolve(const trace::Stack& stack);

  Descriptor file_;
  trace::Ring* ring_ = nullptr;
  uint64_t position_ = 0;
  std::optional<uint64_t> end_;
  std::optional<std::chrono::steady_clock::time_point> stalled_since_;
  Symbolizer symbolizer_;
};

}  // namespace pinwatch::tool
