// Each failure gets a clear error. The fabric's destructor checks that no pin or window leaks.
#include "tests/grants/rig.h"
#include "tests/support/held_up_unmap.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class GrantErrors : public Everywhere {
 protected:
  void expect_nothing_left() {
    EXPECT_EQ(pinwatch_fence_grant(pool, PINWATCH_ALL_GRANTS), 0);
    EXPECT_EQ(pinwatch_flush(cache), 0);
    EXPECT_EQ(fabric->pinned_bytes(), 0U);
    const pinwatch_pool_counters end = counts();
    EXPECT_EQ(end.windows_opened - end.windows_closed, end.clean + end.parked);
  }
};

TEST_P(GrantErrors, ADoubleRevoke) {
  open();
  const pinwatch_granted granted = grant(pages.at());
  EXPECT_EQ(pinwatch_fence_grant(pool, granted.id), -EBUSY);
  EXPECT_EQ(pinwatch_pool_close(pool), -EBUSY);
  EXPECT_EQ(pinwatch_revoke(pool, granted.id), 0);
  EXPECT_EQ(pinwatch_revoke(pool, granted.id), -EALREADY);
  expect_nothing_left();
  const pinwatch_granted next = grant(pages.at());
  EXPECT_EQ(pinwatch_revoke(pool, granted.id), -EALREADY);
  EXPECT_EQ(pinwatch_revoke(pool, next.id + 1), -ENOENT);
  EXPECT_EQ(pinwatch_revoke(pool, 0), -ENOENT);
  EXPECT_TRUE(works(pages.at(), next.rkey));
}

// That unmap would be taken for one of the grant's memory.
TEST_P(GrantErrors, MemoryThatCannotBeWatchedJustNowGetsNoKey) {
  if ((pinwatch_features() & kBothSources) != kBothSources) {
    GTEST_SKIP() << "needs the hooks and userfaultfd";
  }
  open();
  HeldUpUnmap earlier(pages.at(), pages.bytes());
  map_again(pages.at(), pages.bytes());
  EXPECT_EQ(try_grant(request_for(pages.at())), -EAGAIN);
  earlier.end();
  EXPECT_EQ(try_grant(request_for(pages.at())), 0);
  expect_nothing_left();
}

// Another process may truncate the memory once its grant is revoked, although that is not fenced.
TEST_P(GrantErrors, ARevokedGrantLendsItsSharedMemoryToNoOther) {
  cache_options.odp = PINWATCH_ODP_OFF;
  open();
  const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
  ASSERT_EQ(pinwatch_revoke(pool, grant(shared.at()).id), 0);
  ASSERT_EQ(pinwatch_revoke(pool, grant(shared.at()).id), 0);
  EXPECT_EQ(stats_of(cache).hits != 0,
            has_windows() && (pinwatch_features() & PINWATCH_HAS_MODULE) != 0);
  expect_nothing_left();
}

TEST_P(GrantErrors, AnExhaustedPool) {
  options.max_grants = 3;
  open();
  const std::array grants{grant(pages.at(0)), grant(pages.at(1)), grant(pages.at(2))};
  EXPECT_EQ(try_grant(request_for(pages.at(3))), -ENOSPC);
  EXPECT_EQ(pinwatch_revoke(pool, grants[0].id), 0);
  EXPECT_EQ(try_grant(request_for(pages.at(3))), 0);
  EXPECT_EQ(pinwatch_revoke(pool, grants[1].id), 0);
  EXPECT_EQ(pinwatch_revoke(pool, grants[2].id), 0);
  expect_nothing_left();
}

TEST_P(GrantErrors, ADeadQueuePair) {
  open();
  pinwatch_grant_request request = request_for(pages.at());
  const pinwatch_granted before = grant(request);
  ASSERT_TRUE(is_refused(pages.at(), before.rkey ^ 0x80));  // which kills it, unknown to its struct
  if (GetParam().real) fabric->break_pair();
  if (!GetParam().real && has_windows()) {
    EXPECT_EQ(try_grant(request), -EALREADY);  // its bind is flushed, so it is revoked for us
    EXPECT_EQ(pinwatch_revoke(pool, before.id), -EALREADY);
  }
  if (GetParam().real || has_windows()) {
    EXPECT_EQ(try_grant(request), -ENOTCONN);
    pinwatch_chain chain;
    EXPECT_EQ(pinwatch_begin_fence(pool, fabric->pair(), PINWATCH_ALL_GRANTS, &chain), -ENOTCONN);
  }
  reconnect();
  EXPECT_EQ(state_of(before), PINWATCH_FENCED);
  expect_nothing_left();
  EXPECT_TRUE(works(pages.at(), grant(pages.at()).rkey));
  EXPECT_TRUE(is_refused(pages.at(), before.rkey));
}

TEST_P(GrantErrors, UnmappedMemory) {
  open();
  munmap(pages.at(1), kPage);
  EXPECT_EQ(try_grant(request_for(pages.at(), 2 * kPage)), -EFAULT);
  expect_nothing_left();
}

ON_EVERY_DEVICE(GrantErrors, PINWATCH_METHOD_WINDOW_2, PINWATCH_METHOD_WINDOW_1,
                PINWATCH_METHOD_REGISTRATION);

class ChainErrors : public GrantErrors {};

TEST_P(ChainErrors, AFailedBind) {
  open();
  const pinwatch_granted before = grant(pages.at(0));
  pinwatch_grant_request request = request_for(pages.at(1));
  request.cookie = 5;
  pinwatch_granted granted;
  ASSERT_EQ(pinwatch_grant(pool, &request, &granted), 0);
  granted.chain.last->bind_mw.bind_info.length = kMiB;  // beyond its region
  post(granted.chain);
  EXPECT_EQ(next_completion(), -EIO);
  EXPECT_NE(last_completion.status, IBV_WC_SUCCESS);
  EXPECT_EQ(next_event().end, PINWATCH_END_FAILED);
  EXPECT_NE(state_of(before), PINWATCH_ACTIVE);
  EXPECT_EQ(try_grant(request), -ENOTCONN);
  expect_nothing_left();
}

TEST_P(ChainErrors, AChainThatIsNeverPosted) {
  open();
  const pinwatch_grant_request request = request_for(pages.at());
  pinwatch_granted granted;
  ASSERT_EQ(pinwatch_grant(pool, &request, &granted), 0);
  EXPECT_EQ(pinwatch_refused(pool, granted.chain.first), 1);
  EXPECT_EQ(state_of(granted), PINWATCH_FENCED);
  expect_nothing_left();
  EXPECT_TRUE(works(pages.at(), grant(request).rkey));
  EXPECT_EQ(counts().windows_opened, 1U);
}

TEST_P(ChainErrors, AChainThatIsPostedInPart) {
  options.idle_ms = UINT32_MAX;
  open();
  const std::array grants{grant(pages.at()), grant(pages.at())};
  for (const pinwatch_granted& granted : grants) pinwatch_revoke(pool, granted.id);
  pinwatch_chain chain;
  ASSERT_EQ(pinwatch_begin_fence(pool, fabric->pair(), PINWATCH_ALL_GRANTS, &chain), 2);
  chain.first->next = nullptr;
  post({chain.first, chain.first, 0});
  EXPECT_EQ(pinwatch_refused(pool, chain.last), 1);
  EXPECT_EQ(counts().dirty, 2U);
  ASSERT_EQ(pinwatch_begin_fence(pool, fabric->pair(), PINWATCH_ALL_GRANTS, &chain), 2);
  EXPECT_EQ(chain.count, 1U);
  post(chain);
  ASSERT_TRUE(drain());
  EXPECT_EQ(counts().clean, 2U);
  EXPECT_TRUE(is_refused(pages.at(), grants[0].rkey));
}

ON_EVERY_DEVICE(ChainErrors, PINWATCH_METHOD_WINDOW_2);

using DeviceErrors = Rig;

TEST_F(DeviceErrors, AFullSendQueueRefusesAType1Bind) {
  simulate({.capabilities = PINWATCH_DEVICE_WINDOW_1, .depth = 0});
  open();
  EXPECT_EQ(try_grant(request_for(pages.at())), -ENOMEM);
  EXPECT_EQ(counts().active, 0U);
  EXPECT_EQ(stats_of(cache).idle_pinned_bytes, kPage);
}

TEST_F(DeviceErrors, AGrantThatFailsAfterItsMemoryHasGoneLeavesThePoolWhole) {
  SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
  StrictDevice& device = simulate();
  open();
  device.before_open_window = [&] {
    map(pages.at(), kPage, kAnonymous | MAP_FIXED);
    return EIO;
  };
  EXPECT_EQ(try_grant(request_for(pages.at())), -EIO);
  device.before_open_window = [] { return 0; };
  const pinwatch_granted later = grant(pages.at());
  pinwatch_chain chain{};
  EXPECT_EQ(pinwatch_begin_fence(pool, fabric->pair(), PINWATCH_ALL_GRANTS, &chain), 0);
  EXPECT_TRUE(works(pages.at(), later.rkey));
  EXPECT_EQ(pinwatch_revoke(pool, later.id), 0);
}

// The second child has a copy of the first's pidfd, so closing ours does not end its events.
TEST_F(DeviceErrors, AKilledOwnerThatWasEndedDoesNotEndTheNextOfItsName) {
  simulate();
  open();
  const auto start_child = [] {
    const pid_t child = fork();
    if (child == 0) _exit(pause());
    return child;
  };
  const pid_t first = start_child();
  EXPECT_EQ(pinwatch_add_owner(pool, 1, first), 0);
  const pid_t second = start_child();
  EXPECT_EQ(pinwatch_end_owner(pool, 1), 0);
  EXPECT_EQ(pinwatch_add_owner(pool, 1, second), 0);
  EXPECT_EQ(next_event().type, PINWATCH_OWNER_GONE);
  for (const pid_t child : {first, second}) {
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    EXPECT_EQ(has_event(child == first ? 200 : 30000), child == second);
  }
}

TEST_F(DeviceErrors, AnOwnerIsNotReportedWhileItsKeysCannotBeTakenAway) {
  StrictDevice& device = simulate();
  open();
  for (std::atomic<bool>* fault : {&device.fails_closes, &device.fails_deregistrations}) {
    ASSERT_EQ(pinwatch_add_owner(pool, 1, 0), 0);
    pinwatch_grant_request request = request_for(pages.at());
    request.owner = 1;
    if (fault == &device.fails_deregistrations) request.qp = nullptr;
    const pinwatch_granted granted = grant(request);
    *fault = true;
    ASSERT_EQ(pinwatch_end_owner(pool, 1), 0);
    EXPECT_EQ(pinwatch_fence_grant(pool, granted.id), -EIO);
    EXPECT_EQ(pinwatch_pool_close(pool), -EIO);
    EXPECT_FALSE(has_event(250));
    *fault = false;
    EXPECT_EQ(next_event().type, PINWATCH_OWNER_GONE);
    EXPECT_TRUE(is_refused(pages.at(), granted.rkey));
    reconnect();
  }
}

TEST_F(DeviceErrors, BadInputIsRefused) {
  simulate();
  open();
  const auto with = [&](auto change) {
    pinwatch_grant_request request = request_for(pages.at());
    change(request);
    return try_grant(request);
  };
  EXPECT_EQ(with([](auto& request) { request.length = 0; }), -EINVAL);
  EXPECT_EQ(with([](auto& request) { request.length = SIZE_MAX; }), -EINVAL);
  EXPECT_EQ(with([](auto& request) { request.access = 0; }), -EINVAL);
  EXPECT_EQ(with([](auto& request) { request.access |= PINWATCH_LOCAL_WRITE; }), -EINVAL);
  EXPECT_EQ(with([](auto& request) { request.flags = PINWATCH_GRANT_READ_SINK; }), -EINVAL);
  EXPECT_EQ(with([](auto& request) { request.flags = 4; }), -EINVAL);
  EXPECT_EQ(with([](auto& request) { request.size = 8; }), -EINVAL);
  EXPECT_EQ(with([](auto& request) { request.owner = 9; }), -ESRCH);
  pinwatch_granted granted;
  EXPECT_EQ(pinwatch_grant(pool, nullptr, &granted), -EINVAL);
  EXPECT_EQ(pinwatch_revoke(nullptr, 1), -EINVAL);
  EXPECT_EQ(pinwatch_revoke(pool, PINWATCH_ALL_GRANTS), -ENOENT);
  EXPECT_EQ(pinwatch_add_owner(pool, 0, 0), -EINVAL);
  EXPECT_EQ(pinwatch_add_owner(pool, 1, INT_MAX), -ESRCH);
  EXPECT_EQ(pinwatch_add_owner(pool, 1, 0), 0);
  EXPECT_EQ(pinwatch_add_owner(pool, 1, 0), -EEXIST);
  EXPECT_EQ(pinwatch_end_owner(pool, 2), -ESRCH);
  EXPECT_EQ(pinwatch_cache_close(cache), -EBUSY);
  pinwatch_pool* other = nullptr;
  options.wr_id_tag = 1 << 16;
  EXPECT_EQ(pinwatch_pool_open(cache, &options, &other), -EINVAL);
  EXPECT_EQ(counts().grants, 0U);
}

TEST_F(DeviceErrors, AChildCannotUseItsParentsPool) {
  simulate();
  open();
  const pinwatch_granted granted = grant(pages.at());
  in_child([&] {
    EXPECT_EQ(pinwatch_revoke(pool, granted.id), -ESTALE);
    EXPECT_EQ(pinwatch_pool_close(pool), 0);
  });
  EXPECT_EQ(state_of(granted), PINWATCH_ACTIVE);
}

}  // namespace
}  // namespace pinwatch::test
