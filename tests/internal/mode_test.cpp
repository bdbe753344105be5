// The mode of each kind of process, and two rules that hold for every combination of facts.
#include "notifier/mode.h"

#include <gtest/gtest.h>

namespace pinwatch::notifier {
namespace {

constexpr uint32_t kGlibc = kAllocatorIsKnown | kGlibcAllocator;
constexpr uint32_t kLinked = kCallsReachHooks | kGlibc;

struct Row {
  const char* process;
  uint32_t facts;
  const char* mode;  // as describe() gives it
};

std::string describe(Mode mode) {
  std::string text;
  for (const auto& [holds, name] :
       {std::pair(mode.hooks, " hooks"), std::pair(mode.kernel, " kernel"),
        std::pair(mode.module, " module"), std::pair(mode.rebound, " rebound"),
        std::pair(mode.always_probes, " probes"), std::pair(mode.hooks_suffice, " suffice"),
        std::pair(mode.watches_files, " files"), std::pair(mode.follows_free, " free"),
        std::pair(mode.knows_heap_tops, " tops")}) {
    if (holds) text += name;
  }
  return text.substr(1);
}

TEST(Mode, EachKindOfProcess) {
  const std::vector<Row> rows{
      {"linked", kLinked | kKernelSource, "hooks kernel suffice files free"},
      {"jemalloc", kCallsReachHooks | kAllocatorIsKnown | kKernelSource,
       "hooks kernel suffice files"},
      {"a container", kLinked, "hooks suffice files free"},
      {"an unknown allocator", kCallsReachHooks | kKernelSource, "kernel probes files"},
      {"the same in a container", kCallsReachHooks, "probes files"},
      {"hooks turned off", kKernelSource, "kernel probes"},
      {"no source", 0, "probes"},
      {"opened by dlopen", kRebound | kGlibc | kKernelSource, "hooks kernel rebound free"},
      {"the same after losing userfaultfd", kRebound | kGlibc, "rebound free"},
      {"rebinding failed", kGlibc | kKernelSource, "kernel probes"},
      {"strict", kLinked | kKernelSource | kStrict, "hooks kernel probes files free"},
      {"strict in a container", kLinked | kStrict, "hooks probes files free"},
      {"after a raw unmap", kLinked | kKernelSource | kRawUnmapSeen,
       "hooks kernel probes files free"},
      {"after a raw discard", kLinked | kKernelSource | kRawDiscardSeen, "hooks kernel files free"},
      {"a container with a known glibc", kLinked | kHeapTopsAreKnown,
       "hooks suffice files free tops"},
      {"the module", kLinked | kKernelSource | kModule | kHadModule,
       "hooks kernel module files free"},
      {"after the module is lost", kLinked | kHadModule, "hooks files free"},
      {"the module alone", kKernelSource | kModule | kStrict, "kernel module files"},
      {"after dlmopen", kLinked | kKernelSource | kHooksBypassed, "kernel probes free"}};
  for (const Row& row : rows) EXPECT_EQ(describe(decide_mode(row.facts)), row.mode) << row.process;
}

TEST(Mode, HooksSufficeOnlyIfTrustedAndEachReasonToProbeRestrictsTheMode) {
  for (uint32_t facts = 0; facts < 2 * kHooksBypassed; ++facts) {
    const Mode mode = decide_mode(facts);
    EXPECT_TRUE(!mode.hooks_suffice || (mode.hooks && !mode.always_probes)) << facts;
    for (const Fact bad : {kStrict, kRawUnmapSeen, kHooksBypassed}) {
      const Mode worse = decide_mode(facts | bad);
      EXPECT_TRUE(worse.always_probes != worse.module && !worse.hooks_suffice) << facts;
      EXPECT_LE(worse.watches_files, mode.watches_files) << facts;
    }
  }
}

}  // namespace
}  // namespace pinwatch::notifier
