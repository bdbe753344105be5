#pragma once

#include "cache/reclaim/eviction.h"
#include "cache/setup.h"

namespace pinwatch::cache {

// A cache's regions by their stage, and the one place where their bytes are counted: for the
// statistics, for the cache's limits, and for the pin budget of the process. Each region has one
// charge. Only idle_bytes() may be called without the cache's lock.
class Ledger {
 public:
  using Regions = List<Region, &Region::link_in_stage>;

  Ledger(const Setup& setup, EvictionOrder& order) : setup_(setup), order_(order) {}

  // A region is charged while its stage is not kUnused.
  void move(Region& region, Stage to);
  // Call it after a region's domains or huge pages have changed. A region that alone exceeds a
  // limit lasts only while it is leased from then on.
  void recharge(Region& region);

  [[nodiscard]] const Regions& regions_in(Stage stage) const { return account(stage).regions; }
  [[nodiscard]] Amount amount_in(Stage stage) const { return account(stage).amount; }
  [[nodiscard]] bool has(Stage stage) const { return !regions_in(stage).empty(); }
  // `visit` may move its region to a stage outside the span.
  template <class Visit>
  void for_each(Stage first, Stage last, Visit visit) const {
    for (const Account& one : std::span(&account(first), &account(last) + 1)) {
      one.regions.for_each(visit);
    }
  }

  [[nodiscard]] Amount total() const { return total_; }
  // The bytes that eviction could free, as far as the last scan of the lease slots has shown.
  [[nodiscard]] size_t idle_bytes() const { return idle_bytes_.load(std::memory_order_relaxed); }

  void set_max_regions(size_t most) { limits_.regions = most; }
  [[nodiscard]] Amount limits() const { return limits_; }
  [[nodiscard]] bool is_over_limits() const { return !(limited_ - limits_).empty(); }
  // What is over the limits once the regions that no lease holds have been deregistered.
  [[nodiscard]] Amount excess() const { return limited_ - leaving_ - limits_; }
  [[nodiscard]] bool is_near_limits() const { return !(limited_ + limited_ - limits_).empty(); }

 private:
  struct Account {
    Regions regions;
    Amount amount;
  };

  [[nodiscard]] const Account& account(Stage stage) const {
    return accounts_[static_cast<size_t>(stage)];
  }
  [[nodiscard]] Amount charge_for(const Region& region) const;
  template <class Change>
  void update(Region& region, Change change);
  void count(const Region& region, size_t sign);

  const Setup& setup_;
  EvictionOrder& order_;
  Amount limits_{setup_.max_regions, setup_.max_pinned_bytes, setup_.max_gpu_bytes};
  Amount total_;
  Amount limited_;  // of the regions that count against the limits
  Amount leaving_;  // of those among them that are unleased or being deregistered
  std::atomic<size_t> idle_bytes_{0};  // relaxed
  std::array<Account, static_cast<size_t>(Stage::kRefused) + 1> accounts_{};
};

}  // namespace pinwatch::cache
