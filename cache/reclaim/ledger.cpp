#include "cache/reclaim/ledger.h"

#include "runtime/fork_pins.h"
#include "runtime/pin_budget.h"

namespace pinwatch::cache {
namespace {

constexpr size_t kAdd = 1;
constexpr size_t kSubtract = SIZE_MAX;  // minus one, as unsigned numbers wrap

// What a region adds to the counts that all caches of the process share.
struct Share {
  size_t used = 0;
  size_t retired = 0;
  size_t pinning_regions = 0;
};

Share share_of(const Region& region, const Setup& setup) {
  if (region.stage == Stage::kUnused || !region.pins_host_memory()) return {};
  const size_t bytes =
      setup.shares_budget && region.counts_against_limits() ? region.charge.bytes : 0;
  return region.is_indexed() ? Share{bytes, 0, 1} : Share{0, bytes, 1};
}

}  // namespace

Amount Ledger::charge_for(const Region& region) const {
  const size_t pins = setup_.times_counted(region.coming_domains());
  return {1, (region.page_bytes() + region.huge_pages.bytes) * pins,
          region.is_on_gpu() && !region.is_paged() ? region.length : 0};
}

inline void Ledger::count(const Region& region, size_t sign) {
  if (region.stage == Stage::kUnused) return;
  const Amount charge{sign, region.charge.bytes * sign, region.charge.gpu_bytes * sign};
  Amount& of_stage = accounts_[static_cast<size_t>(region.stage)].amount;
  of_stage = of_stage + charge;
  total_ = total_ + charge;
  if (!region.counts_against_limits()) return;
  limited_ = limited_ + charge;
  if (region.stage == Stage::kUnleased || region.stage == Stage::kDeregistering) {
    leaving_ = leaving_ + charge;
  }
}

template <class Change>
void Ledger::update(Region& region, Change change) {
  const Share before = share_of(region, setup_);
  count(region, kSubtract);
  change();
  count(region, kAdd);
  idle_bytes_.store(amount_in(Stage::kReleased).bytes + amount_in(Stage::kIdle).bytes,
                    std::memory_order_relaxed);
  // Other threads use these counts too, so each is written only if it changes.
  const Share after = share_of(region, setup_);
  if (after.used != before.used) pin_budget::used += after.used - before.used;
  if (after.retired != before.retired) pin_budget::retired += after.retired - before.retired;
  if (after.pinning_regions != before.pinning_regions) {
    fork_pins::regions += after.pinning_regions - before.pinning_regions;
  }
}

void Ledger::move(Region& region, Stage to) {
  const Stage from = region.stage;
  if (from == Stage::kUnused) region.charge = charge_for(region);
  if (from != Stage::kUnused) accounts_[static_cast<size_t>(from)].regions.remove(region);
  if (from == Stage::kIdle) order_.remove(region);
  update(region, [&] { region.stage = to; });
  if (to != Stage::kUnused) accounts_[static_cast<size_t>(to)].regions.append(region);
  if (to == Stage::kIdle) order_.add(region);
}

void Ledger::recharge(Region& region) {
  update(region, [&] {
    region.charge = charge_for(region);
    if (region.counts_against_limits() &&
        (region.charge.bytes > limits_.bytes || region.charge.gpu_bytes > limits_.gpu_bytes)) {
      region.lifetime = Lifetime::kWhileLeased;
    }
  });
}

}  // namespace pinwatch::cache
