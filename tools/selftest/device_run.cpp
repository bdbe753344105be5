#include "tools/selftest/device_run.h"

#include <algorithm>

#include "tools/output/text.h"
#include "tools/selftest/child.h"

namespace pinwatch::selftest {

Result DeviceRun::isolated(const std::string& name, const Work& work) const {
  const sys::Nanos limit = std::min(deadline_ - sys::now(), longest_);
  if (limit > 0) {
    if (std::optional<Result> result = in_child(name, limit, work)) return *result;
  }
  Result late{Verdict::kInconclusive, "the device's time ran out; --timeout gives it more", name};
  if (limit == longest_) {
    late = {Verdict::kFailed,
            "it had not ended after " + tool::format_time(limit) + ", and was killed", name};
  }
  late.seconds = static_cast<double>(std::max<sys::Nanos>(limit, 0)) / sys::kSecond;
  return late;
}

void DeviceRun::record(Result check) { show_(checks_.emplace_back(std::move(check))); }

Result DeviceRun::check(const std::string& name, const Work& work) {
  record(isolated(name, work));
  return checks_.back();
}

Result DeviceRun::sum_up() const {
  using enum Verdict;
  const auto has = [&](const char* name, Verdict verdict) {
    return std::ranges::any_of(checks_, [&](const Result& check) {
      return check.name == name && check.verdict == verdict;
    });
  };
  Result device{.parts = checks_};
  if (count(checks_, kFailed) != 0) {
    device.verdict = kFailed;
  } else if (has(kTransfer, kSkipped)) {
    device.verdict = kSkipped;
  } else if (!has(kStaleHits, kPassed) || count(checks_, kInconclusive) != 0) {
    device.verdict = kInconclusive;
  }
  for (const Result& check : checks_) {
    device.facts.insert(check.facts.begin(), check.facts.end());
    device.times.insert(device.times.end(), check.times.begin(), check.times.end());
    device.seconds += check.seconds;
  }
  return device;
}

}  // namespace pinwatch::selftest
