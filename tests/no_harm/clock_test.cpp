// A program that replaces libc's clock, as a simulator or libfaketime does.
#include "tests/support/fake_device.h"

namespace {
std::atomic<time_t> offset{0};
std::atomic<bool> stands_still{false};
}  // namespace

extern "C" [[gnu::visibility("default")]] int clock_gettime(clockid_t clock,
                                                            timespec* time) noexcept {
  *time = {};
  if (!stands_still) pinwatch::sys::call(SYS_clock_gettime, clock, time);
  time->tv_sec += offset;
  return 0;
}

namespace pinwatch::test {
namespace {

// It counts its sleeps, since eventually() must not depend on what is tested.
bool within_30_s(const std::function<bool()>& holds) {
  for (int sleeps = 0; sleeps < 3000 && !holds(); ++sleeps) sys::sleep_for(10 * sys::kMillisecond);
  return holds();
}

TEST(SimulatedClock, ThatIsAheadDoesNotStopTheWorker) {
  offset = 3600;
  FakeCache cache;
  for (int round = 0; round < 3; ++round) {
    cache.key(Pages(1).at());
    ASSERT_TRUE(within_30_s([&] { return cache.live() == 0; }));
  }
}

TEST(SimulatedClock, ThatStandsStillLetsIdleKeysExpire) {
  stands_still = true;
  pinwatch_cache_options options = default_options();
  options.idle_ms = 20;
  FakeCache cache(options);
  const Pages pages(1);
  cache.key(pages.at(), 1, PINWATCH_REMOTE_READ);
  EXPECT_TRUE(within_30_s([&] { return cache.live() == 0; }));
}

TEST(SimulatedClock, ThatJumpsEndsNoQuarantine) {
  static constinit pinwatch_backend one_key{
      sizeof(one_key),
      nullptr,
      [](void*, pinwatch_region* region) { return region->rkey = 7, 0; },
      [](void*, const pinwatch_region*) { return 0; },
      nullptr,
      nullptr,
      0};
  pinwatch_cache_options options = default_options();
  options.quarantine_ms = 600'000;
  pinwatch_cache* cache = nullptr;
  ASSERT_EQ(pinwatch_cache_open(&one_key, &options, &cache), 0);
  const Pages pages(1);
  Lease(cache, pages.at(), 1, PINWATCH_REMOTE_READ).release();
  ASSERT_EQ(pinwatch_flush(cache), 0);
  offset += 3600;
  pinwatch_lease lease;
  EXPECT_EQ(pinwatch_acquire(cache, pages.at(), 1, PINWATCH_REMOTE_READ, &lease), -ENOKEY);
  EXPECT_EQ(pinwatch_cache_close(cache), 0);
}

}  // namespace
}  // namespace pinwatch::test
