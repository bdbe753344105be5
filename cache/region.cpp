#include "cache/cache.h"

namespace pinwatch::cache {

bool Region::changed(const notifier::Change& change, bool first) {
  if (change.only_for != notifier::kNoMark) reported_ = reported_.hull(change.range);
  if (first) cache()->invalidated(*this);
  return first && traced_domains_.load() != 0;
}

bool Region::module_has_reported(Range bytes) const {
  if (valid()) return false;
  notifier::EventLock events;
  const std::lock_guard guard(events);
  return reported_.overlaps(bytes);
}

bool Region::follows_protection() const { return cache()->setup().follows_protection; }

bool Region::needs_only_unmaps(const notifier::MappingInfo& mapped) const {
  return cache()->stays_only_while_leased(mapped, *being_built_for);
}

void Region::add_keys(DomainSet set, std::span<const pinwatch_key> made) {
  for_each_domain(set, [&](size_t domain) { table.to_fill()[domain] = made[domain]; });
  if ((set & kFirstDomain) != 0) {
    lkey = made[0].lkey;
    rkey = narrow_key(made[0].rkey);
    handle = made[0].handle;
    argument = made[0].argument;
  }
  table.add(set);
  show_domains();
}

bool Region::take_key(size_t domain) {
  if ((table.domains() & only(domain)) == 0 || !table.take(domain)) return false;
  show_domains();
  return true;
}

trace::Registration Region::for_the_trace(DomainSet shown) const {
  const pinwatch_key key = shown != 0 ? table.keys()[lowest_of(shown)] : pinwatch_key{};
  const bool has_several = (shown | cache()->open_domains()) != kFirstDomain;
  return {.range = extent(),
          .lkey = key.lkey,
          .rkey = narrow_key(key.rkey),
          .kind = on_demand ? trace::Kind::kOdp : trace::Kind::kPinned,
          .chunk = is_chunk,
          .domains = has_several ? shown : 0,
          .wide_key = key.rkey > UINT32_MAX ? key.rkey : 0,
          .memory = memory,
          .device = device};
}

trace::Registration Region::describe() const {
  trace::Registration shown = for_the_trace(traced_domains_.load());
  shown.in_use = has_counted_lease();
  for_each_slot([&](const Slot& slot) { shown.in_use |= slot.look().region == this; });
  return shown;
}

size_t pinned_bytes(const pinwatch_region& region) {
  return static_cast<const Region&>(region).page_bytes();
}

void withdraw_promise(const pinwatch_lease& lease) {
  Region* const region = region_of(lease);
  const bool is_counted = region != nullptr && lease.opaque[0] == 0;
  if (is_counted && region->kind == PINWATCH_KIND_UNCACHED && region->invalidate()) {
    region->cache()->invalidated(*region);
  }
}

int arm_guard(notifier::Watch& watch, Range bytes, const pinwatch_region* leased,
              notifier::Sharing& sharing, bool is_pinned) {
  const auto* region = static_cast<const Region*>(leased);
  if (region == nullptr || region->kind == PINWATCH_KIND_UNCACHED || region->unwatched ||
      region->covers || region->is_on_gpu()) {
    return notifier::arm_guard(watch, bytes, sharing, is_pinned);
  }
  sharing = region->sharing();
  notifier::arm_guard_within(watch, bytes, *region);
  return 0;
}

}  // namespace pinwatch::cache
