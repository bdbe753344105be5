// What a transport's maintainer asks of a lease, a request and the library.
#include <pinwatch/pinwatch.hpp>

#include "tests/engines/rig.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

#define SKIP_WITHOUT_A_SOURCE() \
  if ((pinwatch_features() & kBothSources) == 0) GTEST_SKIP() << "needs an event source"

void replace(char* page) { map(page, kPage, kAnonymous | MAP_FIXED); }

TEST(Staleness, AHeldLeaseTellsWhichOfItsBytesHaveLostTheirPages) {
  SKIP_WITHOUT(kBothSources);
  for (const char* sources : {"both", "hooks", "kernel"}) {
    with_sources(sources, [] {
      const FakeCache cache;
      const Pages pages(4);
      const Lease miss(cache, pages.at(), pages.bytes());
      const Lease hit(cache, pages.at(), pages.bytes());
      EXPECT_EQ(pinwatch_is_stale(hit.get(), pages.at(), pages.bytes()), 0);
      replace(pages.at(3));
      for (const Lease* lease : {&miss, &hit}) {
        EXPECT_EQ(pinwatch_is_stale(lease->get(), pages.at(), pages.bytes()), 1);
        EXPECT_EQ(pinwatch_is_stale(lease->get(), pages.at(), 3 * kPage), 0);
      }
      madvise(pages.at(2), kPage, MADV_DONTNEED);
      EXPECT_EQ(pinwatch_is_stale(hit.get(), pages.at(2), 1), 1) << "a second loss";
    });
  }
}

TEST(Staleness, ARegionThatIsOnlyRetiredIsNotStaleAndIsStillWatched) {
  SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
  const FakeCache cache;
  const Pages page(1);
  const Lease lease(cache, page.at(), kPage);
  ASSERT_EQ(pinwatch_flush(cache), 0);
  EXPECT_EQ(pinwatch_is_stale(lease.get(), page.at(), kPage), 0);
  raw_munmap(page.at(), kPage);
  EXPECT_EQ(pinwatch_is_stale(lease.get(), page.at(), kPage), 1);
}

TEST(Staleness, AnUncachedRegionIsNeverSaidToBeFresh) {
  const FakeCache cache;
  const Pages page(1);
  const Lease bypass(cache, page.at(), kPage, 0, with_flags(PINWATCH_BYPASS_CACHE));
  const Lease owned(cache, page.at(), kPage, 0, with_flags(PINWATCH_WHILE_LEASED));
  EXPECT_EQ(pinwatch_is_stale(owned.get(), page.at(), 1), -EOPNOTSUPP);
  pinwatch_invalidate(cache, page.at(), 1);
  EXPECT_EQ(pinwatch_is_stale(owned.get(), page.at(), 1), 1);
  EXPECT_EQ(pinwatch_is_stale(bypass.get(), page.at(), 1), -EOPNOTSUPP);
}

TEST(Staleness, EachPieceIsAskedAndBadArgumentsAreRefused) {
  SKIP_WITHOUT_A_SOURCE();
  const Rig rig(1);
  const Chunks pool(3);
  Held held(rig, pool.at(), pool.bytes());
  const pinwatch_lease* const lease = &held.lease.lease;
  replace(pool.at(1));
  EXPECT_EQ(pinwatch_is_stale(lease, pool.at(), pool.bytes()), 1);
  EXPECT_EQ(pinwatch_is_stale(lease, pool.at(2), kChunk), 0);
  EXPECT_EQ(pinwatch_is_stale(lease, pool.at(2), kChunk + 1), -EINVAL);
  EXPECT_EQ(pinwatch_is_stale(lease, pool.at(), 0), -EINVAL);
  in_child([&] {
    EXPECT_EQ(pinwatch_is_stale(lease, pool.at(), 1), -ESTALE);
    EXPECT_EQ(pinwatch_why_not_cached(lease), nullptr);
  });
  held.release();
  EXPECT_EQ(pinwatch_is_stale(lease, pool.at(), 1), -EINVAL);
  EXPECT_EQ(pinwatch_is_stale(nullptr, pool.at(), 1), -EINVAL);
}

std::string why(pinwatch_cache* cache, const void* address, size_t bytes, uint64_t flags = 0) {
  const char* const word =
      pinwatch_why_not_cached(Lease(cache, address, bytes, 0, with_flags(flags)).get());
  return word != nullptr ? word : "cached";
}

TEST(WhyNotCached, NamesTheCause) {
  SKIP_WITHOUT(kBothSources);
  const Pages pages(8);
  with_sources("both", [&] {
    pinwatch_cache_options options = with_limit(2 * kPage);
    options.max_region_bytes = 4 * kPage;
    const FakeCache cache(options);
    EXPECT_EQ(why(cache, pages.at(), 1), "cached");
    EXPECT_EQ(why(cache, pages.at(), 1), "cached");
    EXPECT_EQ(why(cache, pages.at(), 3 * kPage), "too_large");
    EXPECT_EQ(why(cache, pages.at(), 5 * kPage), "too_large");
    EXPECT_EQ(why(cache, pages.at(), 1, PINWATCH_BYPASS_CACHE), "bypass");
    EXPECT_EQ(why(cache, pages.at(), 1, PINWATCH_WHILE_LEASED), "while_leased");
    EXPECT_EQ(why(cache, Pages(1, MAP_SHARED | MAP_ANONYMOUS).at(), 1), "shared_memory");
    EXPECT_EQ(why(cache, pages.at() - kPage, 1), "device_memory");
  });
  with_sources("none", [&] { EXPECT_EQ(why(FakeCache(), pages.at(), 1), "unwatchable"); });
  const pinwatch_lease none{};
  EXPECT_EQ(pinwatch_why_not_cached(&none), nullptr);
  EXPECT_EQ(pinwatch_why_not_cached(nullptr), nullptr);
}

TEST(Cancellation, StopsOnlyItsOwnRequestWhetherThatRunsWaitsOrIsDone) {
  SKIP_WITHOUT_A_SOURCE();
  Rig rig(1, 1);
  Stop stop;
  rig.cards[0].before_register = [&](const auto&) { return stop.pass(); };
  const Chunks pool(7);
  ASSERT_EQ(rig.start(pool.at(), 3 * kChunk, 1), 0);
  ASSERT_TRUE(stop.is_reached_by(1));
  ASSERT_EQ(rig.start(pool.at(3), 2 * kChunk, 2), 0);
  ASSERT_EQ(rig.start(pool.at(5), kChunk, 3), 0);
  EXPECT_EQ(pinwatch_cancel(rig, 1), 0);
  EXPECT_EQ(pinwatch_cancel(rig, 2), 0);
  EXPECT_EQ(pinwatch_cancel(rig, 9), -ENOENT);
  stop.open();
  for (int count = 0; count < 3; ++count) {
    const Held done(rig);
    EXPECT_EQ(done.status, done.cookie == 3 ? 0 : -ECANCELED);
  }
  EXPECT_EQ(rig.cards[0].registrations, 2U);
  EXPECT_EQ(pinwatch_cancel(rig, 3), -ENOENT);
  ASSERT_EQ(rig.start(pool.at(5), kChunk, 4), 0);
  EXPECT_EQ(pinwatch_cancel(rig, 4), 0);
  EXPECT_EQ(Held(rig).status, -ECANCELED);
}

TEST(Cancellation, ARequestThatTheReaderWouldRegisterRegistersNothing) {
  Rig rig(1, 1, options_with(PINWATCH_MANUAL_PROGRESS));
  const Pages page(1);
  ASSERT_EQ(rig.start(page.at(), kPage, 7), 0);
  EXPECT_EQ(pinwatch_cancel(rig, 7), 0);
  EXPECT_EQ(Held(rig).status, -ECANCELED);
  EXPECT_EQ(rig.cards[0].registrations, 0U);
}

TEST(Log, ACallbackTakesTheMessagesInPlaceOfStderr) {
  with_sources("maybe", [] {
    std::string logged;
    const auto stderr_of_an_open = [] {
      testing::internal::CaptureStderr();
      EXPECT_EQ(pinwatch_features(), -EINVAL);
      return testing::internal::GetCapturedStderr();
    };
    pinwatch_set_log(
        [](void* text, const char* message) { *static_cast<std::string*>(text) += message; },
        &logged);
    EXPECT_EQ(stderr_of_an_open(), "");
    EXPECT_TRUE(logged.starts_with("PINWATCH_SOURCES must be")) << logged;
    pinwatch_set_log(nullptr, nullptr);
    EXPECT_EQ(stderr_of_an_open(), "pinwatch: " + logged + "\n");
  });
}

TEST(CxxHeader, HasTheseCallsToo) {
  SKIP_WITHOUT_A_SOURCE();
  FakeDevice card;
  pinwatch::Cache cache(card.backend(), options_with(PINWATCH_MANUAL_PROGRESS));
  const Pages page(1);
  const std::span buffer(page.at(), kPage);
  pinwatch::Lease owned = cache.acquire(buffer, 0, pinwatch::Cache::with(PINWATCH_WHILE_LEASED));
  EXPECT_STREQ(owned.why_not_cached(), "while_leased");
  EXPECT_EQ(owned.is_stale(buffer), std::nullopt);
  owned.release();
  pinwatch::MultiLease cached = cache.acquire_multi(buffer, 0);
  EXPECT_EQ(cached.why_not_cached(), nullptr);
  EXPECT_EQ(cached.is_stale(buffer), false);
  replace(page.at());
  EXPECT_EQ(cached.is_stale(buffer), true);
  cached.release();
  EXPECT_TRUE(eventually([&] { return cache.progress(), card.live() == 0; }));
  EXPECT_GE(cache.progress_descriptor(), 0);
  cache.start_acquire(buffer, 0, kAll, 5);
  EXPECT_TRUE(cache.cancel(5));
  EXPECT_FALSE(cache.cancel(6));
}

}  // namespace
}  // namespace pinwatch::test
