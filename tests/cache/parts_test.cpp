// The classes that keep a cache's records, each without a cache. Their regions are never
// registered.
#include <gtest/gtest.h>

#include <deque>
#include <thread>

#include "base/containers/handoff_stack.h"
#include "cache/index.h"
#include "cache/leases/leases.h"
#include "cache/reclaim/eviction.h"
#include "cache/reclaim/ledger.h"
#include "runtime/pin_budget.h"
#include "tests/support/memory.h"

namespace pinwatch::cache {
namespace {

using test::kPage;

class CacheParts : public testing::Test {
 protected:
  void TearDown() override { arena.unmap_all(); }

  Region& region(size_t first_page, size_t pages = 1, uint32_t access = 0) {
    Region& made = *arena.create<Region>();
    made.table.add(kFirstDomain);
    const Range extent = Range::clamped(first_page * kPage, pages * kPage);
    EXPECT_TRUE(made.begin(
        {extent, access, Shape::kPages, 0, PINWATCH_KIND_PINNED, Lifetime::kUntilPagesChange},
        {.bytes = extent}));
    return made;
  }

  Region& retired(size_t first_page) {
    Region& made = region(first_page);
    made.stage = Stage::kRetiredInSlot;
    return made;
  }

  static Request request(size_t page, uint32_t access = 0) {
    return {Range::clamped(page * kPage, 1), access, access};
  }
  static RegionIndex& new_index() { return *new (map_private(sizeof(RegionIndex))) RegionIndex; }
  static ThreadSlots& slots() { return own_slots() != nullptr ? *own_slots() : *claim_own_slots(); }
  static void scan_all(Leases& leases) {
    leases.scan_all_slots(Leases::Scan::kPlain, [](Region& /*found*/) {});
  }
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
  four.stage = Stage::kIdle;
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
  writable.stage = Stage::kIdle;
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
  EXPECT_EQ(order.oldest(order.advance_clock(), any), regions[0]);
  order.stamp(*regions[0], slow_path.word(), false);
  EXPECT_EQ(order.oldest(order.advance_clock(), any), regions[1]);
  order.remove(*regions[1]);
  EXPECT_EQ(order.oldest(order.advance_clock(), any), regions[0]);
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

TEST_F(CacheParts, LeasesAreFoundInSlots) {
  Leases leases(arena);
  Region& hit = region(1, 3);
  Region& missed = region(9);
  Slot& slot = *slots().any_free();
  pinwatch_lease lease{};
  slot.reserve(&hit);
  leases.finish_hit(slots(), slot, hit, lease);
  std::vector<Region*> found;
  leases.scan_all_slots(Leases::Scan::kPlain, [&](Region& one) { found.push_back(&one); });
  EXPECT_EQ(found, std::vector{&hit});
  EXPECT_TRUE(leases.in_slot(hit) && !leases.in_slot(missed));
  EXPECT_EQ(leases.hits(), 1U);
  pinwatch_release(&lease);
  scan_all(leases);
  EXPECT_FALSE(leases.in_slot(hit));

  leases.close();
}

TEST_F(CacheParts, AScanThatFindsARetiredRegionInASlotCallsForAnotherBarrier) {
  Leases leases(arena);
  Slot& slot = *slots().any_free();
  slot.reserve(&retired(1));
  scan_all(leases);
  EXPECT_TRUE(leases.has_requested_wake_up());
  leases.scan_new_slots_behind_barrier(Leases::Scan::kPlain);
  EXPECT_FALSE(leases.has_requested_wake_up());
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
  scan_all(leases);
  take(recent, held[0]);
  EXPECT_LT(leases.scan_new_slots_behind_barrier(Leases::Scan::kPlain), 300U);
  EXPECT_TRUE(leases.in_slot(old) && leases.in_slot(recent));
  for (pinwatch_lease& lease : held) pinwatch_release(&lease);
  scan_all(leases);
  EXPECT_FALSE(leases.in_slot(old) || leases.in_slot(recent));
  leases.close();
}

TEST_F(CacheParts, TheLedgerCountsARegionOnceInEachStage) {
  cache::Setup setup;
  setup.max_regions = 1;
  setup.max_pinned_bytes = 4 * kPage;
  setup.shares_budget = true;
  EvictionOrder order;
  Ledger ledger(setup, order);
  Region& stays = region(1, 2);
  Region& goes = region(5, 3);
  for (Region* one : {&stays, &goes}) {
    ledger.move(*one, Stage::kLeased);
    ledger.recharge(*one);
  }
  using enum Stage;
  for (const Stage stage : {kLeased, kReleased, kIdle, kInSlot, kRetiredLeased, kAwaitsBarrier,
                            kRetiredInSlot, kUnleased, kDeregistering, kRefused}) {
    ledger.move(goes, stage);
    const bool is_leaving = stage == kUnleased || stage == kDeregistering;
    EXPECT_EQ(ledger.total().bytes, 5 * kPage);
    EXPECT_EQ(ledger.idle_bytes(), stage == kReleased || stage == kIdle ? 3 * kPage : 0);
    EXPECT_EQ(ledger.excess().bytes, is_leaving ? 0 : kPage);
    EXPECT_EQ(ledger.excess().regions, is_leaving ? 0U : 1U);
    EXPECT_TRUE(ledger.is_over_limits());
    EXPECT_EQ(pin_budget::used.load(), (stage <= kInSlot ? 5 : 2) * kPage);
    EXPECT_EQ(pin_budget::used.load() + pin_budget::retired.load(), 5 * kPage);
  }
  ledger.move(goes, kUnused);
  EXPECT_FALSE(ledger.is_over_limits());

  stays.huge_pages.bytes = 3 * kPage;
  ledger.recharge(stays);
  EXPECT_EQ(stays.lifetime, Lifetime::kWhileLeased) << "it alone exceeds a limit";
  EXPECT_EQ(ledger.total().bytes, 5 * kPage);
  EXPECT_FALSE(ledger.is_over_limits());
  ledger.move(stays, kUnused);
  EXPECT_TRUE(ledger.total().empty());
  EXPECT_EQ(pin_budget::used.load() + pin_budget::retired.load(), 0U);
}

// A table starts with entries for 4 GiB.
TEST_F(CacheParts, TheIndexGrowsWhenTwoRegionsWouldShareAnEntry) {
  RegionIndex& index = new_index();
  for (const size_t distance : {size_t{4} << 30, size_t{64} << 30}) {
    const std::array pages{size_t{10}, 10 + distance / kPage};
    const std::array regions{&region(pages[0]), &region(pages[1])};
    for (const size_t turn : {0U, 1U, 0U}) {
      index.make_candidate(*regions.at(turn), request(pages.at(turn)), arena);
    }
    EXPECT_EQ(index.candidate(pages[0] * kPage, 0), regions[0]);
    EXPECT_EQ(index.candidate(pages[1] * kPage, 0), regions[1]);
  }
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
