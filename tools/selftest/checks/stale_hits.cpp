#include "tools/selftest/checks/stale_hits.h"

#include <filesystem>

#include "tools/output/text.h"
#include "tools/selftest/matrix/play.h"

namespace pinwatch::selftest {
namespace {

using enum Verdict;

// The facts of a case, which have no value.
constexpr const char* kControlWentStale = "control_went_stale";
constexpr const char* kWasCached = "was_cached";
constexpr const char* kEndedByAnError = "ended_by_an_error";

std::vector<Cell> cells_for(const DeviceRun& run) {
  std::vector<Cell> cells;
  add_system_call_cells(cells);
  add_runtime_cells(
      cells,
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("selftest-plugin.so"));
  add_unreported_cells(cells);
  std::erase_if(cells, [&](const Cell& cell) { return !cell.is_sample && !run.plays_all_cells(); });
  return cells;
}

Result judge(const Cell& cell, const Played& played) {
  constexpr std::array kVerdicts{kPassed, kLimit, kInconclusive, kSkipped, kFailed};
  Result result{kVerdicts.at(played.outcome), played.why};
  if (result.verdict != kPassed && result.verdict != kLimit) return result;
  if (cell.loses_pages) result.facts[kControlWentStale];
  if (played.was_cached) result.facts[kWasCached];
  if (result.verdict == kLimit) return result;
  result.detail = cell.loses_pages ? "the plain cache went stale" : "the pages stay";
  if (!played.was_cached) result.detail += ", and pinwatch did not cache this memory";
  return result;
}

// A container may refuse a call that the cell makes, which is no fault of pinwatch's.
Result play_isolated(const DeviceRun& run, const Cell& cell, const std::function<Subject()>& open) {
  Result result = run.isolated(cell.name, [&] {
    std::optional<Played> played;
    Result judged =
        attempt(cell.name, [&] { return judge(cell, played.emplace(play(cell, open()))); });
    if (judged.verdict == kFailed && !played) judged.facts[kEndedByAnError];
    return judged;
  });
  if (!result.facts.contains(kEndedByAnError)) return result;
  const Result alone = run.isolated(cell.name, [&] {
    return Result{works_without_pinwatch(cell, *open().plain) ? kPassed : kSkipped};
  });
  if (alone.verdict == kSkipped) {
    result.verdict = kSkipped;
    result.detail = "it fails without pinwatch too: " + result.detail;
  }
  return result;
}

Result sum_up_cells(const std::vector<Result>& cases) {
  const auto count_with = [&](const char* fact) {
    return static_cast<size_t>(
        std::ranges::count_if(cases, [&](const Result& one) { return one.facts.contains(fact); }));
  };
  const size_t controls = count_with(kControlWentStale);
  std::string detail =
      "a plain cache went stale in " + tool::counted(controls, "case") + ", and pinwatch in none";
  if (count(cases, kLimit) != 0) detail += " outside the listed limits of this monitoring mode";
  if (count_with(kWasCached) == 0) detail += "; it cached nothing";
  Result check = sum_up(cases, detail);
  if (check.verdict == kPassed && controls == 0) {
    check.verdict = kInconclusive;
    check.detail = "the plain cache never went stale, so this shows nothing";
  }
  return check;
}

}  // namespace

void check_stale_hits(DeviceRun& run, const std::function<Subject()>& open) {
  // A cell has its buffer registered four times at once, beside a sink and the queues.
  constexpr size_t kLockedBytes = 16 * kBufferBytes;
  if (sys::limit_of(RLIMIT_MEMLOCK) < kLockedBytes) {
    run.record({kSkipped,
                "it needs a ulimit -l of " + tool::format_bytes(kLockedBytes) + ", and that is " +
                    memlock_limit(),
                DeviceRun::kStaleHits});
    return;
  }
  Result check = attempt(DeviceRun::kStaleHits, [&] {
    std::vector<Result> cases;
    for (const Cell& cell : cells_for(run)) cases.push_back(play_isolated(run, cell, open));
    return sum_up_cells(cases);
  });
  if (check.verdict == kPassed && run.is_out_of_time()) {
    check.verdict = kInconclusive;
    check.detail = "the device's time ran out, and until then " + check.detail;
  }
  run.record(std::move(check));
}

}  // namespace pinwatch::selftest
