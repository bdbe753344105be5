// One cache over several domains.
#include <pinwatch/grants.h>

#include "tests/engines/rig.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

TEST(Domains, AKeyIsMadeWhenItsDomainFirstAsksAndJoinsTheSameRegion) {
  Rig rig(3);
  const Pages pages(4);
  const Held second(rig, pages.at(), pages.bytes(), 0b010);
  EXPECT_EQ(rig.live(), (Counts{0, 1, 0}));
  const Held third(rig, pages.at(1), kPage, 0b100);
  EXPECT_EQ(rig.live(), (Counts{0, 1, 1}));
  const Held all(rig, pages.at(), pages.bytes());
  EXPECT_EQ(rig.live(), (Counts{1, 1, 1}));
  EXPECT_EQ(all.lease.domains, 0b111U);
  EXPECT_EQ(all.lease.first.region, second.lease.first.region);
  EXPECT_EQ(all.keys(1), second.keys(1));
  EXPECT_EQ(all.keys(2), third.keys(2));
  EXPECT_EQ(rig.stats().regions, 1U);
}

TEST(Domains, OneHitGivesEveryKeyAndOneUnmapEndsThemAll) {
  Rig rig(64);
  EXPECT_EQ(rig.add(), -ENOSPC);
  for (uint32_t card = 0; card < 64; ++card) rig.cards[card].registrations = 100 * card;
  const Pages pages(1);
  for (int round = 0; round < 3; ++round) {
    const Held all(rig, pages.at() + 8, 100);
    ASSERT_EQ(all.pieces().size(), 1U);
    EXPECT_EQ(all.lease.first.address, pages.at() + 8);
    EXPECT_EQ(all.lease.first.length, 100U);
    for (size_t card = 0; card < 64; ++card) {
      EXPECT_EQ(all.lease.first.keys[card].rkey, 100 * card + 1);
    }
  }
  EXPECT_EQ(rig.stats().hits, 2U);
  munmap(pages.at(), kPage);
  EXPECT_EQ(pinwatch_fence(rig), 0);
  EXPECT_EQ(rig.live(), Counts(65, 0));
  EXPECT_EQ(rig.stats().invalidations, 1U);
  EXPECT_EQ(rig.stats().deregistrations, 64U);
}

TEST(Domains, APlainAcquireNeverGetsARegionThatLacksDomainZero) {
  Rig rig(2);
  rig.cards[0].registrations = 50;
  const Pages pages(1);
  for (int round = 0; round < 3; ++round) ASSERT_EQ(Held(rig, pages.at(), kPage, 0b10).status, 0);
  for (int round = 0; round < 3; ++round) EXPECT_EQ(Lease(rig, pages.at(), kPage)->lkey, 51U);
  EXPECT_EQ(rig.stats().regions, 1U);
  ASSERT_EQ(pinwatch_remove_domain(rig, 0), 0);
  pinwatch_lease lease;
  EXPECT_EQ(pinwatch_acquire(rig, pages.at(), kPage, 0, &lease), -ENODEV);
  EXPECT_EQ(Held(rig, pages.at(), kPage).keys(1), std::vector<uint32_t>{1});
}

TEST(Domains, ALeaseKeepsItsKeysWhileManyDomainsAreAdded) {
  Rig rig(1);
  const Pages pages(1);
  const Held early(rig, pages.at(), kPage);
  for (int card = 1; card < 20; ++card) {
    ASSERT_EQ(rig.add(), card);
    EXPECT_EQ(Held(rig, pages.at(), kPage).lease.first.region, early.lease.first.region);
  }
  EXPECT_EQ(early.keys(), std::vector<uint32_t>{1});
  EXPECT_EQ(rig.live(), Counts(20, 1));
}

TEST(Domains, AMergeLosesNoKeyOfAnotherDomain) {
  Rig rig(2);
  const Pages pages(4);
  const auto keys = Held(rig, pages.at(1), kPage).keys(1);
  EXPECT_EQ(Held(rig, pages.at(), 3 * kPage, 0b01).status, 0);
  EXPECT_EQ(Held(rig, pages.at(1), kPage).keys(1), keys);
  EXPECT_EQ(Held(rig, pages.at(), pages.bytes()).status, 0);
  EXPECT_EQ(pinwatch_fence(rig), 0);
  EXPECT_EQ(rig.live(), (Counts{1, 1}));
}

TEST(Domains, ACardThatFailsIsNamedAndTheOthersGoOn) {
  Rig rig(3);
  const Pages pages(1);
  const auto keys = Held(rig, pages.at(), kPage, 0b001).keys();
  rig.cards[2].before_register = [](auto&) { return -EIO; };
  const Held failed(rig, pages.at(), kPage);
  EXPECT_EQ(failed.status, -EIO);
  EXPECT_EQ(failed.lease.domains, 0b100U);
  EXPECT_EQ(failed.lease.lease.region, nullptr);
  EXPECT_EQ(rig.live(), (Counts{1, 0, 0}));
  EXPECT_EQ(Held(rig, pages.at(), kPage, 0b011).keys(), keys);
}

TEST(Domains, ASlowCardHoldsUpNoOtherOnTheSameRegion) {
  Rig rig(3);
  const Pages pages(1);
  ASSERT_EQ(Held(rig, pages.at(), kPage, 0b001).status, 0);
  Stop stop;
  rig.cards[1].before_register = [&](auto&) { return stop.pass(); };
  const std::jthread slow([&] { EXPECT_EQ(Held(rig, pages.at(), kPage, 0b010).status, 0); });
  ASSERT_TRUE(stop.is_reached_by(1));
  EXPECT_EQ(Held(rig, pages.at(), kPage, 0b101).status, 0);
  stop.open();
}

TEST(Domains, ACardThatRefusesTheWholeRegionGetsTheCallersBytes) {
  Rig rig(2);
  const Pages pages(8);
  ASSERT_EQ(Held(rig, pages.at(), pages.bytes(), 0b01).status, 0);
  rig.cards[1].before_register = [](auto& region) { return region.length > kPage ? -EINVAL : 0; };
  EXPECT_EQ(Held(rig, pages.at(2), kPage).lease.first.region->length, kPage);
  ASSERT_EQ(rig.start(pages.at(5), kPage), 0);
  EXPECT_EQ(Held(rig).lease.first.region->length, kPage);
  EXPECT_EQ(Held(rig, pages.at(), pages.bytes(), 0b01, PINWATCH_LOOKUP_ONLY).status, 0);
}

TEST(Domains, ACardWithoutOdpIsNeverGivenAPagedRegion) {
  auto options = default_options();
  options.odp = PINWATCH_ODP_PREFER;
  Rig rig(2, 2, options);
  rig.cards[0].has_odp = true;
  rig.cards[1].before_register = [](auto& region) {
    EXPECT_NE(region.kind, PINWATCH_KIND_ODP);
    return 0;
  };
  const Chunks pool(2);
  EXPECT_EQ(Held(rig, pool.at(), pool.bytes(), 0b01).lease.first.region->kind, PINWATCH_KIND_ODP);
  EXPECT_EQ(Held(rig, pool.at(), kPage).lease.first.region->kind, PINWATCH_KIND_PINNED);
  EXPECT_EQ(Held(rig, pool.at(), pool.bytes()).lease.first.region->kind, PINWATCH_KIND_PINNED);
}

TEST(Domains, EachKeyIsDeregisteredWithTheArgumentThatMadeIt) {
  Rig rig(2);
  const Pages pages(1);
  for (size_t card : {1U, 0U}) {
    const pinwatch_acquire_options options = with_flags(0, &rig.cards[card]);
    rig.cards[card].before_register = rig.cards[card].before_deregister = [options](auto& region) {
      EXPECT_EQ(region.argument, options.argument);
      return 0;
    };
    pinwatch_multi_lease lease;
    ASSERT_EQ(pinwatch_acquire_multi(rig, pages.at(), kPage, 0, 1U << card, &options, &lease), 0);
    pinwatch_release(&lease.lease);
  }
}

TEST(Domains, TheSharedBudgetCountsEachDomainsPinsAsTheMemlockLimitDoes) {
  in_child([] {
    ASSERT_TRUE(set_memlock(16 * kPage));  // a budget of 12 pages
    Rig rig(4);
    const Pages pages(8);
    for (size_t page = 0; page < 8; page += 2) {
      ASSERT_EQ(Held(rig, pages.at(page), kPage, 1).status, 0);
    }
    EXPECT_EQ(rig.stats().pinned_bytes, 4 * kPage);
    for (size_t page = 0; page < 8; page += 2) {
      ASSERT_EQ(Held(rig, pages.at(page), kPage).status, 0);
    }
    EXPECT_EQ(rig.live(), Counts(4, 3));
    EXPECT_EQ(rig.stats().pinned_bytes, 12 * kPage);
    ASSERT_EQ(pinwatch_remove_domain(rig, 1), 0);
    EXPECT_EQ(rig.stats().pinned_bytes, 9 * kPage);
    EXPECT_EQ(rig.stats().idle_pinned_bytes, 9 * kPage);
  });
}

TEST(Domains, ALimitOfTheCachesOwnCountsAPageOnce) {
  auto options = default_options();
  options.max_pinned_bytes = 2 * kPage;
  Rig rig(4, 2, options);
  const Pages pages(2);
  ASSERT_EQ(Held(rig, pages.at(), pages.bytes()).status, 0);
  EXPECT_EQ(rig.stats().idle_pinned_bytes, 2 * kPage);
}

TEST(Domains, AKeyThatIsAddedLaterNeverHasOtherPagesThanTheMappedOnes) {
  SKIP_WITHOUT_IO_URING();
  std::array<loopback::IoUring, 2> rings;
  Rig rig(0);
  for (auto& ring : rings) ASSERT_GE(pinwatch_add_domain_io_uring(rig, ring.descriptor()), 0);
  const Pages pages(4);
  for (int round = 0; round < 4; ++round) {
    ASSERT_EQ(Held(rig, pages.at(), pages.bytes(), 1U << (round % 2)).status, 0);
    if (round >= 2) map(pages.at(1), kPage, kAnonymous | MAP_FIXED);
    const Held both(rig, pages.at(), pages.bytes());
    for (size_t ring = 0; ring < 2; ++ring) {
      EXPECT_TRUE(arrives(rings[ring], pages.at(), pages.bytes(), both.keys(ring).at(0)));
    }
    madvise(pages.at(), kPage, MADV_DONTNEED);
  }
}

TEST(Removal, ItTakesTheDomainsKeysFromEveryKindOfRegionAndLeavesTheRest) {
  Rig rig(3);
  const Pages pages(8);
  const auto idle = Held(rig, pages.at(0), kPage).keys(2);
  const Held leased(rig, pages.at(2), kPage);
  const Held unmapped(rig, pages.at(4), kPage);
  const Held uncached(rig, pages.at(6), kPage, kAll, PINWATCH_BYPASS_CACHE);
  ASSERT_EQ(Held(rig, pages.at(7), kPage, 0b010).status, 0);
  munmap(pages.at(4), kPage);
  ASSERT_EQ(pinwatch_remove_domain(rig, 1), 0);
  EXPECT_EQ(rig.live(), (Counts{4, 0, 4}));
  EXPECT_EQ(pinwatch_fence(rig), 0);
  EXPECT_EQ(rig.stats().regions, 4U);
  EXPECT_EQ(pinwatch_remove_domain(rig, 1), -ENODEV);
  EXPECT_EQ(Held(rig, pages.at(0), kPage, 0b011).status, -ENODEV);
  const Held rest(rig, pages.at(0), kPage);
  EXPECT_EQ(rest.lease.domains, 0b101U);
  EXPECT_EQ(rest.keys(2), idle);

  ASSERT_EQ(rig.add(), 1);
  rig.cards[3].registrations = 70;
  EXPECT_EQ(Held(rig, pages.at(2), kPage).keys(1), std::vector<uint32_t>{71});
}

TEST(Removal, ItCanBeRepeatedAfterTheCardHasRefused) {
  Rig rig(2);
  const Pages pages(1);
  ASSERT_EQ(Held(rig, pages.at(), kPage).status, 0);
  std::atomic<int> error = -EIO;
  rig.cards[1].before_deregister = [&](auto&) { return error.load(); };
  EXPECT_EQ(pinwatch_remove_domain(rig, 1), -EIO);
  EXPECT_EQ(Held(rig, pages.at(), kPage).lease.domains, 0b01U);
  EXPECT_EQ(rig.close(), -EIO);
  error = 0;
  EXPECT_EQ(pinwatch_remove_domain(rig, 1), 0);
  EXPECT_EQ(rig.cards[1].live(), 0U);
}

TEST(RefusedKeys, TheirCallbackGetsAnErrorFromAFenceOrFlushOfItsOwnCache) {
  Rig rig(2);
  const Pages pages(1);
  std::atomic<int> error = -EIO;
  rig.cards[0].before_deregister = [&](auto&) {
    if (error == 0) {
      EXPECT_EQ(pinwatch_fence(rig), -EDEADLK);
      EXPECT_EQ(pinwatch_flush(rig), -EDEADLK);
    }
    return error.load();
  };
  rig.cards[1].before_register = [&](auto&) { return -ENOSPC; };
  EXPECT_EQ(Held(rig, pages.at(), kPage).status, -ENOSPC);
  error = 0;
  EXPECT_TRUE(eventually([&] { return pinwatch_fence(rig) == 0; }));
  EXPECT_EQ(rig.cards[0].live(), 0U);
}

TEST(RefusedKeys, TheyFailAFenceAndAreTriedAgainThoughNoRegionHasThem) {
  for (const bool by_removal : {false, true}) {
    for (const auto retry : {pinwatch_fence, pinwatch_flush, decltype(&pinwatch_fence){}}) {
      Rig rig(2);
      const Pages pages(1);
      std::atomic<int> error = -EIO;
      rig.cards[0].before_deregister = [&](auto&) { return error.load(); };
      rig.cards[1].before_register = [&](auto&) { return by_removal ? 0 : -ENOSPC; };
      EXPECT_EQ(Held(rig, pages.at(), kPage).status, by_removal ? 0 : -ENOSPC);
      EXPECT_EQ(by_removal ? pinwatch_remove_domain(rig, 0) : -EIO, -EIO);
      EXPECT_EQ(pinwatch_fence(rig), -EIO);
      EXPECT_EQ(pinwatch_flush(rig), -EIO);
      EXPECT_EQ(rig.stats().parked_keys, 1U);
      error = 0;
      if (retry != nullptr) {
        EXPECT_EQ(retry(rig), 0);
        EXPECT_EQ(rig.cards[0].live(), 0U);
      }
      EXPECT_TRUE(eventually([&] { return rig.cards[0].live() == 0; }));
    }
  }
}

TEST(Removal, ItWaitsForARegistrationThatHasBegun) {
  Rig rig(2, 1);
  const Chunks pool(3);
  Stop stop;
  rig.cards[1].before_register = [&](auto&) { return stop.pass(); };
  ASSERT_EQ(rig.start(pool.at(), pool.bytes(), 1), 0);
  ASSERT_EQ(rig.start(pool.at(), pool.bytes(), 2, 0b11), 0);
  ASSERT_TRUE(stop.is_reached_by(1));
  std::jthread removing([&] {
    EXPECT_EQ(pinwatch_remove_domain(rig, 1), 0);
    EXPECT_EQ(rig.cards[1].live(), 0U);
  });
  EXPECT_TRUE(eventually(
      [&] { return Held(rig, pool.at(), 1, 0b10, PINWATCH_NO_WAIT).status == -ENODEV; }));
  stop.open();
  removing.join();
  for (int completion = 0; completion < 2; ++completion) {
    const Held done(rig);
    EXPECT_EQ(done.status, done.cookie == 1 ? 0 : -ENODEV);
    EXPECT_EQ(done.lease.domains, done.cookie == 1 ? 0b01U : 0);
  }
  EXPECT_EQ(rig.live(), (Counts{3, 0}));
}

TEST(Removal, AWaitingRequestNeverReachesTheNextDomainOfThatNumber) {
  Rig rig(2, 1);
  const Pages pages(6);
  Stop stop;
  rig.cards[0].before_register = [&](auto&) { return stop.pass(); };
  ASSERT_EQ(rig.start(pages.at(0), kPage, 0, 0b01), 0);
  ASSERT_EQ(rig.start(pages.at(2), kPage, 1, 0b10), 0);
  ASSERT_EQ(rig.start(pages.at(4), kPage, 2, kAll), 0);
  ASSERT_EQ(pinwatch_remove_domain(rig, 1), 0);
  ASSERT_EQ(rig.add(), 1);
  stop.open();
  for (int completion = 0; completion < 3; ++completion) {
    const Held done(rig);
    EXPECT_EQ(done.status, done.cookie == 1 ? -ENODEV : 0);
    EXPECT_EQ(done.lease.domains, done.cookie == 1 ? 0 : 0b01U);
  }
  EXPECT_EQ(rig.cards[2].registrations, 0U);
}

// A backend that is asked about ODP is the last step before the request joins the region.
TEST(Removal, ARequestThatItOvertakesKeepsNoLease) {
  Rig rig(1);
  const Pages pages(1);
  ASSERT_EQ(Held(rig, pages.at(), kPage).status, 0);
  // Only a cache that has had an ODP region asks a backend about ODP before it joins a region.
  rig.cards.front().has_odp = true;
  rig.cards.front().before_register = [](const pinwatch_region& region) {
    return region.kind == PINWATCH_KIND_ODP ? 0 : -EFAULT;
  };
  ASSERT_EQ(Held(rig, Pages(1).at(), kPage).status, 0);
  Stop stop;
  static Stop* for_the_backend;
  for_the_backend = &stop;
  pinwatch_backend backend = rig.cards.emplace_back().backend();
  backend.supports_odp = [](void*, uint32_t) { return for_the_backend->pass(); };
  ASSERT_EQ(pinwatch_add_domain(rig, &backend), 1);
  const std::jthread request([&] {
    const Held late(rig, pages.at(), kPage, 0b10);
    EXPECT_EQ(late.status, -ENODEV);
    EXPECT_EQ(late.lease.lease.region, nullptr);
  });
  ASSERT_TRUE(stop.is_reached_by(1));
  const std::jthread removal([&] { EXPECT_EQ(pinwatch_remove_domain(rig, 1), 0); });
  EXPECT_TRUE(eventually(
      [&] { return Held(rig, pages.at(), 1, 0b10, PINWATCH_NO_WAIT).status == -ENODEV; }));
  stop.open();
}

TEST(Removal, ARingLimitsTheRegionsForAsLongAsItIsADomain) {
  SKIP_WITHOUT_IO_URING();
  const loopback::IoUring ring;
  Rig rig(1);
  ASSERT_EQ(pinwatch_add_domain_io_uring(rig, ring.descriptor()), 1);
  EXPECT_EQ(rig.stats().max_regions, 16384U);
  ASSERT_EQ(pinwatch_remove_domain(rig, 1), 0);
  EXPECT_EQ(rig.stats().max_regions, 65536U);
}

TEST(Removal, OtherThreadsGoOnWhileADomainComesAndGoes) {
  Rig rig(2);
  const std::jthread user([&](const std::stop_token& stop) {
    const Chunks pool(2);
    for (size_t round = 0; !stop.stop_requested(); ++round) {
      const Held held(rig, pool.at(), round % 3 == 0 ? pool.bytes() : kPage);
      ASSERT_EQ(held.status, 0);
      for (const uint32_t key : held.keys()) ASSERT_TRUE(rig.cards[0].is_live(key));
      if (round % 5 == 0) madvise(pool.at(), kPage, MADV_DONTNEED);
    }
  });
  const pinwatch_backend backend = rig.cards[1].backend();
  for (int round = 0; round < 100; ++round) {
    const uint32_t before = rig.cards[1].registrations;
    ASSERT_TRUE(eventually([&] { return rig.cards[1].registrations != before; }));
    ASSERT_EQ(pinwatch_remove_domain(rig, 1), 0);
    ASSERT_EQ(rig.cards[1].live(), 0U);
    ASSERT_EQ(pinwatch_add_domain(rig, &backend), 1);
  }
}

TEST(Removal, APoolOfGrantsKeepsDomainZero) {
  Rig rig(0);
  pinwatch_pool* pool = nullptr;
  EXPECT_EQ(pinwatch_pool_open(rig, nullptr, &pool), -ENODEV);
  ASSERT_EQ(rig.add(), 0);
  ASSERT_EQ(pinwatch_pool_open(rig, nullptr, &pool), 0);
  EXPECT_EQ(pinwatch_remove_domain(rig, 0), -EBUSY);
  EXPECT_EQ(pinwatch_pool_close(pool), 0);
  EXPECT_EQ(pinwatch_remove_domain(rig, 0), 0);
}

TEST(Domains, BadInputIsRefusedAndRegistersNothing) {
  Rig rig(2);
  const Pages pages(1);
  for (int round = 0; round < 2; ++round) ASSERT_EQ(Held(rig, pages.at(), kPage).status, 0);
  EXPECT_EQ(Held(rig, pages.at(), kPage, 0).status, -EINVAL);
  EXPECT_EQ(Held(rig, pages.at(), kPage, 0b101).status, -ENODEV);
  EXPECT_EQ(Held(rig, pages.at(), 0).status, -EINVAL);
  EXPECT_EQ(Held(rig, pages.at(), SIZE_MAX).status, -EINVAL);
  EXPECT_EQ(Held(rig, pages.at(), size_t{1} << 46).status, -E2BIG);
  EXPECT_EQ(Held(rig, pages.at(), kPage, kAll, uint64_t{1} << 63).status, -EINVAL);
  EXPECT_EQ(Held(rig, pages.at(), kPage, kAll, PINWATCH_NO_WAIT | PINWATCH_BYPASS_CACHE).status,
            -EINVAL);
  EXPECT_EQ(Held(rig, pages.at(), kPage, kAll, 0, 1U << 31).status, -EINVAL);
  EXPECT_EQ(Held(nullptr, pages.at(), kPage).status, -EINVAL);
  EXPECT_EQ(Held(Rig(0), pages.at(), kPage).status, -ENODEV);
  EXPECT_EQ(pinwatch_acquire_multi(rig, pages.at(), kPage, 0, kAll, nullptr, nullptr), -EINVAL);
  EXPECT_EQ(rig.start(pages.at(), kPage, 0, 0), -EINVAL);
  EXPECT_EQ(rig.start(pages.at(), kPage, 0, 0b100), -ENODEV);
  const pinwatch_acquire_options no_wait = with_flags(PINWATCH_NO_WAIT);
  EXPECT_EQ(pinwatch_start_acquire(rig, pages.at(), kPage, 0, kAll, &no_wait, 0), -EINVAL);
  EXPECT_EQ(pinwatch_read_completions(rig, nullptr, 1), -EINVAL);
  for (const int domain : {-1, 2, 64}) EXPECT_EQ(pinwatch_remove_domain(rig, domain), -ENODEV);
  EXPECT_EQ(pinwatch_add_domain(rig, nullptr), -EINVAL);
  EXPECT_EQ(pinwatch_add_domain_verbs(rig, nullptr), -EINVAL);
  EXPECT_EQ(pinwatch_add_domain_io_uring(rig, -1), -EBADF);
#if __has_include(<rdma/fi_ext.h>)
  EXPECT_EQ(pinwatch_add_domain_libfabric(rig, nullptr, nullptr, nullptr), -EINVAL);
#else
  EXPECT_EQ(pinwatch_add_domain_libfabric(rig, nullptr, nullptr, nullptr), -ELIBACC);
#endif
  EXPECT_EQ(rig.live(), (Counts{1, 1}));
  constexpr size_t kSize = sizeof(pinwatch_chunk_options);
  for (const pinwatch_chunk_options& chunks : std::initializer_list<pinwatch_chunk_options>{
           {kSize, 3 * kPage, 0}, {kSize, kPage / 2, 0}, {kSize, 0, 65}, {8, 0, 0}}) {
    pinwatch_cache* opened = nullptr;
    EXPECT_EQ(pinwatch_cache_open_empty(nullptr, &chunks, &opened), -EINVAL);
  }
}

TEST(Domains, AChildStartsEmptyWithTheCallersBackendsAndCannotUseARing) {
  SKIP_WITHOUT_IO_URING();
  const loopback::IoUring ring;
  Rig rig(2);
  const Chunks pool(2);
  Held inherited(rig, pool.at(), pool.bytes());
  ASSERT_EQ(rig.start(pool.at(), kPage), 0);
  in_child([&] {
    inherited.release();
    ASSERT_EQ(rig.start(pool.at(), pool.bytes(), 7), 0);
    const Held own(rig);
    EXPECT_EQ(own.cookie, 7U);
    EXPECT_EQ(own.lease.domains, 0b11U);
    EXPECT_EQ(rig.live(), (Counts{4, 4}));
  });
  ASSERT_EQ(pinwatch_add_domain_io_uring(rig, ring.descriptor()), 2);
  in_child([&] { EXPECT_EQ(Held(rig, pool.at(), kPage, 1).status, -ESTALE); });
}

}  // namespace
}  // namespace pinwatch::test
