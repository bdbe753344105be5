// Each structure against a plain model, on random operations.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <deque>
#include <map>
#include <set>

#include "base/containers/address_filter.h"
#include "base/containers/interval_tree.h"
#include "base/containers/radix_table.h"
#include "tests/support/random.h"

namespace pinwatch::test {
namespace {

constexpr uintptr_t kUnit = 4096;

// Short and long ranges around a boundary between nodes at every level.
Range some_pages(uintptr_t boundary) {
  const uintptr_t start = boundary - 1100 * kUnit + below(2200) * kUnit;
  return Range::clamped(start, (1 + below(below(2) == 0 ? 8 : 1500)) * kUnit);
}

struct ScopedArena : Arena {
  ~ScopedArena() { unmap_all(); }
};

struct Item : IntervalNode<Item> {};

RC_GTEST_PROP(IntervalTree, FindsWhatAListFinds, ()) {
  std::deque<Item> items;
  std::set<Item*> model;
  IntervalTree<Item> tree;
  const auto some_range = [] { return Range::clamped(below(200), 1 + below(30)); };
  for (size_t step = below(150); step > 0; --step) {
    if (!model.empty() && below(3) == 0) {
      Item* victim = *std::next(model.begin(), static_cast<long>(below(model.size())));
      tree.remove(*victim);
      model.erase(victim);
    } else {
      items.emplace_back().key = some_range();
      tree.insert(items.back());
      model.insert(&items.back());
    }
    const Range query = some_range();
    std::set<Item*> expected;
    std::set<uintptr_t> expected_gaps;
    for (uintptr_t point = query.start; point < query.end; ++point) expected_gaps.insert(point);
    for (Item* item : model) {
      if (item->key.overlaps(query)) expected.insert(item);
      for (uintptr_t point = item->key.start; point < item->key.end; ++point) {
        expected_gaps.erase(point);
      }
    }
    std::set<Item*> found;
    uintptr_t previous = 0;
    tree.for_each(query, [&](Item& item) {
      RC_ASSERT(std::exchange(previous, item.key.start) <= item.key.start);
      RC_ASSERT(found.insert(&item).second);
    });
    RC_ASSERT((found == expected));
    RC_ASSERT(tree.first(query) == tree.find(query, [](const Item&) { return true; }));
    std::set<uintptr_t> gaps;
    tree.for_each_gap(
        query, [](const Item& item) { return item.key; },
        [&](Range gap) {
          for (uintptr_t point = gap.start; point < gap.end; ++point) gaps.insert(point);
        });
    RC_ASSERT(gaps == expected_gaps);
  }
}

RC_GTEST_PROP(AddressFilter, OverlooksNoRangeAndKeepsNone, ()) {
  constexpr uintptr_t kBoundary = uintptr_t{1} << 37;
  AddressFilter<4 * kUnit, 64> filter;  // so that blocks share counters, and some ranges have all
  std::deque<Range> model;
  for (size_t step = below(30); step > 0; --step) {
    if (model.empty() || below(2) == 0) {
      filter.add(model.emplace_back(some_pages(kBoundary)));
    } else {
      filter.remove(model.front());
      model.pop_front();
    }
    for (const Range range : model) {
      RC_ASSERT(filter.may_overlap(Range::clamped(range.start + below(range.size()), 1)));
      RC_ASSERT(filter.may_overlap({range.start - 1000 * kUnit, range.start + 1}));
    }
    RC_ASSERT(filter.may_overlap(Range::everything()) == !model.empty());
  }
}

RC_GTEST_PROP(RadixTable, MapsEachKeyToItsLastItem, ()) {
  using Table = RadixTable<Range>;
  constexpr uintptr_t kBoundary = 1 << 20;  // where keys wrap round
  ScopedArena arena;
  auto* table = arena.create<Table>();
  std::deque<Range> items;
  std::map<uintptr_t, Range*> model;
  for (size_t step = below(20); step > 0; --step) {
    if (!items.empty() && below(3) == 0) {
      Range* victim = &items[below(items.size())];
      table->remove(*victim, victim);
      std::erase_if(model, [&](const auto& entry) { return entry.second == victim; });
    } else {
      Range& item = items.emplace_back(some_pages(kBoundary * kUnit).units());
      table->insert(item, &item, arena);
      for (uintptr_t key = item.start; key < item.end; ++key) model[key] = &item;
    }
    size_t wrong = 0;
    for (uint32_t key = kBoundary - 1200; key < kBoundary + 2700; ++key) {
      const auto expected = model.find(key);
      if (table->find(key) != (expected != model.end() ? expected->second : nullptr)) ++wrong;
    }
    RC_ASSERT(wrong == 0U);
  }
}

TEST(AddressFilter, RulesOutTheBlocksBesideARange) {
  AddressFilter<kUnit, 64> filter;
  filter.add({8 * kUnit, 10 * kUnit});
  EXPECT_FALSE(filter.may_overlap({0, 8 * kUnit}));
  EXPECT_FALSE(filter.may_overlap({10 * kUnit, 64 * kUnit}));
  EXPECT_FALSE(filter.may_overlap({9 * kUnit, 9 * kUnit}));
}

TEST(Range, RefusesWhatIsEmptyOrWraps) {
  EXPECT_FALSE(Range::checked(pointer_to(kUnit), 0));
  EXPECT_FALSE(Range::checked(pointer_to(kUnit), SIZE_MAX));
  EXPECT_FALSE(Range::checked(pointer_to(UINTPTR_MAX - 10), 5));
  EXPECT_EQ(Range::checked(pointer_to(kUnit), 5), (Range{kUnit, kUnit + 5}));
}

}  // namespace
}  // namespace pinwatch::test
