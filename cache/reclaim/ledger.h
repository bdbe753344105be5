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
  // Of the regions that count against the limits.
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
  [[nodiscard]] bool is_over_limits() const { return !limited_.beyond(limits_).empty(); }
  // What is over the limits once the regions that no lease holds have been deregistered.
  [[nodiscard]] Amount excess() const {
    return (limited_ - amount_in(Stage::kUnleased) - amount_in(Stage::kDeregistering))
        .beyond(limits_);
  }
  [[nodiscard]] bool is_near_limits() const {
    return !(limited_ + limited_).beyond(limits_).empty();
  }

 private:
  struct Account {
    Regions regions;
    Amount amount;
  };

  [[nodiscard]] const Account& account(Stage stage) const {
    return accounts_[static_cast<size_t>(stage)];
  }
  Account& account(Stage stage) { return accounts_[static_cast<size_t>(stage)]; }
  void set_charge(Region& region, Amount charge);
  void add_to_budget(const Region& region, bool is_indexed, size_t bytes) const;
  void show_idle_bytes() {
    idle_bytes_.store(amount_in(Stage::kReleased).bytes + amount_in(Stage::kIdle).bytes,
                      std::memory_order_relaxed);
  }

  const Setup& setup_;
  EvictionOrder& order_;
  Amount limits_{setup_.max_regions, setup_.max_pinned_bytes, setup_.max_gpu_bytes};
  Amount total_;
  Amount limited_;  // of the regions that count against the limits
  size_t pinning_regions_ = 0;
  std::atomic<size_t> idle_bytes_{0};  // relaxed
  std::array<Account, static_cast<size_t>(Stage::kRefused) + 1> accounts_{};
};

}  // namespace pinwatch::cache
