#include "cache/reclaim/ledger.h"

#include "runtime/fork_pins.h"
#include "runtime/pin_budget.h"

namespace pinwatch::cache {

// Other threads use the counts of the pin budget too, so each is written only if it changes.
void Ledger::add_to_budget(const Region& region, bool is_indexed, size_t bytes) const {
  if (!setup_.shares_budget || bytes == 0 || !region.counts_against_limits()) return;
  (is_indexed ? pin_budget::used : pin_budget::retired) += bytes;
}

void Ledger::set_charge(Region& region, Amount charge) {
  const Amount before = std::exchange(region.charge, charge);
  total_ = total_ + charge - before;
  if (region.is_on_gpu()) pin_budget::on_gpus += charge.gpu_bytes - before.gpu_bytes;
  if (!region.counts_against_limits()) return;
  limited_ = limited_ + charge - before;
  account(region.stage).amount = account(region.stage).amount + charge - before;
  add_to_budget(region, region.is_indexed(), charge.bytes - before.bytes);  // which may wrap
  show_idle_bytes();
}

void Ledger::recharge(Region& region) {
  const size_t pins = setup_.times_counted(region.coming_domains());
  const Amount charge{1, (region.page_bytes() + region.huge_pages.bytes) * pins,
                      region.is_on_gpu() && !region.is_paged() ? region.length : 0};
  if (region.counts_against_limits() &&
      (charge.bytes > limits_.bytes || charge.gpu_bytes > limits_.gpu_bytes)) {
    set_charge(region, {});
    region.lifetime = Lifetime::kWhileLeased;
  }
  set_charge(region, charge);
}

void Ledger::move(Region& region, Stage to) {
  const Stage from = region.stage;
  const bool was_indexed = region.is_indexed();
  if (to == Stage::kUnused) set_charge(region, {});
  if (from != Stage::kUnused) account(from).regions.remove(region);
  if (from == Stage::kIdle) order_.remove(region);
  region.stage = to;
  if (to == Stage::kIdle) order_.add(region);
  if (to != Stage::kUnused) account(to).regions.append(region);

  if (from == Stage::kUnused) {
    set_charge(region, {.regions = 1});  // its bytes come with its keys
    if (region.pins_host_memory() && pinning_regions_++ == 0) ++fork_pins::caches;
  } else if (to == Stage::kUnused) {
    if (region.pins_host_memory() && --pinning_regions_ == 0) --fork_pins::caches;
  } else if (region.counts_against_limits()) {
    account(from).amount = account(from).amount - region.charge;
    account(to).amount = account(to).amount + region.charge;
    show_idle_bytes();
    if (was_indexed == region.is_indexed()) return;
    add_to_budget(region, false, region.charge.bytes);
    add_to_budget(region, true, -region.charge.bytes);
  }
}

}  // namespace pinwatch::cache
