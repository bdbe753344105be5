// When the pool flushes, and what it counts. The device is simulated.
#include "tests/grants/rig.h"

namespace pinwatch::test {
namespace {

class GrantPool : public Rig {
 protected:
  void grant_and_revoke(int rounds, char* buffer, size_t bytes = 8) {
    for (int round = 0; round < rounds; ++round) {
      ASSERT_EQ(try_grant(request_for(buffer, bytes)), 0);
    }
  }
};

TEST_F(GrantPool, CapabilitiesChooseTheMethod) {
  for (const auto& [capabilities, method] :
       {std::pair(3U, PINWATCH_METHOD_WINDOW_2), std::pair(1U, PINWATCH_METHOD_WINDOW_1),
        std::pair(0U, PINWATCH_METHOD_REGISTRATION)}) {
    simulate({.capabilities = capabilities});
    open();
    EXPECT_EQ(grant(pages.at()).method, method);
    TearDown();
  }
  pool = nullptr;
  open_cache();
  options.method = PINWATCH_METHOD_WINDOW_1;
  EXPECT_EQ(pinwatch_pool_open(cache, &options, &pool), -EOPNOTSUPP);
}

TEST_F(GrantPool, AGrantThatIsTooLongForAWindowGetsARegistration) {
  constexpr size_t kLongest = 2048 * kMiB;
  const Pages vast(kLongest / kPage + 1, kAnonymous | MAP_NORESERVE);
  simulate();
  open();
  const pinwatch_granted window = grant(vast.at(), kLongest);
  const pinwatch_granted longer = grant(vast.at(), kLongest + 1);
  EXPECT_EQ(window.method, PINWATCH_METHOD_WINDOW_2);
  EXPECT_EQ(longer.method, PINWATCH_METHOD_REGISTRATION);
  EXPECT_TRUE(works(vast.at(), longer.rkey));
  for (const uint64_t id : {window.id, longer.id}) EXPECT_EQ(pinwatch_revoke(pool, id), 0);
}

TEST_F(GrantPool, CountsEachList) {
  simulate({.max_binds = 2});
  open();
  const pinwatch_granted held = grant(pages.at(0));
  grant_and_revoke(2, pages.at(0));
  grant_and_revoke(1, pages.at(2), 3 * kPage);
  const auto lists = [&] {
    const pinwatch_pool_counters now = counts();
    return std::array{now.active, now.dirty, now.spent, now.clean, now.parked, now.unused_bytes};
  };
  using Lists = std::array<uint64_t, 6>;
  EXPECT_EQ(lists(), (Lists{1, 3, 0, 0, 0, 3 * kPage}));
  fence_by_completion(PINWATCH_ALL_GRANTS);
  EXPECT_EQ(lists(), (Lists{1, 0, 0, 3, 0, 0}));
  grant_and_revoke(2, pages.at(0));
  EXPECT_EQ(pinwatch_revoke(pool, held.id), 0);
  EXPECT_EQ(lists(), (Lists{0, 1, 2, 1, 0, kPage}));
  fence_by_completion(PINWATCH_ALL_GRANTS);
  EXPECT_EQ(lists(), (Lists{0, 0, 0, 2, 2, 0}));
  EXPECT_EQ(counts().fences, 2U);
}

TEST_F(GrantPool, AtAFifthOfThePoolTheNextGrantsChainFlushes) {
  simulate();
  options.max_grants = 50;
  options.max_requests = 8;
  open();
  std::vector<pinwatch_granted> grants(10);
  for (pinwatch_granted& granted : grants) granted = grant(pages.at());
  for (size_t index = 0; index < 9; ++index) pinwatch_revoke(pool, grants[index].id);
  EXPECT_EQ(grant(pages.at()).chain.count, 1U);
  pinwatch_revoke(pool, grants[9].id);
  const uint64_t count = grant(pages.at()).chain.count;
  if (counts().windows_closed != 0) GTEST_SKIP() << "held up for so long that the worker flushed";
  EXPECT_EQ(count, 8U);
  EXPECT_EQ(counts().dirty, 3U);
}

TEST_F(GrantPool, WithNoNextGrantTheWorkerDoes) {
  simulate();
  options.max_grants = 50;
  options.idle_ms = UINT32_MAX;
  open();
  grant_and_revoke(9, pages.at());
  sys::sleep_for(300 * sys::kMillisecond);
  EXPECT_EQ(counts().dirty, 9U);
  grant_and_revoke(1, pages.at());
  EXPECT_TRUE(eventually([&] { return counts().dirty == 0; }));
  EXPECT_EQ(counts().fences, 1U);
}

TEST_F(GrantPool, FlushesAtAQuarterOfThePinnedLimit) {
  simulate();
  cache_options.max_pinned_bytes = 16 * kPage;
  options.idle_ms = UINT32_MAX;
  open();
  grant_and_revoke(5, pages.at(0), 3 * kPage);
  sys::sleep_for(300 * sys::kMillisecond);
  EXPECT_EQ(counts().unused_bytes, 3 * kPage);
  grant_and_revoke(1, pages.at(4));
  EXPECT_TRUE(eventually([&] { return counts().unused_bytes == 0; }));
}

TEST_F(GrantPool, FlushesWhenIdleForTenSeconds) {
  simulate();
  open();
  const pinwatch_granted granted = grant(pages.at());
  const sys::Nanos began = sys::now();
  pinwatch_revoke(pool, granted.id);
  EXPECT_TRUE(eventually([&] {
    sys::sleep_for(20 * sys::kMillisecond);
    return state_of(granted) == PINWATCH_FENCED;
  }));
  EXPECT_GE(sys::now() - began, 10 * sys::kSecond);
  EXPECT_TRUE(is_refused(pages.at(), granted.rkey));
}

TEST_F(GrantPool, AtTheMemlockLimitRevokedGrantsMakeRoom) {
  simulate().memlock = 4 * kPage;
  cache_options.odp = PINWATCH_ODP_OFF;
  options.idle_ms = UINT32_MAX;
  open();
  grant_and_revoke(1, pages.at(0), 3 * kPage);
  EXPECT_TRUE(works(pages.at(4), grant(pages.at(4), 3 * kPage).rkey));
}

TEST_F(GrantPool, ABlockingFenceWaitsForTheBindToComplete) {
  simulate();
  static bool polls = false;
  options.patience_ms = 50;
  options.progress_argument = this;
  options.progress = [](void* self) {
    if (polls) static_cast<decltype(this)>(self)->drain();
  };
  open();
  const pinwatch_grant_request request = request_for(pages.at());
  pinwatch_granted granted;
  ASSERT_EQ(pinwatch_grant(pool, &request, &granted), 0);
  post(granted.chain);
  ASSERT_EQ(pinwatch_revoke(pool, granted.id), 0);
  pinwatch_chain chain;
  EXPECT_EQ(pinwatch_begin_fence(pool, fabric->pair(), granted.id, &chain), -EAGAIN);
  EXPECT_EQ(pinwatch_fence_grant(pool, granted.id), -ETIMEDOUT);
  polls = true;
  EXPECT_EQ(pinwatch_fence_grant(pool, granted.id), 0);
  EXPECT_TRUE(is_refused(pages.at(), granted.rkey));
}

TEST_F(GrantPool, ThreadsGrantUnmapAndFenceAtOnce) {
  simulate({.depth = SIZE_MAX});
  options.max_grants = 64;
  options.patience_ms = 30000;
  options.progress_argument = this;
  options.progress = [](void* self) {
    auto& rig = *static_cast<decltype(this)>(self);
    for (ibv_wc completion{}; rig.fabric->poll(completion);) {
      EXPECT_EQ(pinwatch_completed(rig.pool, &completion), 1);
    }
  };
  open();
  const auto work = [&] {
    for (int round = 0; round < 600; ++round) {
      const Pages own(1);
      const pinwatch_grant_request request = request_for(own.at());
      pinwatch_granted granted;
      const int error = pinwatch_grant(pool, &request, &granted);
      ibv_send_wr* refused = nullptr;
      if (error == 0) fabric->post(granted.chain.first, &refused);
      if (round % 2 == 0 || error != 0) options.progress(this);
      if (error == -ENOSPC) continue;
      ASSERT_EQ(error, 0);
      if (round % 3 == 0 && !kSanitized) continue;  // the unmap revokes it
      ASSERT_EQ(pinwatch_revoke(pool, granted.id), 0);
      ASSERT_EQ(round % 5 == 0 ? pinwatch_fence_grant(pool, granted.id) : 0, 0);
    }
  };
  { const std::array threads{std::jthread(work), std::jthread(work), std::jthread(work)}; }
  EXPECT_EQ(pinwatch_fence_grant(pool, PINWATCH_ALL_GRANTS), 0);
  const pinwatch_pool_counters end = counts();
  EXPECT_EQ(end.active + end.dirty + end.spent + end.unused_bytes + end.failures, 0U);
  EXPECT_EQ(end.grants, end.revokes);
}

}  // namespace
}  // namespace pinwatch::test
