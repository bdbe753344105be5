// The classes that keep a cache's records, each without a cache. Their regions are never
// registered.
#include <gtest/gtest.h>

#include <deque>
#include <thread>

#include "base/containers/handoff_stack.h"
#include "cache/eviction.h"
#include "cache/index.h"
#include "cache/leases/leases.h"
#include "cache/reclaimer.h"
#include "tests/support/memory.h"

namespace pinwatch::cache {
namespace {

using test::kPage;

class CacheParts : public testing::Test {
 protected:
  void TearDown() override { arena.unmap_all(); }

  Region& region(size_t first_page, size_t pages = 1, uint32_t access = 0) {
    Region& made = *arena.create<Region>();
    made.address = pointer_to(first_page * kPage);
    made.length = pages * kPage;
    made.access = access;
    made.table.add(kFirstDomain);
    made.leave_unarmed();
    EXPECT_TRUE(made.publish_for_hits({.bytes = made.extent()}));
    return made;
  }

  Region& retired(size_t first_page) {
    Region& made = region(first_page);
    made.stage = Region::Stage::kRetired;
    return made;
  }

  static Request request(size_t page, uint32_t access = 0) {
    return {Range::clamped(page * kPage, 1), access, access};
  }
  static RegionIndex& new_index() { return *new (map_private(sizeof(RegionIndex))) RegionIndex; }
  static ThreadSlots& slots() { return own_slots() != nullptr ? *own_slots() : *claim_own_slots(); }
  static bool any(const Region& /*region*/) { return true; }

  Arena arena;
};

TEST_F(CacheParts, TheIndexFindsARegionByAnyOfItsPagesUntilItIsRemoved) {
  RegionIndex& index = new_index();
  Region& four = region(10, 4);
  index.insert(four);
  index.make_candidate(four, request(10), arena);
  EXPECT_EQ(index.candidate(13 * kPage, 0), &four);
  EXPECT_EQ(index.candidate(14 * kPage, 0), nullptr);
  EXPECT_EQ(index.find(request(12)), &four);
  EXPECT_EQ(index.find(request(12, PINWATCH_REMOTE_READ)), nullptr);
  four.invalidate();
  EXPECT_EQ(index.find(request(12)), nullptr);
  index.remove(four);
  EXPECT_EQ(index.candidate(13 * kPage, 0), nullptr);
}

TEST_F(CacheParts, TheIndexForgetsAWritableRegionUnderBothSetsOfRights) {
  RegionIndex& index = new_index();
  Region& writable = region(10, 1, PINWATCH_LOCAL_WRITE);
  index.insert(writable);
  index.make_candidate(writable, request(10, PINWATCH_LOCAL_WRITE), arena);
  ASSERT_EQ(index.find(request(10)), &writable);
  index.make_candidate(writable, request(10), arena);
  EXPECT_EQ(index.candidate(10 * kPage, 0), &writable);
  writable.invalidate();
  index.remove(writable);
  EXPECT_EQ(index.candidate(10 * kPage, 0), nullptr);
  EXPECT_EQ(index.candidate(10 * kPage, PINWATCH_LOCAL_WRITE), nullptr);
}

TEST_F(CacheParts, AHitMovesARegionToTheBackOfTheEvictionOrder) {
  EvictionOrder order;
  const std::array regions{&region(1), &region(2, 2)};
  for (Region* one : regions) {
    one->last_used = order.advance_clock();
    order.add(*one);
  }
  EXPECT_EQ(order.bytes(), 3 * kPage);
  EXPECT_EQ(order.oldest(order.advance_clock(), any), regions[0]);
  order.stamp(*regions[0], slow_path.word(), false);
  EXPECT_EQ(order.oldest(order.advance_clock(), any), regions[1]);
  order.remove(*regions[1]);
  EXPECT_EQ(order.oldest(order.advance_clock(), any), regions[0]);
  EXPECT_EQ(order.bytes(), kPage);
}

TEST_F(CacheParts, AStampOpensTheFastPathOnlyUntilTheClockAdvancesAndNeverWithAFlagRaised) {
  EvictionOrder order;
  Region& one = region(1);
  const uint64_t clear = round_down(slow_path.word(), SlowPathFlags::kOneEpoch);
  order.stamp(one, clear | SlowPathFlags::kAlwaysProbe, false);
  EXPECT_EQ(one.flags_seen, SlowPathFlags::kNeverSeen);
  order.stamp(one, clear, false);
  EXPECT_EQ(one.flags_seen, clear);
  order.advance_clock();
  EXPECT_NE(one.flags_seen, round_down(slow_path.word(), SlowPathFlags::kOneEpoch));
}

// 2^40 advances are 13 days of a million misses a second, and 2^55 are over a thousand years.
TEST_F(CacheParts, TheEvictionOrderHoldsInAVeryOldCache) {
  for (const int bits : {40, 55}) {
    EvictionOrder order((uint64_t{1} << bits) - 4);
    std::array<Region*, 8> regions{};
    for (Region*& one : regions) {
      one = &region(1);
      one->last_used = order.advance_clock();
      order.add(*one);
    }
    order.stamp(*regions[0], slow_path.word(), true);
    std::rotate(regions.begin(), regions.begin() + 1, regions.end());
    for (Region* one : regions) {
      EXPECT_EQ(order.oldest(order.advance_clock(), any), one);
      order.remove(*one);
    }
  }
}

TEST_F(CacheParts, LeasesAreFoundInSlotsAndByCount) {
  Leases leases(arena);
  Region& hit = region(1, 3);
  Region& missed = region(9);
  hit.stage = missed.stage = Region::Stage::kIndexed;
  Slot& slot = *slots().any_free();
  pinwatch_lease lease{};
  slot.reserve(&hit);
  leases.finish_hit(slots(), slot, hit, lease);
  leases.look();
  EXPECT_EQ(leases.bytes_in_slots(), 3 * kPage);
  EXPECT_TRUE(leases.in_slot(hit) && !leases.in_slot(missed) && leases.any());
  EXPECT_EQ(leases.hits(), 1U);
  pinwatch_release(&lease);
  leases.look();
  EXPECT_EQ(leases.bytes_in_slots(), 0U);
  EXPECT_FALSE(leases.in_slot(hit) || leases.any());

  EXPECT_TRUE(leases.add_counted(missed));
  EXPECT_FALSE(leases.add_counted(missed));
  EXPECT_FALSE(leases.remove_counted(missed));
  EXPECT_TRUE(leases.any());
  EXPECT_TRUE(leases.remove_counted(missed));
  EXPECT_FALSE(leases.remove_counted(missed) || leases.any());
  leases.close();
}

TEST_F(CacheParts, AScanThatFindsARetiredRegionInASlotCallsForAnotherBarrier) {
  Leases leases(arena);
  Slot& slot = *slots().any_free();
  slot.reserve(&retired(1));
  leases.look();
  EXPECT_TRUE(leases.needs_barrier());
  leases.scan_new(Leases::Scan::kPlain);
  EXPECT_FALSE(leases.needs_barrier());
  slot.release();
  leases.close();
}

TEST_F(CacheParts, AScanVisitsOnlyTheLeasesThatAreNewAndRemembersTheOthers) {
  Leases leases(arena);
  Region& old = region(1);
  Region& recent = region(2);
  std::vector<pinwatch_lease> held(3001);
  const auto take = [&](Region& one, pinwatch_lease& lease) {
    Slot& slot = *slots().any_free();
    slot.reserve(&one);
    leases.finish_hit(slots(), slot, one, lease);
  };
  for (size_t index = 1; index < held.size(); ++index) take(old, held[index]);
  leases.look();
  take(recent, held[0]);
  const uint64_t work = leases.work();
  leases.scan_new(Leases::Scan::kPlain);
  EXPECT_LT(leases.work() - work, 300U);
  EXPECT_TRUE(leases.in_slot(old) && leases.in_slot(recent));
  for (pinwatch_lease& lease : held) pinwatch_release(&lease);
  leases.look();
  EXPECT_FALSE(leases.in_slot(old) || leases.in_slot(recent));
  leases.close();
}

TEST_F(CacheParts, TheReclaimerSparesLeasedRegionsAndRetriesFailedOnes) {
  Reclaimer reclaimer;
  CacheLock lock;
  CacheGuard guard(lock);
  const std::array regions{&retired(1), &retired(2), &retired(3)};
  for (Region* one : regions) reclaimer.add_retired(*one);
  std::array<int, 4> results{1, 1, 1, 1};  // by page
  const auto run = [&](Reclaimer::Batch& batch, const Region* failing) {
    const auto deregister = [&](Region& one) {
      return guard.owns_lock() || &one == failing ? -EIO : 0;
    };
    return reclaimer.run(guard, batch, deregister, [&](Region& one, int result) {
      results.at(one.extent().start / kPage) = result;
    });
  };
  Reclaimer::Batch batch;
  reclaimer.take_retired(batch, [&](const Region& one) { return &one == regions[0]; });
  EXPECT_EQ(reclaimer.leaving().bytes, 2 * kPage);
  EXPECT_EQ(run(batch, regions[2]), -EIO);
  EXPECT_EQ(results, (std::array{1, 1, 0, -EIO}));
  EXPECT_TRUE(reclaimer.has_retired() && reclaimer.leaving().empty());

  reclaimer.schedule_retry(0);
  EXPECT_EQ(reclaimer.next_retry(), 100 * sys::kMillisecond);
  reclaimer.schedule_retry(reclaimer.next_retry());
  EXPECT_EQ(reclaimer.next_retry(), 300 * sys::kMillisecond);
  EXPECT_EQ(reclaimer.pending_error(), -EIO);
  reclaimer.take_failed(batch, 1);
  EXPECT_EQ(run(batch, nullptr), 0);
  EXPECT_EQ(reclaimer.pending_error(), 0);
}

TEST(HandoffStack, EachItemArrivesOnceWhileOthersPush) {
  struct Item {
    Item* next_in_stack = nullptr;
    int arrivals = 0;
  };
  constexpr size_t kEach = 20000;
  std::array<std::deque<Item>, 3> items;
  HandoffStack<Item> stack;
  std::vector<std::jthread> producers;
  producers.reserve(items.size());
  for (std::deque<Item>& own : items) {
    producers.emplace_back([&] {
      for (size_t count = 0; count < kEach; ++count) stack.push(own.emplace_back());
    });
  }
  size_t arrived = 0;
  EXPECT_TRUE(test::eventually([&] {
    stack.drain([&](Item& item) { arrived += ++item.arrivals == 1 ? 1 : kEach; });
    return arrived >= items.size() * kEach;
  }));
  EXPECT_EQ(arrived, items.size() * kEach);
  EXPECT_EQ(stack.top(), nullptr);
}

}  // namespace
}  // namespace pinwatch::cache
