// What a check has found, and the rules by which results add up.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace pinwatch::selftest {

enum class Verdict : uint8_t {
  kPassed,
  kLimit,         // a stale hit that docs/guarantees.md lists for this monitoring mode
  kDefect,        // of the device, with no guarantee of pinwatch broken
  kSkipped,       // something that the check needs is missing
  kInconclusive,  // it has run, or should have, and shows nothing
  kFailed
};

inline const char* name_of(Verdict verdict) {
  constexpr std::array kNames{"passed", "limit", "defect", "skipped", "inconclusive", "failed"};
  return kNames.at(static_cast<size_t>(verdict));
}

// In nanoseconds. What could not be measured is empty.
struct Times {
  size_t bytes = 0;
  std::optional<double> registration{};
  std::optional<double> bind{};
  std::optional<double> hit{};
};

// Of one case, of a check with its cases, or of a device with its checks.
struct Result {
  Verdict verdict = Verdict::kPassed;
  std::string detail{};
  std::string name{};
  std::vector<Result> parts{};
  std::map<std::string, std::string> facts{};
  std::vector<Times> times{};
  double seconds = 0;
};

using Work = std::function<Result()>;

// Runs the work in this process. CannotRun becomes a skip, a lack of memory is inconclusive, and
// any other exception is a failure.
Result attempt(const std::string& name, const Work& work);

// Fails the work unless the promise is kept.
void require(bool is_kept, const std::string& what_happened);

size_t count(const std::vector<Result>& results, Verdict verdict);

// A check from its cases. `if_passed` says what has been shown, and the rest of the detail counts
// the cases that could not run. Without a case that has passed, the check does not pass.
Result sum_up(std::vector<Result> cases, const std::string& if_passed);

// Such as "8 MiB" or "unlimited".
std::string memlock_limit();

}  // namespace pinwatch::selftest
