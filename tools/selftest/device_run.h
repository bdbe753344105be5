#pragma once

#include "base/linux/sys.h"
#include "tools/selftest/result.h"

namespace pinwatch::selftest {

// The checks of one device, which share its time. Each child process may take half of that.
class DeviceRun {
 public:
  // The first check shows that the device moves bytes without pinwatch, and the second that
  // pinwatch is not stale there.
  static constexpr const char* kTransfer = "transfer";
  static constexpr const char* kStaleHits = "stale_hits";

  DeviceRun(sys::Nanos time, bool plays_all_cells, std::function<void(const Result&)> show)
      : deadline_(sys::now() + time),
        longest_(time / 2),
        plays_all_cells_(plays_all_cells),
        show_(std::move(show)) {}

  [[nodiscard]] bool plays_all_cells() const { return plays_all_cells_; }
  [[nodiscard]] bool is_out_of_time() const { return sys::now() >= deadline_; }

  // Runs the work in a child process, and records nothing.
  [[nodiscard]] Result isolated(const std::string& name, const Work& work) const;
  void record(Result check);
  // Both of those.
  Result check(const std::string& name, const Work& work);

  // The device's result, with the checks as its parts.
  [[nodiscard]] Result sum_up() const;

 private:
  sys::Nanos deadline_;
  sys::Nanos longest_;
  bool plays_all_cells_;
  std::function<void(const Result&)> show_;
  std::vector<Result> checks_;
};

}  // namespace pinwatch::selftest
