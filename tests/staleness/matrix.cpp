// Plays every cell with every choice of sources, or with those that use the module if that is
// loaded. How pinwatch is loaded, and which allocator is in use, is up to whoever starts the
// process.
#include <dlfcn.h>

#include <cstdio>

#include "base/linux/module.h"
#include "base/linux/userfaultfd.h"
#include "tests/staleness/limits.h"
#include "tests/staleness/oracle.h"
#include "tests/support/process.h"
#include "tools/selftest/matrix/play.h"

namespace pinwatch::test {
namespace {

using selftest::Cell;
using selftest::Played;

enum Outcome : uint8_t { kRight, kUndetectable, kNotPlayed, kWrong };

// A kernel from Linux 6.15 on can play every cell, and MATRIX_SKIPS says how many an older one
// cannot. It may lack a call, or its io_uring may pin neither System V segments nor several
// mappings at once.
bool is_expected_number_of_skips(size_t skips) {
  if (const char* expected = std::getenv("MATRIX_SKIPS")) return skips == std::stoul(expected);
  constexpr size_t kOnLinux61 = 109;
  return skips <= (sys::kernel_is_at_least(6, 15) ? 0 : kOnLinux61);
}

// The rule in docs/caching.md.
bool must_be_cached(int features) {
  return (features & (PINWATCH_HAS_MODULE | PINWATCH_HAS_HOOKS)) != 0;
}

Outcome play(const Cell& cell, bool takes_the_risk, std::string& why) {
  const Played played = selftest::play(cell, Oracle::open_subject(), takes_the_risk);
  why = played.why;
  if (played.may_be_cached && !played.was_cached && must_be_cached(pinwatch_features())) {
    why += " (not cached)";
    return kWrong;
  }
  constexpr std::array kOutcomes{kRight, kUndetectable, kNotPlayed, kNotPlayed, kWrong};
  return kOutcomes.at(played.outcome);
}

Outcome play_in_child(const Cell& cell, const char* sources, bool takes_the_risk) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    setenv("PINWATCH_SOURCES", sources, 1);
    std::string why;
    Outcome outcome = kWrong;
    try {
      outcome = play(cell, takes_the_risk, why);
    } catch (const std::exception& error) {
      why += error.what();
    }
    if (outcome == kUndetectable) std::printf("stale, as listed, %s\n", cell.name.c_str());
    if (outcome == kWrong || outcome == kNotPlayed) {
      std::printf("%s %s: %s\n", outcome == kWrong ? "FAILED" : "skipped", cell.name.c_str(),
                  why.c_str());
    }
    std::fflush(nullptr);
    _exit(outcome);
  }
  int status = 0;
  must(waitpid(child, &status, 0) == child, "waitpid");
  if (WIFEXITED(status)) return static_cast<Outcome>(std::min<int>(WEXITSTATUS(status), kWrong));
  std::printf("FAILED %s: %s\n", cell.name.c_str(), strsignal(WTERMSIG(status)));
  return kWrong;
}

Outcome play_with_each_option(const Cell& cell, const char* sources) {
  const Outcome by_default = play_in_child(cell, sources, false);
  const bool flags_matter =
      cell.others_can_discard && !cell.breaks_the_flags_promise && !module::open().valid();
  return by_default == kRight && flags_matter ? play_in_child(cell, sources, true) : by_default;
}

}  // namespace
}  // namespace pinwatch::test

// The one argument, if any, is a symbol that the intended allocator defines.
extern "C" [[gnu::visibility("default")]] int run(int argc, char** argv) {
  using namespace pinwatch::test;  // NOLINT(google-build-using-namespace)
  if (!Oracle::exists() || (argc > 1 && dlsym(RTLD_DEFAULT, argv[1]) == nullptr)) {
    std::puts(
        "skipped: there is neither io_uring nor an RDMA device, or the allocator is not installed");
    return 77;
  }
  std::vector<Cell> cells;
  add_system_call_cells(cells);
  add_runtime_cells(cells, PLUGIN_PATH);
  add_unreported_cells(cells);
  bool passed = true;
  const bool has_userfaultfd =
      pinwatch::userfaultfd::first_failed_trial(pinwatch::userfaultfd::open().get()) ==
      pinwatch::userfaultfd::Trial::kPassed;
  std::vector<std::string> choices{"both", "hooks", "kernel", "none"};
  // Beside the module, the empty choice means the module and the hooks.
  if (pinwatch::module::open().valid()) {
    choices = {"module", ""};
    add_limit_cells(cells);
  }
  for (const std::string& sources : choices) {
    if (!has_userfaultfd && (sources == "hooks" || sources == "kernel")) {
      std::printf("sources %-6s: skipped, because without userfaultfd it is another line\n",
                  sources.c_str());
      continue;
    }
    std::array<size_t, kWrong + 1> counts{};
    for (const Cell& cell : cells) ++counts.at(play_with_each_option(cell, sources.c_str()));
    std::printf(
        "sources %-6s: %zu right, %zu stale within the listed limits, %zu skipped, %zu failed\n",
        sources.c_str(), counts[kRight], counts[kUndetectable], counts[kNotPlayed], counts[kWrong]);
    const bool skips_are_known = is_expected_number_of_skips(counts[kNotPlayed]);
    if (!skips_are_known) std::puts("FAILED: this kernel should skip another number of cells");
    passed &= counts[kWrong] == 0 && skips_are_known;
  }
  return passed ? 0 : 1;
}
