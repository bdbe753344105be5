// The mode of each kind of process, and two rules that hold for every combination of facts.
#include "notifier/mode.h"

#include <gtest/gtest.h>

namespace pinwatch::notifier {
namespace {

constexpr uint32_t kBoth = kCallsReachHooks | kKernelSource;

struct Row {
  const char* process;
  uint32_t facts;
  const char* mode;  // as describe() gives it
};

std::string describe(Mode mode) {
  std::string text;
  for (const auto& [holds, name] :
       {std::pair(mode.hooks, " hooks"), std::pair(mode.kernel, " kernel"),
        std::pair(mode.module, " module"), std::pair(mode.always_probes, " probes"),
        std::pair(mode.hooks_suffice, " suffice"), std::pair(mode.watches_files, " files")}) {
    if (holds) text += name;
  }
  return text.substr(1);
}

TEST(Mode, EachKindOfProcess) {
  const std::vector<Row> rows{
      {"a developer's machine", kBoth, "hooks kernel suffice files"},
      {"a container", kCallsReachHooks, "hooks suffice files"},
      {"a sanitizer", kBoth | kRawAllocator, "kernel probes files"},
      {"the same in a container", kCallsReachHooks | kRawAllocator, "probes files"},
      {"no hooks, or another patcher is writing", kKernelSource, "kernel probes"},
      {"no source", 0, "probes"},
      {"strict", kBoth | kStrict, "hooks kernel probes files"},
      {"strict in a container", kCallsReachHooks | kStrict, "hooks probes files"},
      {"after a raw unmap", kBoth | kRawUnmapSeen, "hooks kernel probes files"},
      {"after a raw discard", kBoth | kRawDiscardSeen, "hooks kernel files"},
      {"the module", kBoth | kModule | kHadModule, "hooks kernel module files"},
      {"after the module is lost", kCallsReachHooks | kHadModule, "hooks files"},
      {"the module alone", kKernelSource | kModule | kStrict, "kernel module files"}};
  for (const Row& row : rows) EXPECT_EQ(describe(decide_mode(row.facts)), row.mode) << row.process;
}

TEST(Mode, HooksSufficeOnlyIfTrustedAndEachReasonToProbeRestrictsTheMode) {
  for (uint32_t facts = 0; facts < 2 * kRawUnmapSeen; ++facts) {
    const Mode mode = decide_mode(facts);
    EXPECT_TRUE(!mode.hooks_suffice || (mode.hooks && !mode.always_probes)) << facts;
    for (const Fact bad : {kStrict, kRawUnmapSeen, kRawAllocator}) {
      const Mode worse = decide_mode(facts | bad);
      EXPECT_TRUE(worse.always_probes != worse.module && !worse.hooks_suffice) << facts;
      EXPECT_LE(worse.watches_files, mode.watches_files) << facts;
    }
  }
}

}  // namespace
}  // namespace pinwatch::notifier
