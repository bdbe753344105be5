// PINWATCH_NO_HOOKS. Each test needs a process in which nothing has put the hooks in.
#include "tests/support/fake_device.h"
#include "tests/support/glibc_code.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class NoHooks : public testing::Test {
 protected:
  void SetUp() override {
    if (kSanitized) GTEST_SKIP() << "the hooks are not trusted under a sanitizer";
    if (glibcs_code_is_changed()) GTEST_SKIP() << "needs a process of its own";
  }

  static bool sees_an_unmap(const FakeCache& cache) {
    const Pages page(1);
    const uint32_t key = cache.key(page.at());
    const bool was_cached = cache.key(page.at()) == key;
    map(page.at(), kPage, kAnonymous | MAP_FIXED);
    EXPECT_NE(cache.key(page.at()), key);
    return was_cached;
  }
};

TEST_F(NoHooks, NeitherTheCacheNorItsChildNorAQuestionChangesCode) {
  FakeCache cache(options_with(PINWATCH_NO_HOOKS | PINWATCH_CACHE_CUDA));
  const auto check = [&] {
    const int features = pinwatch_features();
    EXPECT_EQ(features & PINWATCH_HAS_HOOKS, 0);
    EXPECT_EQ(sees_an_unmap(cache), (features & PINWATCH_HAS_KERNEL) != 0);
    EXPECT_FALSE(glibcs_code_is_changed());
  };
  check();
  in_child(check);
  ASSERT_EQ(cache.close(), 0);
  pinwatch_features();
  EXPECT_FALSE(glibcs_code_is_changed());
}

TEST_F(NoHooks, ALaterCacheThatAllowsThemGetsThemAndKeepsThem) {
  for (const char* sources : {"both", "hooks"}) {
    with_sources(sources, [] {
      const FakeCache first(options_with(PINWATCH_NO_HOOKS));
      const Pages page(1);
      const uint32_t before = first.key(page.at());
      const FakeCache second;
      const FakeCache third(options_with(PINWATCH_NO_HOOKS));
      EXPECT_NE(pinwatch_features() & PINWATCH_HAS_HOOKS, 0);
      for (const FakeCache* cache : {&first, &second, &third}) EXPECT_TRUE(sees_an_unmap(*cache));
      map(page.at(), kPage, kAnonymous | MAP_FIXED);
      EXPECT_NE(first.key(page.at()), before);
    });
  }
}

TEST_F(NoHooks, TheEnvironmentsRefusalStillHoldsForALaterCache) {
  with_sources("kernel", [] {
    const FakeCache first(options_with(PINWATCH_NO_HOOKS));
    const FakeCache second;
    EXPECT_FALSE(glibcs_code_is_changed());
  });
}

}  // namespace
}  // namespace pinwatch::test
