// Registrations with remote rights that are made again and again, by a plain libibverbs program
// under the preload. It is built twice: for the strict simulated device, and for Soft-RoCE.
#include <poll.h>

#include <set>

#include "tests/adapters/windows_fixture.h"

namespace pinwatch::test {
namespace {

TEST_F(Windows, ABufferIsPinnedOnceAndEachKeyIsFreshAndEndsWithItsRegistration) {
  on_a_device([&] {
    const size_t before = kernel_registrations();
    std::set<uint32_t> keys;
    uint32_t ended = 0;
    // That is more than one window has keys for.
    for (int message = 1; message <= 300; ++message) {
      Region region = reg(pages->at() + 100, 2 * kPage, kWrite);
      EXPECT_TRUE(keys.insert(region->rkey).second);
      if (message > 3 && message % 64 > 1) continue;
      ASSERT_EQ(peer->write(pages->at(1), region->rkey, std::to_string(message)), IBV_WC_SUCCESS);
      EXPECT_EQ(pages->at(1), std::to_string(message));
      if (ended != 0) {
        EXPECT_EQ(peer->write(pages->at(1), ended, "late"), IBV_WC_REM_ACCESS_ERR);
      }
      ended = region->rkey;
      region.reset();
      EXPECT_EQ(peer->write(pages->at(1), ended, "late"), IBV_WC_REM_ACCESS_ERR);
    }
    EXPECT_EQ(kernel_registrations() - before, 3U)
        << "the first, the trial's, and the one that stays";
  });
}

TEST_F(Windows, AKeyHasExactlyTheRightsThatWereAskedFor) {
  on_a_device([&] {
    warm(pages->at(), kPage);
    const size_t before = kernel_registrations();
    for (const unsigned access : {kRead, kWrite, kAtomic, kRead | kWrite | kAtomic, kRead}) {
      const Region region = reg(pages->at(), kPage, access);
      const auto has = [&](unsigned rights) { return (access & rights) == rights; };
      std::memcpy(pages->at(), "A\0\0\0\0\0\0", 8);
      EXPECT_EQ(peer->read(pages->at(), region->rkey, 1), has(kRead) ? "A" : "");
      EXPECT_EQ(peer->add_one(pages->at(), region->rkey) == IBV_WC_SUCCESS, has(kAtomic));
      EXPECT_EQ(*pages->at(), has(kAtomic) ? 'B' : 'A');
      EXPECT_EQ(peer->write(pages->at(), region->rkey, "w") == IBV_WC_SUCCESS, has(kWrite));
      EXPECT_EQ(*pages->at() == 'w', has(kWrite));
    }
    EXPECT_EQ(kernel_registrations(), before);
    EXPECT_EQ(ibv_reg_mr(domain, pages->at(), kPage, int{IBV_ACCESS_REMOTE_WRITE}), nullptr);
    EXPECT_EQ(errno, EINVAL);
  });
}

TEST_F(Windows, TheRegionUnderAWindowCannotBeReachedByItsOwnKey) {
  on_a_device([&] {
    warm(pages->at(), kPage);
    const Region region = reg(pages->at(), kPage, kRead | kWrite);
    ASSERT_NE(region->lkey, region->rkey);
    EXPECT_EQ(peer->write(pages->at(), region->lkey, "x"), IBV_WC_REM_ACCESS_ERR);
    const loopback::Link link(domain);
    *pages->at() = 'y';
    EXPECT_EQ(
        link.far.write({pages->range().start, 1, region->lkey}, pages->at() + 1, region->rkey),
        IBV_WC_SUCCESS);
    EXPECT_EQ(pages->at()[1], 'y');
  });
}

TEST_F(Windows, AKeyEndsWithAllOfItsMemoryAndTheNextReachesTheNewPages) {
  on_a_device([&] {
    warm(pages->at(), 2 * kPage);
    Region region = reg(pages->at(), 2 * kPage, kWrite);
    munmap(pages->at(0), kPage);
    EXPECT_EQ(peer->write(pages->at(1), region->rkey, "x"), IBV_WC_SUCCESS);
    munmap(pages->at(1), kPage);
    EXPECT_EQ(peer->write(pages->at(1), region->rkey, "x"), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(ibv_dereg_mr(region.release()), 0);
    map_again(pages->at(), 2 * kPage);
    for (const char* text : {"a", "b", "c"}) {
      EXPECT_EQ(peer->write(pages->at(1), reg(pages->at(), 2 * kPage, kWrite)->rkey, text),
                IBV_WC_SUCCESS);
      EXPECT_STREQ(pages->at(1), text);
      has_kernel_source() ? raw_munmap(pages->at(), 2 * kPage)
                          : void(munmap(pages->at(), 2 * kPage));
      map_again(pages->at(), 2 * kPage);
    }
  });
}

TEST_F(Windows, TwoLiveRegistrationsOfOneBufferShareNoKeyAndEndApart) {
  on_a_device([&] {
    warm(pages->at(), kPage);
    Region first = reg(pages->at(), kPage, kWrite);
    const Region second = reg(pages->at(), kPage, kWrite);
    EXPECT_NE(first->lkey, second->lkey);
    EXPECT_NE(first->rkey, second->rkey);
    first.reset();
    EXPECT_EQ(peer->write(pages->at(), second->rkey, "x"), IBV_WC_SUCCESS);
  });
}

TEST_F(Windows, WhatAWindowCannotServeGoesToTheLibraryEachTime) {
  on_a_device([&] {
    const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
    warm(pages->at(), kPage);
    const auto is_plain_each_time = [&](auto make) {
      const size_t before = kernel_registrations();
      for (int round = 0; round < 3; ++round) {
        const Region region(make(), ibv_dereg_mr);
        if (region == nullptr || region->lkey != region->rkey) return false;
      }
      return kernel_registrations() - before == 3;
    };
    EXPECT_TRUE(is_plain_each_time([&] { return ibv_reg_mr(domain, shared.at(), kPage, kWrite); }));
    EXPECT_TRUE(is_plain_each_time(
        [&] { return ibv_reg_mr(domain, pages->at(), kPage, kWrite | IBV_ACCESS_MW_BIND); }));
    EXPECT_TRUE(is_plain_each_time(
        [&] { return ibv_reg_mr_iova2(domain, pages->at(), kPage, kPage, kWrite); }));
  });
}

TEST_F(Windows, ItIsOffIfTheEnvironmentSaysSo) {
  on_a_device(
      [&] {
        const size_t before = kernel_registrations();
        for (int round = 0; round < 5; ++round) reg(pages->at(), kPage, kWrite);
        EXPECT_EQ(kernel_registrations() - before, 5U);
      },
      [] { setenv("PINWATCH_WINDOWS", "0", 1); });
}

TEST_F(Windows, APoolGetsNoWindowAndNoTrial) {
  on_a_device([&] {
    const size_t before = kernel_registrations();
    std::vector<Region> pool;
    for (const size_t page : {0U, 1U, 0U}) pool.push_back(reg(pages->at(page), kPage, kWrite));
    for (const Region& region : pool) EXPECT_EQ(region->lkey, region->rkey);
    EXPECT_EQ(kernel_registrations() - before, 3U);
  });
}

TEST_F(Windows, ADomainIsFreedAsItWouldBeAlone) {
  on_a_device([&] {
    domain = ibv_alloc_pd(domain->context);
    warm(pages->at(), kPage);
    Region region = reg(pages->at(), kPage, kWrite);
    EXPECT_EQ(ibv_dealloc_pd(domain), EBUSY);
    EXPECT_EQ(Peer(domain).write(pages->at(), region->rkey, "x"), IBV_WC_SUCCESS);
    region.reset();
    EXPECT_EQ(ibv_dealloc_pd(domain), 0);
  });
}

TEST_F(Windows, ADomainIsFreedAfterARevokedKeyWasUnimported) {
  on_a_device([&] {
    domain = ibv_alloc_pd(domain->context);
    warm(pages->at(), kPage);
    Region region = reg(pages->at(), kPage, kWrite);
    munmap(pages->at(), kPage);
    map_again(pages->at(), kPage);
    reinterpret_cast<decltype(&ibv_unimport_mr)>(
        dlsym(dlopen("libpinwatch-preload.so", RTLD_NOW | RTLD_NOLOAD), "ibv_unimport_mr"))(
        region.release());
    EXPECT_EQ(ibv_dealloc_pd(domain), 0);
  });
}

TEST_F(Windows, ADeviceMayBeClosedWhileAKeyIsLive) {
  on_a_device([&] {
    domain = open_domain();
    warm(pages->at(), kPage);
    ASSERT_NE(reg(pages->at(), kPage, kWrite).release(), nullptr);
    EXPECT_EQ(ibv_close_device(domain->context), 0);
    munmap(pages->at(), kPage);
    domain = open_domain();
    warm(pages->at(1), kPage);
  });
}

TEST_F(Windows, AForkLeavesALiveKeyAloneAndAChildNothingOfOurs) {
  on_a_device([&] {
    warm(pages->at(), kPage);
    Region region = reg(pages->at(), kPage, kWrite);
    const uint32_t rkey = region->rkey;
    in_child([&] { EXPECT_EQ(ibv_dereg_mr(region.get()), 0); });
    EXPECT_EQ(peer->write(pages->at(), rkey, "x"), IBV_WC_SUCCESS);
    EXPECT_EQ(*pages->at(), 'x');
    region.reset();
    EXPECT_EQ(peer->write(pages->at(), rkey, "y"), IBV_WC_REM_ACCESS_ERR);

    domain = ibv_alloc_pd(domain->context);
    warm(pages->at(), kPage);
    in_child([&] {
      for (int round = 0; round < 3; ++round) {
        region = reg(pages->at(), kPage, kWrite);
        EXPECT_EQ(region->lkey, region->rkey) << "the domain is the parent's";
        region.reset();
      }
      EXPECT_EQ(ibv_dealloc_pd(domain), 0);
    });
  });
}

TEST_F(Windows, AReregistrationThatFailsLeavesTheKey) {
  on_a_device([&] {
    warm(pages->at(), kPage);
    const Region region = reg(pages->at(), kPage, kWrite);
    const uint32_t rkey = region->rkey;
    EXPECT_EQ(ibv_rereg_mr(region.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, kRead),
              IBV_REREG_MR_ERR_CMD);
    EXPECT_EQ(region->rkey, rkey);
    EXPECT_EQ(peer->write(pages->at(), rkey, "x"), IBV_WC_SUCCESS);
  });
}

TEST_F(Windows, ThreadsShareOneDomain) {
  on_a_device([&] {
    for (size_t page = 0; page < 4; ++page) warm(pages->at(page), kPage);
    std::vector<std::jthread> threads;
    for (size_t page = 0; page < 4; ++page) {
      threads.emplace_back([&, page] {
        Peer own(domain);
        for (int round = 1; round <= 200; ++round) {
          const Region region = reg(pages->at(page), kPage, kWrite);
          if (round % 25 != 0) continue;
          EXPECT_EQ(own.write(pages->at(page), region->rkey, std::to_string(round)),
                    IBV_WC_SUCCESS);
          EXPECT_EQ(pages->at(page), std::to_string(round));
          madvise(pages->at(page), kPage, MADV_DONTNEED);
        }
      });
    }
  });
}

// ---- The line for a transfer that fails

using Failure = Windows;

TEST_F(Failure, APeersWriteToARevokedKeyIsExplainedOnce) {
  for (const bool has_window : {false, true}) {
    on_a_device([&] {
      if (has_window) warm(pages->at(), kPage);
      const Region region = reg(pages->at(), kPage, kWrite);
      testing::internal::CaptureStderr();
      munmap(pages->at(), kPage);
      for (int round = 0; round < 2; ++round) {
        EXPECT_EQ(peer->write(pages->at(), region->rkey, "x"), IBV_WC_REM_ACCESS_ERR);
      }
      const std::string printed = testing::internal::GetCapturedStderr();
      EXPECT_EQ(std::ranges::count(printed, '\n'), 1) << printed;
      for (const std::string& part :
           {"rkey " + in_hex(region->rkey),
            in_hex(pages->range().start) + "-" + in_hex(address_of(pages->at(1))),
            std::string("munmap"), std::string("pinwatch run")}) {
        EXPECT_NE(printed.find(part), std::string::npos) << part << " is not in " << printed;
      }
    });
  }
}

TEST_F(Failure, OurOwnWriteFromARevokedKeyNamesTheCall) {
  const std::vector<std::pair<std::string, void (*)(char*)>> calls{
      {"madvise", [](char* page) { madvise(page, kPage, MADV_DONTNEED); }},
      {"mmap", [](char* page) { map(page, kPage, kAnonymous | MAP_FIXED); }},
      {"mremap",
       [](char* page) {
         mremap(page, kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, page + 2 * kPage);
       }},
      {"a raw system call", [](char* page) { raw_munmap(page, kPage); }}};
  for (const auto& call : calls) {
    on_a_device([&] {
      if (call.first.starts_with("a raw") && !has_kernel_source()) return;
      const Region source = reg(pages->at(), kPage, kRead);
      const Region target = reg(pages->at(4), kPage, kWrite);
      const loopback::Link link(domain);
      testing::internal::CaptureStderr();
      call.second(pages->at());
      ibv_dealloc_pd(ibv_alloc_pd(domain->context));  // it waits for revocations
      EXPECT_NE(link.far.write({pages->range().start, 1, source->lkey}, pages->at(4), target->rkey),
                IBV_WC_SUCCESS);
      const std::string printed = testing::internal::GetCapturedStderr();
      EXPECT_NE(printed.find("because " + call.first + " took"), std::string::npos) << printed;
    });
  }
}

// It leaves the completion in its queue.
void post_a_write(const loopback::Link::End& end, const ibv_mr& from, const ibv_mr& to) {
  ibv_sge piece{address_of(from.addr), 1, from.lkey};
  ibv_send_wr request{};
  request.sg_list = &piece;
  request.num_sge = 1;
  request.opcode = IBV_WR_RDMA_WRITE;
  request.wr.rdma = {address_of(to.addr), to.rkey};
  ibv_send_wr* refused = nullptr;
  must(ibv_post_send(end.pair.get(), &request, &refused) == 0, "ibv_post_send");
}

// The first status in the queue, which is then polled until it has been empty several times.
ibv_wc_status drain(const loopback::Link::End& end) {
  std::array<ibv_wc, 5> polled{};
  for (ibv_wc& completion : polled) ibv_poll_cq(end.completions.get(), 1, &completion);
  return polled.front().status;
}

void move_to(const loopback::Link::End& end, ibv_qp_state state) {
  ibv_qp_attr settings{};
  settings.qp_state = state;
  must(ibv_modify_qp(end.pair.get(), &settings, IBV_QP_STATE) == 0, "ibv_modify_qp");
}

void wait_until_it_has_failed(const loopback::Link::End& end) {
  const auto has_failed = [&] {
    ibv_qp_attr now{};
    ibv_qp_init_attr shape{};
    return ibv_query_qp(end.pair.get(), &now, IBV_QP_STATE, &shape) == 0 &&
           now.qp_state == IBV_QPS_ERR;
  };
  must(sys::poll_until(60 * sys::kSecond, has_failed), "waiting for the failure");
}

// Soft-RoCE raises no event in Linux 6.1, so there the responder has to poll its empty queue.
TEST_F(Failure, AResponderThatGetsNoCompletionExplainsItToo) {
  on_a_device([&] {
    const Region source = reg(pages->at(4), kPage, kLocal);
    const Region target = reg(pages->at(), kPage, kWrite);
    const loopback::Link link(domain);
    const Descriptor printed(memfd_create("stderr", 0));
    dup2(printed.get(), STDERR_FILENO);
    munmap(pages->at(), kPage);
    post_a_write(link.far, *source, *target);
    wait_until_it_has_failed(link.near);
    EXPECT_TRUE(eventually([&] {
      if (pollfd events{domain->context->async_fd, POLLIN, 0}; poll(&events, 1, 0) == 0)
        drain(link.near);
      return lseek(printed.get(), 0, SEEK_END) > 0;
    }));
  });
}

TEST_F(Failure, APeerThatHasGoneOrAPairThatIsUsedAgainPrintsNothing) {
  on_a_device([&] {
    const Region source = reg(pages->at(4), kPage, kLocal);
    const Region target = reg(pages->at(5), kPage, kWrite);
    const Region cached = reg(pages->at(), kPage, kWrite);
    loopback::Link gone(domain);
    move_to(gone.far, IBV_QPS_RESET);
    loopback::connect(gone.far.pair.get(), gone.near.pair->qp_num, 1);
    const loopback::Link again(domain);
    testing::internal::CaptureStderr();
    munmap(pages->at(), kPage);
    gone.near.pair.reset();
    post_a_write(gone.far, *source, *target);
    wait_until_it_has_failed(gone.far);
    sys::sleep_for(500 * sys::kMillisecond);  // the worker thread looks before the program polls
    EXPECT_EQ(drain(gone.far), IBV_WC_RETRY_EXC_ERR);

    move_to(again.far, IBV_QPS_ERR);
    post_a_write(again.far, *source, *target);
    sys::sleep_for(50 * sys::kMillisecond);
    move_to(again.far, IBV_QPS_RESET);
    loopback::connect(again.far.pair.get(), again.near.pair->qp_num);
    EXPECT_EQ(drain(again.far), IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  });
}

TEST_F(Failure, ARevocationThatNoTransferMeetsPrintsNothing) {
  on_a_device([&] {
    const Region source = reg(pages->at(4), kPage, kLocal);
    Region cached = reg(pages->at(), kPage, kWrite);
    Region ended = reg(pages->at(1), kPage, kWrite);
    const loopback::Link failed_before(domain);
    const loopback::Link closed(domain);
    const ibv_sge piece{address_of(pages->at(4)), 1, source->lkey};
    testing::internal::CaptureStderr();
    EXPECT_EQ(failed_before.far.write(piece, pages->at(7), ended->rkey), IBV_WC_REM_ACCESS_ERR);
    munmap(pages->at(), kPage);
    EXPECT_EQ(peer->write(pages->at(1), ended->rkey, "x"), IBV_WC_SUCCESS);
    move_to(closed.far, IBV_QPS_ERR);
    EXPECT_EQ(closed.far.write(piece, pages->at(1), ended->rkey), IBV_WC_WR_FLUSH_ERR);
    sys::sleep_for(50 * sys::kMillisecond);
    cached.reset();
    const uint32_t rkey = ended->rkey;
    ended.reset();
    EXPECT_EQ(peer->write(pages->at(1), rkey, "x"), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  });
}

}  // namespace
}  // namespace pinwatch::test
