// PINWATCH_MANUAL_PROGRESS: a cache whose backend only the caller's own calls reach.
#include <pinwatch/grants.h>

#include "base/linux/descriptor.h"
#include "tests/engines/rig.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"
#include "tests/support/syscall_counter.h"

namespace pinwatch::test {
namespace {

bool has_work(pinwatch_cache* cache, int milliseconds) {
  pollfd waiting{pinwatch_progress_fd(cache), POLLIN, 0};
  return poll(&waiting, 1, milliseconds) == 1;
}

// As an event loop does.
template <class Condition>
bool progress_until(pinwatch_cache* cache, Condition holds) {
  while (!holds()) {
    if (!has_work(cache, 30000)) return false;
    pinwatch_progress(cache);
  }
  return true;
}

pinwatch_cache_options manual(pinwatch_cache_options options = default_options()) {
  options.flags |= PINWATCH_MANUAL_PROGRESS;
  return options;
}

// Its card fails the test if it is called by another thread, or while it is off limits.
class Manual : public Rig {
 public:
  explicit Manual(const pinwatch_cache_options& options = default_options())
      : Rig(1, 2, manual(options)) {
    cards[0].before_register = [this](const auto&) { return check(register_error); };
    cards[0].before_deregister = [this](const auto&) { return check(deregister_error); };
  }
  ~Manual() { EXPECT_EQ(close(), 0); }

  uint32_t key(const void* address, size_t bytes = 1, uint32_t access = 0) const {
    return Lease(*this, address, bytes, access)->lkey;
  }
  bool comes_down_to(size_t keys) {
    return progress_until(*this, [&] { return cards[0].live() == keys; });
  }

  std::atomic<bool> is_off_limits{false};
  std::function<int()> register_error = [] { return 0; };
  std::function<int()> deregister_error = [] { return 0; };

 private:
  int check(const std::function<int()>& error) const {
    EXPECT_EQ(std::this_thread::get_id(), owner_);
    EXPECT_FALSE(is_off_limits);
    return error();
  }

  std::thread::id owner_ = std::this_thread::get_id();
};

class ManualProgress : public testing::Test {
 protected:
  void SetUp() override {
    if ((pinwatch_features() & kBothSources) == 0) GTEST_SKIP() << "needs an event source";
  }
  const Pages pages{8};
};

TEST_F(ManualProgress, AnUnmapIsNeverAHitAndItsKeyGoesWithTheNextProgress) {
  Manual cache;
  const uint32_t key = cache.key(pages.at());
  EXPECT_FALSE(has_work(cache, 0));
  map(pages.at(), kPage, kAnonymous | MAP_FIXED);
  ASSERT_TRUE(has_work(cache, 30000));
  EXPECT_TRUE(cache.cards[0].is_live(key));
  EXPECT_EQ(Held(cache, pages.at(), 1, kAll, PINWATCH_LOOKUP_ONLY).status, -ENOENT);
  EXPECT_EQ(pinwatch_progress(cache), 0);
  EXPECT_FALSE(cache.cards[0].is_live(key));
  EXPECT_FALSE(has_work(cache, 0));
}

TEST_F(ManualProgress, AReleaseAfterAnUnmapAndTheEndOfIdleTimeMakeWorkToo) {
  pinwatch_cache_options options = default_options();
  options.idle_ms = 20;
  Manual cache(options);
  cache.key(pages.at());
  Lease hit(cache, pages.at(), 1);
  map(pages.at(), kPage, kAnonymous | MAP_FIXED);
  hit.release();
  EXPECT_TRUE(cache.comes_down_to(0));
  cache.key(pages.at(), 1, PINWATCH_REMOTE_WRITE);
  EXPECT_TRUE(cache.comes_down_to(0));
}

TEST_F(ManualProgress, ARefusedDeregistrationIsReportedAndComesBack) {
  Manual cache;
  cache.key(pages.at());
  cache.deregister_error = [] { return -EBUSY; };
  pinwatch_invalidate(cache, pages.at(), 1);
  ASSERT_TRUE(has_work(cache, 30000));
  EXPECT_EQ(pinwatch_progress(cache), -EBUSY);
  cache.deregister_error = [] { return 0; };
  EXPECT_TRUE(cache.comes_down_to(0));
}

TEST_F(ManualProgress, AKeyThatNoRegionKeepsComesBackToo) {
  Manual cache;
  ASSERT_EQ(cache.add(), 1);
  cache.cards[1].before_register = [](const auto&) { return -EACCES; };
  int refusals = 2;
  cache.deregister_error = [&] { return refusals-- > 0 ? -EBUSY : 0; };
  EXPECT_EQ(Held(cache, pages.at(), 1).status, -EACCES);
  EXPECT_EQ(cache.stats().parked_keys, 1U);
  EXPECT_TRUE(cache.comes_down_to(0));
}

TEST_F(ManualProgress, WithoutProgressMissesKeepTheLimitsAndClearUpAfterASlowBackend) {
  Manual cache(with_limit(2 * kPage));
  cache.deregister_error = [] { return spin_for(20 * sys::kMicrosecond), 0; };
  for (size_t round = 0; round < 200; ++round) {
    cache.key(pages.at(round % 4 * 2));
    if (round >= 100) pinwatch_invalidate(cache, pages.at(), pages.bytes());
  }
  EXPECT_LE(cache.cards[0].most_live(), 2U);
}

TEST_F(ManualProgress, ItsOwnMissEvictsWhenTheCardIsFull) {
  Manual cache;
  cache.register_error = [&] { return cache.cards[0].live() == 0 ? 0 : -ENOMEM; };
  cache.key(pages.at());
  EXPECT_EQ(Held(cache, pages.at(2), 1).status, 0);
}

TEST_F(ManualProgress, NeitherAForkNorAnotherCachesMissOnTheSameThreadCallsIt) {
  Manual cache;
  cache.key(pages.at());
  cache.is_off_limits = true;
  in_child([] {});
  FakeCache other;
  other.before_register = [&](const auto&) { return cache.cards[0].live() == 0 ? 0 : -ENOMEM; };
  EXPECT_EQ(Held(other, pages.at(2), 1).status, -ENOMEM);
  cache.is_off_limits = false;
  EXPECT_TRUE(cache.comes_down_to(0));
  EXPECT_EQ(Held(other, pages.at(2), 1).status, 0);
}

// The miss waits only briefly, so on a busy machine it may have to be repeated.
TEST_F(ManualProgress, AnotherThreadsMissGetsItsIdleMemoryWhileItPolls) {
  Manual cache;
  FakeCache other;
  other.before_register = [&](const auto&) { return cache.cards[0].live() == 0 ? 0 : -ENOMEM; };
  pinwatch_progress(cache);
  int status = -ENOMEM;
  for (int attempt = 0; status != 0 && attempt < 10; ++attempt) {
    cache.key(pages.at());
    std::thread miss([&] { status = Held(other, pages.at(2), 1).status; });
    EXPECT_TRUE(cache.comes_down_to(0));
    miss.join();
  }
  EXPECT_EQ(status, 0);
}

TEST_F(ManualProgress, ChunksAndBackgroundRequestsAreRegisteredByTheCaller) {
  Manual cache;
  const Chunks first(3);
  const Chunks second(3);
  EXPECT_EQ(Held(cache, first.at(), first.bytes()).pieces().size(), 3U);
  ASSERT_EQ(cache.start(second.at(), second.bytes()), 0);
  EXPECT_EQ(cache.live(), Counts{3});
  EXPECT_EQ(Held(cache).pieces().size(), 3U);
}

TEST_F(ManualProgress, AnIdleProgressMakesNoSystemCallAndGrantsAreRefused) {
  const long calls = count_system_calls([&](auto mark) {
    const Manual cache;
    cache.key(pages.at());
    mark();
    for (int round = 0; round < 100; ++round) pinwatch_progress(cache);
    mark();
  });
  EXPECT_EQ(calls, 0);
  pinwatch_pool* pool = nullptr;
  EXPECT_EQ(pinwatch_pool_open(Manual(), nullptr, &pool), -EOPNOTSUPP);
  EXPECT_EQ(pinwatch_progress(nullptr), -EINVAL);
  EXPECT_EQ(pinwatch_progress(FakeCache()), 0);
}

// The parameter says whether the cache gets the ring before that is enabled.
class RingForOneThread : public ManualProgress, public testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    ManualProgress::SetUp();
    SKIP_WITHOUT_IO_URING();
    if (!sys::kernel_is_at_least(6, 1)) GTEST_SKIP() << "needs Linux 6.1";
    io_uring_params wanted{};
    wanted.flags = IORING_SETUP_SINGLE_ISSUER | (GetParam() ? IORING_SETUP_R_DISABLED : 0);
    ring = Descriptor(sys::status(SYS_io_uring_setup, 2, &wanted));
    ASSERT_EQ(pinwatch_add_domain_io_uring(rig, ring.get()), 0);
    if (!GetParam()) return;
    ASSERT_EQ(sys::call(SYS_io_uring_register, ring.get(), IORING_REGISTER_ENABLE_RINGS, 0, 0), 0);
  }

  Descriptor ring;
  Rig rig{0};
};
INSTANTIATE_TEST_SUITE_P(ManualProgress, RingForOneThread, testing::Bool());

TEST_P(RingForOneThread, HasItUnasked) {
  const Chunks pool(3);
  EXPECT_EQ(Held(rig, pool.at(), pool.bytes()).pieces().size(), 3U);
  ASSERT_EQ(rig.start(pages.at(), pages.bytes()), 0);
  EXPECT_EQ(Held(rig).status, 0);
  munmap(pool.at(), pool.bytes());
  munmap(pages.at(), pages.bytes());
  EXPECT_TRUE(progress_until(rig, [&] { return rig.stats().regions == 0; }));
  EXPECT_EQ(rig.stats().failed_deregistrations, 0U);
}

TEST_P(RingForOneThread, GivesWayToThatThreadsMissInAnotherCache) {
  ASSERT_EQ(Held(rig, pages.at(), kPage).status, 0);
  FakeCache other;
  other.before_register = [&](const auto&) { return rig.stats().regions == 0 ? 0 : -ENOMEM; };
  EXPECT_EQ(Held(other, pages.at(2), 1).status, 0);
}

}  // namespace
}  // namespace pinwatch::test
