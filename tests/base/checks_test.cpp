// Each rule of base/checks.h aborts a process that breaks it.
#include "base/lock.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class Checks : public testing::Test {
 protected:
  Lock<LockRank::kCache> cache;
  Lock<LockRank::kRegistry> registry;
};

TEST_F(Checks, LocksInTheWrongOrder) {
  {
    const std::lock_guard first(cache);
    const std::lock_guard second(registry);
  }
  EXPECT_DEATH((registry.lock(), cache.lock()), "wrong order");
}

TEST_F(Checks, AHookMayOnlyTryTheRegistrysLock) {
  EXPECT_DEATH((checks::InHook(), registry.lock()), "forbidden lock");
  EXPECT_DEATH((checks::InHook(), cache.try_lock_for(0)), "forbidden lock");
  const checks::InHook in_hook;
  EXPECT_TRUE(registry.try_lock_for(0));
  registry.unlock();
}

TEST_F(Checks, TheAllocatorInAHookOrUnderALock) {
  EXPECT_DEATH((checks::InHook(), free(malloc(1))), "a hook calls the allocator");
  EXPECT_DEATH((cache.lock(), free(malloc(1))), "under a lock");
}

TEST_F(Checks, AnAssertionNamesItsPlace) {
  EXPECT_DEATH(PINWATCH_ASSERT(getpid() < 0), "checks_test.cpp:[0-9]+: getpid");
}

}  // namespace
}  // namespace pinwatch::test
