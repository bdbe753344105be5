#include "base/threads.h"

#include <gtest/gtest.h>

#include "tests/support/memory.h"

namespace pinwatch::test {
namespace {

TEST(BackgroundThread, IsPastItsStartUpWhenTheCallerGoesOn) {
  static std::atomic<bool> may_end{false};
  const auto wait = [](void*) { eventually([] { return may_end.load(); }); };
  for (int round = 0; round < 100; ++round) {
    may_end = false;
    ASSERT_TRUE(start_background_thread("waits", wait, nullptr));
    EXPECT_EQ(count_our_threads(), 1);
    may_end = true;
    ASSERT_TRUE(eventually([] { return count_our_threads() == 0; }));
  }
}

}  // namespace
}  // namespace pinwatch::test
