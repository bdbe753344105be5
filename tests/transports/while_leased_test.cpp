// PINWATCH_WHILE_LEASED: regions of memory that the caller owns.
#include <set>

#include "base/linux/descriptor.h"
#include "tests/engines/rig.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"
#include "tests/support/syscall_counter.h"

namespace pinwatch::test {
namespace {

constexpr uint32_t kWrite = PINWATCH_REMOTE_WRITE;

struct Owned : Lease {
  Owned(pinwatch_cache* cache, const void* address, size_t bytes, uint32_t access = 0)
      : Lease(cache, address, bytes, access, with_flags(PINWATCH_WHILE_LEASED)) {}
};

class WhileLeased : public testing::Test {
 protected:
  FakeCache cache;
  const Pages pool{8};
};

TEST_F(WhileLeased, ARegionHasExactlyItsBytesAndEndsInsideItsLastReleaseInEveryMode) {
  for (const char* sources : {"both", "hooks", "kernel", "none"}) {
    with_sources(sources, [&] {
      FakeCache own;
      Owned whole(own, pool.at() + 10, 3 * kPage, kWrite);
      EXPECT_EQ(whole.extent(), Range::clamped(address_of(pool.at() + 10), 3 * kPage));
      Owned part(own, pool.at(1), 100, kWrite);
      EXPECT_EQ(part->rkey, whole->rkey) << sources;
      whole.release();
      EXPECT_EQ(own.live(), 1U);
      part.release();
      EXPECT_EQ(own.live(), 0U);
    });
  }
}

TEST_F(WhileLeased, ItServesTheSameRemoteRightsOrNoneAndNeverAWiderKey) {
  const Owned whole(cache, pool.at(), pool.bytes(), kWrite | PINWATCH_REMOTE_READ);
  const auto shares = [&](uint32_t access) {
    return Owned(cache, pool.at(1), 8, access)->lkey == whole->lkey;
  };
  EXPECT_TRUE(shares(0));
  EXPECT_TRUE(shares(PINWATCH_LOCAL_WRITE));
  EXPECT_TRUE(shares(kWrite | PINWATCH_REMOTE_READ));
  EXPECT_FALSE(shares(PINWATCH_REMOTE_READ));
  EXPECT_FALSE(shares(kWrite | PINWATCH_REMOTE_READ | PINWATCH_REMOTE_ATOMIC));
  EXPECT_FALSE(shares(PINWATCH_RELAXED_ORDERING));
  EXPECT_NE(Owned(cache, pool.at(7), kPage + 1)->lkey, whole->lkey);
  const Pages other(1);
  const Owned read_only(cache, other.at(), kPage, PINWATCH_REMOTE_READ);
  EXPECT_NE(Owned(cache, other.at(), 1, PINWATCH_LOCAL_WRITE)->lkey, read_only->lkey);
}

TEST_F(WhileLeased, ItNeitherServesNorIsServedNorIsMergedByCachedRegions) {
  const uint32_t cached = cache.key(pool.at(), 2 * kPage, kWrite);
  const Owned owned(cache, pool.at(), kPage, kWrite);
  EXPECT_NE(owned->lkey, cached);
  EXPECT_NE(cache.key(pool.at(), kPage), owned->lkey);
  cache.key(pool.at(), pool.bytes(), kWrite);
  EXPECT_EQ(Owned(cache, pool.at(), 1, kWrite)->lkey, owned->lkey);
}

// Once the pool is released, the program may give the rest of it other pages, by any route.
TEST_F(WhileLeased, APartThatOutlivesTheLeasesOnAllOfItServesNobodyElse) {
  SKIP_WITHOUT_IO_URING();
  with_sources("none", [&] {
    PinnedCache pinned;
    Owned first(pinned, pool.at(), pool.bytes(), PINWATCH_LOCAL_WRITE);
    Owned second(pinned, pool.at(), pool.bytes());
    const Owned part(pinned, pool.at(), kPage);
    first.release();
    EXPECT_EQ(Owned(pinned, pool.at(4), kPage)->lkey, part->lkey);
    second.release();
    raw_munmap(pool.at(4), kPage);
    map_again(pool.at(4), kPage);
    const Owned next(pinned, pool.at(4), kPage);
    EXPECT_TRUE(arrives(pinned.ring(), pool.at(4), kPage, next->lkey));
    EXPECT_TRUE(arrives(pinned.ring(), pool.at(), kPage, part->lkey));
  });
}

// As ibv_dereg_mr may come after the free.
TEST_F(WhileLeased, AnUnmapThatIsSeenEndsTheSharing) {
  SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
  Owned late(cache, pool.at(), kPage);
  map(pool.at(), kPage, kAnonymous | MAP_FIXED);
  EXPECT_NE(Owned(cache, pool.at(), kPage)->lkey, late->lkey);
  EXPECT_EQ(cache.live(), 1U);
  late.release();
  EXPECT_EQ(cache.live(), 0U);
}

TEST_F(WhileLeased, WhatBefallsOtherMemoryOrTheEventSourcesDoesNotEndTheSharing) {
  SKIP_WITHOUT(kBothSources);
  const auto raw_discard = [](FakeCache& own) {
    const Pages other(1);
    own.key(other.at());
    sys::call(SYS_madvise, other.at(), kPage, MADV_DONTNEED);
    pinwatch_fence(own);
  };
  const auto end_of_our_threads = [](FakeCache&) { unshare(CLONE_FILES); };
  const auto flush = [](FakeCache& own) { pinwatch_flush(own); };
  for (void (*event)(FakeCache&) : {+raw_discard, +end_of_our_threads, +flush}) {
    with_sources("both", [&] {
      FakeCache own;
      const Owned whole(own, pool.at(), pool.bytes());
      event(own);
      EXPECT_EQ(Owned(own, pool.at(1), 1)->lkey, whole->lkey);
      EXPECT_EQ(pinwatch_is_stale(whole.get(), pool.at(), 1), -EOPNOTSUPP);
    });
  }
}

TEST_F(WhileLeased, NorDoesTheUnmapOfTheAddresssPreviousOwner) {
  SKIP_WITHOUT(kBothSources);
  for (const char* sources : {"both", "kernel"}) {
    with_sources(sources, [] {
      const FakeCache own;
      std::atomic<int> unshared{0};
      const auto churn = [&](bool is_owned) {
        for (int round = 0; round < 3000; ++round) {
          char* const block = map(nullptr, kPage);
          if (is_owned) {
            const Owned whole(own, block, kPage);
            sched_yield();
            unshared += pinwatch_is_stale(whole.get(), block, 1) == 1 ? 1 : 0;
          } else {
            own.key(block);
          }
          munmap(block, kPage);
        }
      };
      std::thread other(churn, false);
      churn(true);
      other.join();
      EXPECT_EQ(unshared, 0);
    });
  }
}

// As on mlx5, whose last freed key comes back first. Where the card has room for 5 keys, parked
// ones take that. Otherwise the cache's limit allows only 16 of them.
TEST_F(WhileLeased, AKeyComesBackOnlyWhereTheAcquireWouldOtherwiseFail) {
  struct Card {
    std::set<uint32_t> live;
    size_t room;
  };
  for (const size_t room : {size_t{5}, SIZE_MAX}) {
    Card card{{}, room};
    pinwatch_backend backend = FakeDevice().backend();
    backend.context = &card;
    backend.supports_odp = nullptr;
    backend.register_range = [](void* context, pinwatch_region* region) {
      auto& [live, most] = *static_cast<Card*>(context);
      if (live.size() == most) return -ENOMEM;
      for (region->rkey = 1; !live.insert(region->rkey).second;) ++region->rkey;
      return 0;
    };
    backend.deregister = [](void* context, const pinwatch_region* region) {
      return static_cast<Card*>(context)->live.erase(region->rkey) == 1 ? 0 : -ENOENT;
    };
    pinwatch_cache_options options = with_limit(kPage);
    options.flags = PINWATCH_MANUAL_PROGRESS;  // since the card has no lock
    pinwatch_cache* own = nullptr;
    ASSERT_EQ(pinwatch_cache_open(&backend, &options, &own), 0);
    std::set<uint32_t> keys;
    for (size_t round = 1; round <= 100; ++round) {
      keys.insert(Owned(own, pool.at(), kPage, kWrite)->rkey);
      EXPECT_GE(keys.size(), std::min<size_t>(round, 5));
    }
    EXPECT_EQ(pinwatch_cache_close(own), 0);
  }
}

TEST_F(WhileLeased, AMissAndAHitMakeNoSystemCall) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer makes calls of its own";
  if ((pinwatch_features() & PINWATCH_HAS_MODULE) != 0) GTEST_SKIP() << "a miss asks the module";
  const long calls = count_system_calls([&](auto mark) {
    const FakeCache own;
    for (const bool is_counted : {false, true}) {
      if (is_counted) mark();
      const Owned whole(own, pool.at(), pool.bytes());
      const Owned part(own, pool.at(), 1);
    }
    mark();
  });
  EXPECT_EQ(calls, 0);
}

TEST_F(WhileLeased, ALookUpFindsAPoolsKeyByAnAddressAlone) {
  const auto look = [&] {
    return Held(cache, pool.at(3), 1, kAll, PINWATCH_WHILE_LEASED | PINWATCH_LOOKUP_ONLY);
  };
  Owned whole(cache, pool.at(), pool.bytes(), kWrite);
  EXPECT_EQ(look().keys(), std::vector{whole->lkey});
  whole.release();
  EXPECT_EQ(look().status, -ENOENT);
  EXPECT_EQ(Held(cache, pool.at(), 1, kAll, PINWATCH_WHILE_LEASED | PINWATCH_BYPASS_CACHE).status,
            -EINVAL);
}

TEST_F(WhileLeased, ItIsPinnedAndSharedWhateverTheCachesLimitsAndPolicy) {
  pinwatch_cache_options options = with_limit(kPage);
  options.max_region_bytes = kPage;
  options.odp = PINWATCH_ODP_PREFER;
  FakeCache small(options);
  small.has_odp = true;
  const Owned whole(small, pool.at(), pool.bytes());
  EXPECT_EQ(whole->kind, PINWATCH_KIND_UNCACHED);
  EXPECT_EQ(Owned(small, pool.at(1), 4 * kPage)->lkey, whole->lkey);
}

TEST_F(WhileLeased, AFailureLeavesNothingAndARefusedDeregistrationIsTriedAgain) {
  cache.before_register = [](const auto&) { return -EACCES; };
  EXPECT_EQ(Held(cache, pool.at(), kPage, kAll, PINWATCH_WHILE_LEASED).status, -EACCES);
  EXPECT_EQ(cache.stats().regions, 0U);
  cache.before_register = nullptr;
  std::atomic<int> refusals{1};
  cache.before_deregister = [&](const auto&) { return refusals-- > 0 ? -EBUSY : 0; };
  Owned(cache, pool.at(), kPage).release();
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_EQ(cache.live(), 0U);
}

TEST_F(WhileLeased, ThePoolOfAnEngineHasItInChunksOnSeveralCardsAlsoInTheBackground) {
  with_sources("none", [] {
    Rig rig(2);
    const Chunks chunks(3);
    const pinwatch_acquire_options owned = with_flags(PINWATCH_WHILE_LEASED);
    ASSERT_EQ(pinwatch_start_acquire(rig, chunks.at(), chunks.bytes(), kWrite, 1, &owned, 0), 0);
    EXPECT_TRUE(eventually([&] { return rig.live() == Counts{3, 0}; }));
    Held first(rig);
    Held both(rig, chunks.at(), chunks.bytes(), kAll, PINWATCH_WHILE_LEASED, kWrite);
    EXPECT_EQ(both.keys(), first.keys());
    Held across(rig, chunks.at(1) - 1, 2, kAll, PINWATCH_WHILE_LEASED);
    EXPECT_EQ(across.pieces().size(), 2U);
    EXPECT_EQ(rig.live(), (Counts{3, 3}));
    first.release();
    both.release();
    EXPECT_EQ(rig.live(), (Counts{2, 2}));
    across.release();
    EXPECT_EQ(rig.live(), (Counts{0, 0}));
  });
}

TEST_F(WhileLeased, ACacheCanGiveItToEachRequestWithARemoteRightAndCacheTheRest) {
  SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
  FakeCache safe(options_with(PINWATCH_REMOTE_WHILE_LEASED));
  const uint32_t local = safe.key(pool.at(), kPage, PINWATCH_LOCAL_WRITE);
  for (const uint32_t right :
       {PINWATCH_REMOTE_WRITE, PINWATCH_REMOTE_READ, PINWATCH_REMOTE_ATOMIC}) {
    Held whole(safe, pool.at(), pool.bytes(), kAll, 0, right);
    EXPECT_EQ(std::vector{safe.key(pool.at(1), 1, right)}, whole.keys());
    EXPECT_NE(Held(safe, pool.at(1), 1, kAll, PINWATCH_BYPASS_CACHE, right).keys(), whole.keys());
    whole.release();
    EXPECT_EQ(safe.live(), 1U);
  }
  EXPECT_EQ(safe.key(pool.at(), kPage, PINWATCH_LOCAL_WRITE), local);
}

// As a transport does that gives up the transfers which it has in flight.
TEST_F(WhileLeased, RemovingTheDomainEndsTheKeysOfAbandonedLeases) {
  Owned abandoned(cache, pool.at(), kPage, kWrite);
  EXPECT_EQ(cache.close(), -EBUSY);
  ASSERT_EQ(pinwatch_remove_domain(cache, 0), 0);
  EXPECT_EQ(cache.live(), 0U);
  cache.before_deregister = [](const auto&) { return ADD_FAILURE(), 0; };
  abandoned.release();
}

// Cached hits take slots in recycled regions, and other threads invalidate and deregister.
TEST_F(WhileLeased, TheKeyIsDeadAtTheReleaseWhateverOtherThreadsDo) {
  const Pages cached(1);
  std::atomic<bool> is_over{false};
  std::thread hitter([&] {
    while (!is_over) cache.key(cached.at());
  });
  std::thread invalidator([&] {
    while (!is_over) {
      pinwatch_invalidate(cache, pool.at(), kPage);
      pinwatch_invalidate(cache, cached.at(), kPage);
      pinwatch_fence(cache);
    }
  });
  int late = 0;
  for (int round = 0; round < 20000; ++round) {
    const uint32_t key = Owned(cache, pool.at(), kPage)->lkey;
    late += cache.is_live(key) ? 1 : 0;
  }
  is_over = true;
  hitter.join();
  invalidator.join();
  EXPECT_EQ(late, 0);
}

pinwatch_acquire_options described(uint64_t flags, uint32_t memory, int dmabuf = 0) {
  pinwatch_acquire_options options = with_flags(flags);
  options.memory = memory;
  options.dmabuf_fd = dmabuf;
  return options;
}

TEST(CallersMemory, EachChunkIsGivenItsKindAndItsOffsetInTheDmaBuf) {
  Rig rig(1, 1);
  const Chunks addresses(2);
  must(munmap(addresses.at(), addresses.bytes()) == 0, "munmap");
  const Descriptor file(memfd_create("stands for a dma-buf", 0));
  pinwatch_acquire_options options =
      described(PINWATCH_WHILE_LEASED | PINWATCH_DMABUF, PINWATCH_MEMORY_NEURON, file.get());
  options.device = 3;
  options.dmabuf_offset = 5 * kPage + 8;
  rig.cards[0].before_register = [&](const pinwatch_region& region) {
    EXPECT_EQ(region.memory, PINWATCH_MEMORY_NEURON);
    EXPECT_EQ(region.device, 3);
    EXPECT_EQ(region.dmabuf_fd, file.get());
    EXPECT_EQ(region.dmabuf_offset - 5 * kPage,
              static_cast<char*>(region.address) - addresses.at());
    return 0;
  };
  pinwatch_multi_lease held;
  ASSERT_EQ(pinwatch_acquire_multi(rig, addresses.at() + 8, kChunk, 0, kAll, &options, &held), 0);
  EXPECT_EQ(Held(rig, addresses.at(1), 4, kAll, PINWATCH_WHILE_LEASED).status, 0);
  EXPECT_EQ(rig.cards[0].registrations, 2U);
  EXPECT_EQ(rig.stats().gpu_bytes, kChunk);
  EXPECT_EQ(rig.stats().pinned_bytes, 0U);
  pinwatch_release(&held.lease);
  EXPECT_NE(fcntl(file.get(), F_GETFD), -1) << "it stays the caller's";
}

TEST(CallersMemory, ADescriptionThatCannotBeFollowedIsRefused) {
  const FakeCache cache;
  const Pages page(1);
  const auto error_of = [&](pinwatch_cache* with, const pinwatch_acquire_options& options) {
    pinwatch_lease lease;
    const int error = pinwatch_acquire_ex(with, page.at(), kPage, 0, &options, &lease);
    pinwatch_release(&lease);
    return error;
  };
  constexpr uint64_t kOwned = PINWATCH_WHILE_LEASED;
  EXPECT_EQ(error_of(cache, described(0, PINWATCH_MEMORY_ROCM)), -EINVAL);
  EXPECT_EQ(error_of(cache, described(PINWATCH_DMABUF, 0, 1)), -EINVAL);
  EXPECT_EQ(error_of(cache, described(kOwned, PINWATCH_MEMORY_NEURON + 1)), -EINVAL);
  EXPECT_EQ(error_of(cache, described(kOwned, 0, 1)), -EINVAL);
  EXPECT_EQ(error_of(cache, described(kOwned | PINWATCH_DMABUF, 0, -1)), -EBADF);
  EXPECT_EQ(cache.registrations, 0U);
  EXPECT_EQ(error_of(cache, described(PINWATCH_BYPASS_CACHE, PINWATCH_MEMORY_ROCM, -1)), 0);
  pinwatch_acquire_options older = described(0, UINT32_MAX, 1);
  older.size = offsetof(pinwatch_acquire_options, memory);
  EXPECT_EQ(error_of(cache, older), 0);
  SKIP_WITHOUT_IO_URING();
  const PinnedCache ring;
  EXPECT_EQ(error_of(ring, described(kOwned, PINWATCH_MEMORY_ROCM)), -EOPNOTSUPP);
  EXPECT_EQ(error_of(ring, described(kOwned | PINWATCH_DMABUF, 0, 1)), -EOPNOTSUPP);
}

}  // namespace
}  // namespace pinwatch::test
