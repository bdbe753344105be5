#include "tools/selftest/result.h"

#include <algorithm>
#include <system_error>

#include "base/linux/sys.h"
#include "tools/output/text.h"
#include "tools/selftest/cannot_run.h"

namespace pinwatch::selftest {
namespace {

Result result_of(const Work& work) try { return work(); } catch (const CannotRun& reason) {
  return {Verdict::kSkipped, reason.what()};
} catch (const std::system_error& error) {
  if (error.code() != std::errc::not_enough_memory &&
      error.code() != std::errc::resource_unavailable_try_again) {
    return {Verdict::kFailed, error.what()};
  }
  return {Verdict::kInconclusive, error.what() + ("; ulimit -l is " + memlock_limit())};
} catch (const std::exception& error) {
  return {Verdict::kFailed, error.what()};
}

}  // namespace

Result attempt(const std::string& name, const Work& work) {
  const sys::Nanos start = sys::now();
  Result result = result_of(work);
  result.name = name;
  result.seconds = static_cast<double>(sys::now() - start) / sys::kSecond;
  return result;
}

void require(bool is_kept, const std::string& what_happened) {
  if (!is_kept) throw std::runtime_error(what_happened);
}

size_t count(const std::vector<Result>& results, Verdict verdict) {
  return static_cast<size_t>(std::ranges::count(results, verdict, &Result::verdict));
}

Result sum_up(std::vector<Result> cases, const std::string& if_passed) {
  using enum Verdict;
  const auto first = [&](Verdict verdict) {
    return Result{verdict, std::ranges::find(cases, verdict, &Result::verdict)->detail};
  };
  const std::string of_all = " of " + tool::counted(cases.size(), "case");
  Result check{kPassed, if_passed};
  if (const size_t failures = count(cases, kFailed)) {
    check = {kFailed, std::to_string(failures) + of_all + " failed"};
  } else if (count(cases, kDefect) != 0) {
    check = first(kDefect);
  } else if (count(cases, kPassed) + count(cases, kLimit) == 0) {
    check = first(count(cases, kInconclusive) != 0 ? kInconclusive : kSkipped);
  } else if (const size_t others = count(cases, kSkipped) + count(cases, kInconclusive)) {
    check.detail += "; " + std::to_string(others) + of_all + " could not run or showed nothing";
  }
  check.parts = std::move(cases);
  return check;
}

std::string memlock_limit() {
  const size_t bytes = sys::limit_of(RLIMIT_MEMLOCK);
  return bytes == SIZE_MAX ? "unlimited" : tool::format_bytes(bytes);
}

}  // namespace pinwatch::selftest
