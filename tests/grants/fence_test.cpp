// A key that was taken back no longer works, however its grant ended.
#include "tests/grants/rig.h"

namespace pinwatch::test {
namespace {

class Grants : public Everywhere {
 protected:
  // Runs `then` on a key that worked and has been fenced, once for each way to fence.
  template <class Then>
  void after_each_kind_of_fence(Then then) {
    open();
    for (const bool blocking : {true, false}) {
      if (!blocking && !has_windows()) return;
      const pinwatch_granted old = grant(pages.at() + 100);
      EXPECT_EQ(old.method, GetParam().method);
      ASSERT_TRUE(works(pages.at() + 100, old.rkey));
      ASSERT_EQ(pinwatch_revoke(pool, old.id), 0);
      EXPECT_EQ(state_of(old), PINWATCH_REVOKED);
      if (blocking) {
        ASSERT_EQ(pinwatch_fence_grant(pool, old.id), 0);
      } else {
        fence_by_completion(old.id);
      }
      EXPECT_EQ(state_of(old), PINWATCH_FENCED);
      then(old.rkey);
      EXPECT_TRUE(is_refused(pages.at() + 100, old.rkey));
      reconnect();
    }
  }
};

TEST_P(Grants, AnOldKeyFailsWhenThePagesAreNoLongerPinned) {
  after_each_kind_of_fence([&](uint32_t) {
    EXPECT_EQ(pinwatch_flush(cache), 0);
    EXPECT_EQ(fabric->pinned_bytes(), 0U);
  });
}

TEST_P(Grants, AnOldKeyFailsWhenThePagesAreGrantedAgain) {
  after_each_kind_of_fence([&](uint32_t old) {
    const pinwatch_granted again = grant(pages.at() + 100);
    EXPECT_NE(again.rkey, old);
    EXPECT_TRUE(works(pages.at() + 100, again.rkey));
  });
}

TEST_P(Grants, AnOldKeyFailsWhenThePagesAreStillCached) {
  after_each_kind_of_fence([&](uint32_t) {
    if (!has_windows()) Lease(cache, pages.at(), 1).release();
    EXPECT_GE(fabric->pinned_bytes(), kPage);
    EXPECT_EQ(stats_of(cache).idle_pinned_bytes, kPage);
  });
}

TEST_P(Grants, RevokingOneOfTwoInAPageLeavesTheOther) {
  open();
  const pinwatch_granted first = grant(pages.at());
  const pinwatch_granted second = grant(pages.at() + 8);
  ASSERT_TRUE(works(pages.at(), first.rkey));
  ASSERT_EQ(pinwatch_revoke(pool, first.id), 0);
  ASSERT_EQ(pinwatch_fence_grant(pool, PINWATCH_ALL_GRANTS), 0);
  ASSERT_EQ(pinwatch_flush(cache), 0);
  EXPECT_TRUE(works(pages.at() + 8, second.rkey));
  EXPECT_TRUE(is_refused(pages.at(), first.rkey));
}

TEST_P(Grants, GiveOnlyTheRightsThatWereAskedFor) {
  open();
  grant(pages.at());
  pinwatch_grant_request request = request_for(pages.at());
  request.access = PINWATCH_REMOTE_READ;
  EXPECT_TRUE(is_refused(pages.at(), grant(request).rkey));
}

TEST_P(Grants, UnmappingRevokesThoseOnThatMemoryAndNoOthers) {
  open();
  Lease(cache, pages.at(), pages.bytes(), PINWATCH_LOCAL_WRITE | PINWATCH_WINDOW_BIND).release();
  pinwatch_grant_request request = request_for(pages.at(1), 2 * kPage);
  request.cookie = 7;
  const pinwatch_granted lost = grant(request);
  const pinwatch_granted kept = grant(pages.at(0));
  ASSERT_TRUE(works(pages.at(1), lost.rkey));
  EXPECT_EQ(mmap(pages.at(), kPage, PROT_READ, MAP_PRIVATE | MAP_FIXED, -1, 0), MAP_FAILED);
  munmap(pages.at(2), kPage);
  const pinwatch_pool_event event = next_event();
  EXPECT_EQ(std::tuple(event.type, event.end, event.id, event.cookie, event.address, event.length),
            std::tuple(PINWATCH_GRANT_FENCED, PINWATCH_END_UNMAPPED, lost.id, 7U,
                       static_cast<void*>(pages.at(1)), 2 * kPage));
  EXPECT_FALSE(has_event());
  EXPECT_EQ(pinwatch_revoke(pool, lost.id), -EALREADY);
  EXPECT_TRUE(works(pages.at(0), kept.rkey));
  EXPECT_TRUE(is_refused(pages.at(1), lost.rkey));
}

TEST_P(Grants, ARawUnmapRevokesToo) {
  SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
  open();
  const pinwatch_granted lost = grant(pages.at());
  ASSERT_TRUE(works(pages.at(), lost.rkey));
  raw_munmap(pages.at(), kPage);
  map_again(pages.at(), kPage);
  ASSERT_EQ(pinwatch_fence_grant(pool, PINWATCH_ALL_GRANTS), 0);
  EXPECT_TRUE(is_refused(pages.at(), lost.rkey));
}

TEST_P(Grants, FreeingANeighbourRevokesNothing) {
  open();
  std::vector<char> block(8);
  void* neighbour = std::malloc(8);
  const pinwatch_granted granted = grant(block.data());
  std::free(neighbour);
  EXPECT_EQ(state_of(granted), PINWATCH_ACTIVE);
  EXPECT_TRUE(works(block.data(), granted.rkey));
  EXPECT_EQ(pinwatch_revoke(pool, granted.id), 0);
}

TEST_P(Grants, NoByteChangesOnceAKilledOwnersSliceIsReportedFree) {
  open();
  const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
  char* const slice = shared.at();
  const pid_t client = fork();
  if (client == 0) _exit(pause());
  ASSERT_EQ(pinwatch_add_owner(pool, 1, client), 0);
  ASSERT_EQ(pinwatch_add_owner(pool, 2, getpid()), 0);
  pinwatch_grant_request request = request_for(slice);
  request.owner = 1;
  request.cookie = 11;
  const pinwatch_granted killed_owners = grant(request);
  pinwatch_grant_request next_door = request_for(slice + 8);
  next_door.owner = 2;
  const pinwatch_granted kept = grant(next_door);

  std::atomic<int> arrived{0};
  std::atomic<bool> give_up{false};
  ibv_wc_status status = IBV_WC_SUCCESS;
  std::jthread peer([&] {
    while (!give_up && (status = fabric->peer_writes(slice, killed_owners.rkey, "scribble")) == 0) {
      if (++arrived % 16 == 0) std::this_thread::yield();
    }
  });
  EXPECT_TRUE(eventually([&] { return arrived > 100; }));
  EXPECT_FALSE(has_event());
  kill(client, SIGKILL);
  const bool told = has_event(30000);
  std::memset(slice, 0, 8);
  give_up = !told;
  peer.join();
  EXPECT_EQ(status, IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(std::string(slice, 8), std::string(8, '\0'));
  const pinwatch_pool_event first = next_event();
  EXPECT_EQ(std::pair(first.cookie, first.end),
            std::pair(uint64_t{11}, uint32_t{PINWATCH_END_OWNER}));
  const pinwatch_pool_event second = next_event();
  EXPECT_EQ(std::pair(second.type, second.owner),
            std::pair(uint32_t{PINWATCH_OWNER_GONE}, uint64_t{1}));
  EXPECT_EQ(try_grant(request), -ESRCH);
  EXPECT_EQ(state_of(kept), PINWATCH_ACTIVE);
  waitpid(client, nullptr, 0);
}

ON_EVERY_DEVICE(Grants, PINWATCH_METHOD_WINDOW_2, PINWATCH_METHOD_WINDOW_1,
                PINWATCH_METHOD_REGISTRATION);

class ByDefault : public Everywhere {};

TEST_P(ByDefault, APeersSendWithInvalidateEndsAGrantAndKeepsItsWindow) {
  open();
  const pinwatch_granted granted = grant(pages.at());
  EXPECT_EQ(granted.method, PINWATCH_METHOD_WINDOW_2);
  ASSERT_TRUE(works(pages.at(), granted.rkey));
  fabric->peer_sends_invalidate(granted.rkey);
  EXPECT_EQ(next_completion(), 0);
  EXPECT_NE(state_of(granted), PINWATCH_ACTIVE) << "flags " << last_completion.wc_flags;
  EXPECT_EQ(pinwatch_revoke(pool, granted.id), -EALREADY);
  EXPECT_EQ(pinwatch_fence_grant(pool, granted.id), 0);
  EXPECT_EQ(pinwatch_peer_invalidated(pool, granted.rkey), -ENOENT);
  const pinwatch_granted next = grant(pages.at());
  EXPECT_EQ(next.rkey, ibv_inc_rkey(granted.rkey));
  EXPECT_TRUE(works(pages.at(), next.rkey));
  EXPECT_TRUE(is_refused(pages.at(), granted.rkey));
}

ibv_wc_status read_into(Fabric& fabric, char* place, const pinwatch_granted& sink) {
  ibv_sge piece{address_of(place), 8, sink.lkey};
  ibv_send_wr read{};
  read.sg_list = &piece;
  read.num_sge = 1;
  read.opcode = static_cast<ibv_wr_opcode>(sink.read_opcode);
  read.send_flags = IBV_SEND_SIGNALED;
  fabric.peer_offers("the data", read);
  ibv_send_wr* refused = nullptr;
  ibv_wc completion{};
  must(fabric.post(&read, &refused) == 0 && eventually([&] { return fabric.poll(completion); }),
       "the READ");
  EXPECT_STREQ(place, "the data");
  return completion.status;
}

pinwatch_grant_request as_sink(pinwatch_grant_request request) {
  request.access = 0;
  request.flags = PINWATCH_GRANT_READ_SINK;
  return request;
}

TEST_P(ByDefault, AReceiveOnAnotherQueuePairEndsNothing) {
  open();
  const pinwatch_granted granted = grant(pages.at());
  ibv_wc received{};
  received.opcode = IBV_WC_RECV;
  received.wc_flags = IBV_WC_IP_CSUM_OK;
  received.invalidated_rkey = granted.rkey;
  received.qp_num = fabric->pair()->qp_num + 1;
  EXPECT_EQ(pinwatch_completed(pool, &received), 0);
  EXPECT_EQ(state_of(granted), PINWATCH_ACTIVE);
}

TEST_P(ByDefault, ASinkHasNoRemoteRights) {
  open();
  const pinwatch_granted sink = grant(as_sink(request_for(pages.at())));
  EXPECT_EQ(std::pair(sink.method, sink.rkey), std::pair(uint32_t{PINWATCH_METHOD_LOCAL}, 0U));
  EXPECT_EQ(read_into(*fabric, pages.at(), sink), IBV_WC_SUCCESS);
  EXPECT_TRUE(is_refused(pages.at(), sink.lkey));
  EXPECT_EQ(pinwatch_revoke(pool, sink.id), 0);
  EXPECT_EQ(state_of(sink), PINWATCH_FENCED);
}

TEST_P(ByDefault, AnOwnerLastsUntilItsSinksAreRevoked) {
  open();
  ASSERT_EQ(pinwatch_add_owner(pool, 1, 0), 0);
  pinwatch_grant_request request = as_sink(request_for(pages.at()));
  request.owner = 1;
  const pinwatch_granted sink = grant(request);
  ASSERT_EQ(pinwatch_end_owner(pool, 1), 0);
  EXPECT_FALSE(has_event(50));
  EXPECT_EQ(pinwatch_revoke(pool, sink.id), 0);
  EXPECT_EQ(next_event().type, PINWATCH_OWNER_GONE);
}

ON_EVERY_DEVICE(ByDefault, PINWATCH_METHOD_BEST);

using OnlySimulated = Rig;

TEST_F(OnlySimulated, OnIwarpASinksKeyEndsWithItsRead) {
  simulate({.capabilities = PINWATCH_DEVICE_REMOTE_SINK | PINWATCH_DEVICE_WINDOW_2});
  open();
  const pinwatch_granted sink = grant(as_sink(request_for(pages.at())));
  EXPECT_EQ(sink.read_opcode, IBV_WR_RDMA_READ);
  EXPECT_EQ(read_into(*fabric, pages.at(), sink), IBV_WC_SUCCESS);
  EXPECT_TRUE(works(pages.at(), sink.rkey));
  EXPECT_EQ(pinwatch_revoke(pool, sink.id), 0);
  EXPECT_TRUE(is_refused(pages.at(), sink.rkey));
}

TEST_F(OnlySimulated, ReadWithInvalidateEndsItEvenSooner) {
  simulate({.capabilities = PINWATCH_DEVICE_REMOTE_SINK, .read_with_invalidate = true});
  open();
  const pinwatch_granted sink = grant(as_sink(request_for(pages.at())));
  EXPECT_EQ(read_into(*fabric, pages.at(), sink), IBV_WC_SUCCESS);
  EXPECT_TRUE(is_refused(pages.at(), sink.rkey));
  EXPECT_EQ(pinwatch_revoke(pool, sink.id), 0);
}

TEST_F(OnlySimulated, AKeyReachesItsOwnBytesOnly) {
  simulate();
  open();
  for (const int miss : {-1, 1}) {
    const pinwatch_granted granted = grant(pages.at() + 100);
    EXPECT_TRUE(works(pages.at() + 100, granted.rkey));
    EXPECT_TRUE(is_refused(pages.at() + 100 + miss, granted.rkey));
    reconnect();
  }
}

TEST_F(OnlySimulated, PagesStayPinnedUntilTheSync) {
  StrictDevice& device = simulate();
  open();
  const pinwatch_granted granted = grant(pages.at());
  device.fails_syncs = true;
  ASSERT_EQ(pinwatch_revoke(pool, granted.id), 0);
  fence_by_completion(granted.id);
  EXPECT_EQ(pinwatch_fence_grant(pool, granted.id), -EIO);
  EXPECT_EQ(pinwatch_flush(cache), 0);
  EXPECT_TRUE(works(pages.at(), granted.rkey));
  EXPECT_EQ(state_of(granted), PINWATCH_REVOKED);
  EXPECT_EQ(device.pinned_bytes(), kPage);
  device.fails_syncs = false;
  EXPECT_EQ(pinwatch_fence_grant(pool, granted.id), 0);
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_EQ(device.pinned_bytes(), 0U);
  EXPECT_TRUE(is_refused(pages.at(), granted.rkey));
}

}  // namespace
}  // namespace pinwatch::test
