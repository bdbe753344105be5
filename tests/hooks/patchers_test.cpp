// The hooks alone, beside a patcher that they know nothing of. middleware_test.cpp has real ones.
#include <dlfcn.h>

#include "base/hook_verdict.h"
#include "tests/hooks/patcher.h"
#include "tests/support/notifier.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

using patcher::Forwards;

bool has_hooks() { return (pinwatch_features() & PINWATCH_HAS_HOOKS) != 0; }

// Returns whether the page was cached. Its address comes back by a raw call.
bool expect_never_stale(PinnedCache& cache, int calls_that_the_patcher_sees) {
  const Pages pages(1);
  const uint64_t hits = cache.stats().hits;
  EXPECT_TRUE(cache.delivers(pages.at(), kPage) && cache.delivers(pages.at(), kPage));
  const bool was_cached = cache.stats().hits != hits;
  munmap(pages.at(), kPage);
  EXPECT_EQ(patcher::calls_for(pages.at()), calls_that_the_patcher_sees);
  sys::call(SYS_mmap, pages.at(), kPage, kReadWrite, kAnonymous | MAP_FIXED_NOREPLACE, -1, 0);
  EXPECT_TRUE(cache.delivers(pages.at(), kPage));
  return was_cached;
}

// The parameter says whether the patcher comes first.
class Patchers : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override { SKIP_WITHOUT_IO_URING(); }

  template <class Body>
  static void beside(Forwards how, bool closes, Body body) {
    with_sources("hooks", [&] {
      if (GetParam()) patcher::patch(how, closes);
      PinnedCache cache;
      if (!GetParam()) patcher::patch(how, closes);
      body(cache);
    });
  }
};
INSTANTIATE_TEST_SUITE_P(, Patchers, testing::Bool(), [](const auto& test) {
  return test.param ? "ThePatcherFirst" : "PinwatchFirst";
});

TEST_P(Patchers, BothSeeAnUnmapAndPinwatchStillDoesAfterEachRestore) {
  beside(Forwards::kThroughSyscall, true, [](PinnedCache& cache) {
    for (int round = 0; round < 200; ++round) {
      EXPECT_TRUE(expect_never_stale(cache, 1));
      patcher::restore();
      EXPECT_TRUE(expect_never_stale(cache, 0));
      patcher::patch(Forwards::kThroughSyscall);
    }
  });
}

TEST_P(Patchers, AnUnmapRightAfterTheRestoreIsSeen) {
  beside(Forwards::kThroughSyscall, true, [](PinnedCache& cache) {
    const Pages pages(1);
    EXPECT_TRUE(cache.delivers(pages.at(), kPage));
    patcher::restore();
    munmap(pages.at(), kPage);
    sys::call(SYS_mmap, pages.at(), kPage, kReadWrite, kAnonymous | MAP_FIXED_NOREPLACE, -1, 0);
    EXPECT_TRUE(cache.delivers(pages.at(), kPage));
  });
}

// The test calls would divert the site too, but only at the next miss or on the worker thread.
TEST_P(Patchers, TheSiteIsDivertedWhenTheRestoreReturns) {
  with_sources("hooks", [] {
    if (GetParam()) patcher::patch(Forwards::kThroughSyscall);
    const Notifier notifier;
    if (!GetParam()) patcher::patch(Forwards::kThroughSyscall);
    patcher::restore();
    std::array<char, 32> restored{};
    const void* const code = dlsym(RTLD_DEFAULT, "munmap");
    std::memcpy(restored.data(), code, restored.size());
    ASSERT_TRUE(has_hooks());
    EXPECT_EQ(std::memcmp(restored.data(), code, restored.size()), 0);
  });
}

TEST_P(Patchers, AChildThatRestoresAsLibfabricDoesHasTheHooks) {
  beside(Forwards::kThroughSyscall, true, [](PinnedCache& /*parents*/) {
    pthread_atfork(nullptr, nullptr, patcher::restore);
    in_child([] {
      PinnedCache cache;
      EXPECT_TRUE(expect_never_stale(cache, 0));
    });
  });
}

#if defined(__x86_64__)
TEST_P(Patchers, ItsOwnSystemCallInstructionIsDivertedToo) {
  beside(Forwards::kByAnInstruction, true,
         [](PinnedCache& cache) { EXPECT_TRUE(expect_never_stale(cache, 1)); });
}
#endif

TEST_P(Patchers, OneThatCannotBeFollowedEndsTheTrustUntilItRestores) {
  beside(Forwards::kByAGeneralInstruction, true, [](PinnedCache& cache) {
    EXPECT_FALSE(expect_never_stale(cache, 1));
    EXPECT_FALSE(has_hooks());
    patcher::restore();
    EXPECT_TRUE(expect_never_stale(cache, 0));
  });
}

TEST_P(Patchers, CodeThatIsLeftWritableCountsOnlyIfItCouldGetGlibcsBytesBack) {
  beside(Forwards::kThroughSyscall, false,
         [](PinnedCache& cache) { EXPECT_EQ(expect_never_stale(cache, 1), !GetParam()); });
}

// Like a miss, pinwatch_features repeats the test calls. None may run a half-written entry.
TEST(PatcherBesideMisses, MayPatchAndRestoreAtAnyMoment) {
  with_sources("hooks", [] {
    const FakeCache cache;
    std::atomic<int> misses{0};
    const std::jthread missing([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++misses) pinwatch_features();
    });
    must(eventually([&] { return misses != 0; }), "starting the thread");
    for (int round = 0; round < 300; ++round) {
      patcher::patch(Forwards::kThroughSyscall);
      patcher::restore();
    }
    EXPECT_TRUE(eventually(has_hooks));
  });
}

TEST(PatcherBesideTheKernelSource, HitsStopProbingWithNoMiss) {
  in_child([] {
    SKIP_WITHOUT(kBothSources);
    const FakeCache cache;
    const Pages pages(1);
    const uint32_t key = cache.key(pages.at());
    patcher::patch(Forwards::kThroughSyscall);
    EXPECT_EQ(cache.key(pages.at()), key);
    EXPECT_TRUE(
        eventually([] { return pinwatch_private_hook_verdict() == HookVerdict::kTrusted; }));
  });
}

}  // namespace
}  // namespace pinwatch::test
