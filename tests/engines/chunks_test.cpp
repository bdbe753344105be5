// Buffers that are larger than a chunk.
#include <liburing.h>

#include <pinwatch/pinwatch.hpp>

#include "base/linux/descriptor.h"
#include "tests/engines/rig.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

TEST(Chunks, ThePiecesAreExactlyTheBytesThatWereAskedFor) {
  Rig rig(2);
  const Chunks pool(4);
  const Held held(rig, pool.at() + 100, pool.bytes() - 300);
  ASSERT_EQ(held.pieces().size(), 4U);
  char* next = pool.at() + 100;
  for (const pinwatch_piece& piece : held.pieces()) {
    EXPECT_EQ(piece.address, next);
    EXPECT_EQ(piece.region->length, kChunk);
    EXPECT_TRUE(extent_of(*piece.region).contains(Range::clamped(address_of(next), piece.length)));
    EXPECT_TRUE(rig.cards[1].is_live(piece.keys[1].lkey));
    next += piece.length;
  }
  EXPECT_EQ(next, pool.at(4) - 200);
  EXPECT_EQ(rig.close(), -EBUSY);
}

TEST(Chunks, ATransferInAPoolIsAHitAlsoAcrossAnEdge) {
  Rig rig(2);
  const Chunks pool(3);
  const auto keys = Held(rig, pool.at(), pool.bytes()).keys();
  EXPECT_EQ(Held(rig, pool.at(), pool.bytes(), kAll, PINWATCH_NO_WAIT).keys(), keys);
  EXPECT_EQ(Held(rig, pool.at(1) + 5, 10).keys(), std::vector{keys[1]});
  EXPECT_EQ(Held(rig, pool.at(2) - 5, 10).keys(), (std::vector{keys[1], keys[2]}));
  EXPECT_EQ(Lease(rig, pool.at(2), kPage)->lkey, keys[2]);
  EXPECT_EQ(rig.live(), (Counts{3, 3}));
}

TEST(Chunks, ASmallBufferOnAnEdgeIsOnePieceAndNoChunkIsMerged) {
  Rig rig(1);
  const Chunks pool(2);
  EXPECT_EQ(Held(rig, pool.at(1) - kPage, 2 * kPage).pieces().size(), 1U);
  const auto keys = Held(rig, pool.at(), pool.bytes()).keys();
  EXPECT_EQ(Lease(rig, pool.at() + kPage, 2 * kChunk - 2 * kPage)->length, 2 * kChunk - 2 * kPage);
  EXPECT_EQ(Held(rig, pool.at(), pool.bytes()).keys(), keys);
}

TEST(Chunks, UnmappingAPartDropsOnlyItsChunks) {
  Rig rig(2);
  const Chunks pool(5);
  const auto before = Held(rig, pool.at(), pool.bytes()).keys(1);
  munmap(pool.at(2) - kPage, 2 * kPage);
  EXPECT_EQ(pinwatch_fence(rig), 0);
  EXPECT_EQ(rig.live(), (Counts{3, 3}));
  EXPECT_EQ(Held(rig, pool.at(), pool.bytes()).status, -EFAULT);
  map_again(pool.at(2) - kPage, 2 * kPage);
  EXPECT_EQ(Held(rig, pool.at(), pool.bytes(), kAll, PINWATCH_LOOKUP_ONLY).status, -ENOENT);
  const auto after = Held(rig, pool.at(), pool.bytes()).keys(1);
  for (size_t chunk = 0; chunk < 5; ++chunk) {
    EXPECT_EQ(after.at(chunk) == before.at(chunk), chunk != 1 && chunk != 2) << chunk;
  }
}

TEST(Chunks, TheyAreRegisteredByAsManyThreadsAsAllowedAndNoMore) {
  Rig rig(1, 3);
  const Chunks pool(12);
  Stop stop;
  rig.cards[0].before_register = [&](auto&) { return stop.pass(); };
  const std::jthread caller([&] { EXPECT_EQ(Held(rig, pool.at(), pool.bytes()).status, 0); });
  EXPECT_TRUE(stop.is_reached_by(3));
  sys::sleep_for(50 * sys::kMillisecond);
  EXPECT_EQ(stop.arrived(), 3);
  stop.open();
}

TEST(Chunks, NoneIsLargerThanTheLimitOfARegion) {
  auto options = default_options();
  options.max_region_bytes = 5 * kPage;
  Rig rig(1, 2, options);
  const Chunks pool(1);
  const Held held(rig, pool.at(), pool.bytes());
  EXPECT_EQ(held.pieces().size(), kChunkPages / 4);
  EXPECT_EQ(held.lease.first.region->kind, PINWATCH_KIND_PINNED);
}

TEST(Chunks, APoolBeyondTheCachesLimitIsLeasedWholeAndEvictedAfterwards) {
  auto options = default_options();
  options.max_pinned_bytes = 2 * kChunk;
  Rig rig(2, 2, options);
  const Chunks pool(6);
  Held held(rig, pool.at(), pool.bytes());
  EXPECT_EQ(rig.live(), (Counts{6, 6}));
  held.release();
  EXPECT_TRUE(eventually([&] { return rig.live() == Counts{2, 2}; }));
}

TEST(Chunks, WhatCannotBePinnedIsPaged) {
  Rig rig(1);
  rig.cards[0].has_odp = true;
  rig.cards[0].before_register = [](auto& region) {
    return region.kind == PINWATCH_KIND_ODP ? 0 : -ENOMEM;
  };
  const Chunks pool(4);
  EXPECT_EQ(Held(rig, pool.at(), 2 * kChunk).lease.first.region->kind, PINWATCH_KIND_ODP);
  ASSERT_EQ(rig.start(pool.at(2), 2 * kChunk), 0);
  EXPECT_EQ(Held(rig).pieces().size(), 2U);
}

TEST(Chunks, ABackendMayAskForTheBufferThatItIsRegistering) {
  Rig rig(2);
  const Chunks pool(2);
  rig.cards[0].before_register = [&](auto&) {
    return Held(rig, pool.at(), pool.bytes(), 0b10).status;
  };
  EXPECT_EQ(Held(rig, pool.at(), pool.bytes()).status, 0);
}

// These chunks are large enough to be pinned in other rings, on a kernel that can clone them. Each
// other buffer of the table must survive that.
TEST(Chunks, RealPagesArriveThroughEachPiece) {
  SKIP_WITHOUT_IO_URING();
  constexpr size_t kLarge = 16 * kMiB;
  loopback::IoUring ring;
  auto options = default_options();
  options.max_pinned_bytes = SIZE_MAX;
  Rig rig(0, 4, options, kLarge);
  ASSERT_EQ(pinwatch_add_domain_io_uring(rig, ring.descriptor()), 0);
  const Pages pool(4 * kLarge / kPage);
  const size_t descriptors = count_entries("/proc/self/fd");
  for (int round = 0; round < 2; ++round) {
    const Held held(rig, pool.at(), pool.bytes());
    if (held.status == -ENOMEM) GTEST_SKIP() << "cannot lock 64 MiB";
    ASSERT_GE(held.pieces().size(), 4U);
    EXPECT_TRUE(eventually([&] { return pinned_bytes_of(ring) == pool.bytes(); }));
    for (const pinwatch_piece& piece : held.pieces()) {
      char* const last = static_cast<char*>(piece.address) + piece.length - kPage;
      EXPECT_TRUE(arrives(ring, last, kPage, piece.keys[0].lkey));
    }
    map(pool.at(kLarge / kPage), kLarge, kAnonymous | MAP_FIXED);
  }
  EXPECT_EQ(count_entries("/proc/self/fd"), descriptors);
  EXPECT_EQ(pinwatch_flush(rig), 0);
  EXPECT_EQ(pinned_bytes_of(ring), 0U);
}

TEST(Chunks, TheCxxHeaderWalksThemAndReadsCompletions) {
  static_assert(std::ranges::forward_range<pinwatch::MultiLease>);
  std::array<FakeDevice, 2> cards;
  auto cache = pinwatch::Cache::without_domains(default_options(), kChunk, 2);
  for (FakeDevice& card : cards) cache.add_domain(card.backend());
  const Chunks pool(3);
  const std::span buffer(pool.at(), pool.bytes());
  std::error_code error;
  pinwatch::MultiLease lease = cache.try_acquire_multi(buffer, 0, kAll, PINWATCH_NO_WAIT, error);
  EXPECT_EQ(error.value(), EAGAIN);
  EXPECT_TRUE(!lease && lease.begin() == lease.end());
  EXPECT_FALSE(cache.read_completion());
  EXPECT_EQ(cache.try_start_acquire(buffer, 0, 0b100, 8).value(), ENODEV);
  cache.start_acquire(buffer, 0, 0b10, 9);
  std::optional<pinwatch::Completion> completion;
  ASSERT_TRUE(eventually([&] { return (completion = cache.read_completion()).has_value(); }));
  EXPECT_TRUE(completion->cookie == 9 && !completion->error && completion->lease.domains() == 0b10);
  completion.reset();
  lease = cache.acquire_multi(buffer, 0);
  EXPECT_EQ(std::ranges::distance(lease), 3);
  cache.remove_domain(1);
  EXPECT_THROW(cache.remove_domain(1), std::system_error);
  EXPECT_THROW(cache.close(), std::system_error);
  lease.release();
  cache.close();
}

}  // namespace
}  // namespace pinwatch::test
