// Runs the chosen workload once for each line on standard input, and answers with a line: "figure"
// and a number, or "cannot" and why. Lines with "count", a name and a number may come first. A
// machine's speed changes from second to second, so contestants are compared over short turns that
// follow each other at once.
#pragma once

#include <benchmark/benchmark.h>

#include <cstdio>
#include <cstdlib>

namespace pinwatch::bench {

[[noreturn, gnu::cold]] inline void cannot_run(const char* why) {
  std::printf("cannot %s\n", why);
  std::fflush(stdout);
  std::_Exit(1);
}

// With BENCH_ROUNDS set, each workload runs that often, so that a tool can count what a round does.
template <class... Work>
benchmark::internal::Benchmark* add(const char* name, Work... work) {
  auto* added = benchmark::RegisterBenchmark(name, work...)->UseRealTime();
  const char* rounds = std::getenv("BENCH_ROUNDS");
  return rounds != nullptr ? added->Iterations(std::atol(rounds)) : added;
}

// The figure is the time of a round, unless the workload has a counter of that name.
class Answer final : public benchmark::BenchmarkReporter {
  bool ReportContext(const Context& /*context*/) override { return true; }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.error_occurred) cannot_run(run.error_message.c_str());
      for (const auto& [name, counter] : run.counters) {
        if (name != "figure") std::printf("count %s %f\n", name.c_str(), counter.value);
      }
      const auto own = run.counters.find("figure");
      std::printf("figure %f\n",
                  own != run.counters.end() ? own->second.value : run.GetAdjustedRealTime());
    }
    std::fflush(stdout);
  }
};

inline int run_added(int argc, char** argv) {
  // pinwatch leaves its hooks out under valgrind, which it knows by this variable. They do work
  // under callgrind with --smc-check=all.
  if (std::getenv("BENCH_HIDES_VALGRIND") != nullptr) unsetenv("LD_PRELOAD");
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  Answer answer;
  while (std::getchar() != EOF) {
    if (benchmark::RunSpecifiedBenchmarks(&answer) == 0) cannot_run("no such workload");
  }
  // libfabric's userfaultfd monitor can deadlock in the frees of an orderly exit.
  std::_Exit(0);
}

}  // namespace pinwatch::bench
