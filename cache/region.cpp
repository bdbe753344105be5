#include "cache/cache.h"
#include "runtime/fork_pins.h"
#include "runtime/summary.h"

namespace pinwatch::cache {

bool Region::begin(const Plan& plan, const Request& request) {
  address = plan.extent.pointer();
  length = plan.extent.size();
  access = plan.access;
  lkey = rkey = 0;
  handle = nullptr;
  argument = request.argument;
  kind = plan.kind;
  dmabuf_fd = -1;
  dmabuf_offset = 0;
  lifetime.store(plan.lifetime, std::memory_order_relaxed);
  shape = plan.shape;
  merge_credit = plan.merge_credit;
  is_chunk = request.is_chunk;
  is_of_a_job = request.is_of_a_job();
  huge_pages = {};
  changed_ = reported_ = {};
  why_not_cached_ = plan.why_not_cached;
  owners = 0;

  flags_seen.store(SlowPathFlags::kNeverSeen, std::memory_order_relaxed);
  // A second lease on all of an uncached region must leave the fast path, to be counted.
  end = plan.extent.end - (kind == PINWATCH_KIND_UNCACHED ? 1 : 0);
  const bool parts_are_safe = !pins_private_pages() || fork_pins::heap_survives_extra_pins();
  buffer_ = parts_are_safe || request.is_exact ? Range{} : request.bytes;
  if (!buffer_.empty()) end = 0;  // the fast path cannot tell a part from the whole
  show_domains();
  uint64_t label = access;
  if (plan.lifetime == Lifetime::kUntilUnmapped) label |= kUnwatched;
  if (plan.lifetime == Lifetime::kOwned) label |= kUnwatched | kOwnedLabel;
  if (plan.lifetime == Lifetime::kOneLease || publish(label)) return true;
  // The caller's own pages can still be registered, for this one lease.
  lifetime.store(Lifetime::kOneLease, std::memory_order_relaxed);
  if (kind == PINWATCH_KIND_PINNED) kind = PINWATCH_KIND_UNCACHED;
  return shape == Shape::kPages;
}

void Region::show_domains() {
  const uint32_t lack = (table.domains() & kFirstDomain) == 0 ? kLacksFirstDomain : 0;
  optional_rights.store((access & PINWATCH_LOCAL_WRITE) | lack, std::memory_order_release);
  traced_domains_.store(table.domains(), std::memory_order_release);
}

bool Region::accept_slot(const Slot* slot, Range bytes) {
  const Slot* noted = slot_of_buffer_.load();
  if (!is_kept_by(bytes)) {
    if (noted == slot) slot_of_buffer_.compare_exchange_strong(noted, nullptr);
    return true;
  }
  const bool is_another = noted != nullptr && noted != slot && noted->contents().region == this;
  return kind != PINWATCH_KIND_UNCACHED && !is_another &&
         slot_of_buffer_.compare_exchange_strong(noted, slot);
}

bool Region::has_buffer_in_slot() const {
  const Slot* const slot = slot_of_buffer_.load();
  const Slot::Contents held = slot != nullptr ? slot->contents() : Slot::Contents{};
  return held.region == this && !held.reserved && slot_of_buffer_.load() == slot;
}

bool Region::changed(const notifier::Change& change, bool first) {
  if (change.only_for != notifier::kNoMark) reported_ = reported_.hull(change.range);
  // The module reports only a watch's first loss.
  changed_ = changed_.hull(change.only_for != notifier::kNoMark ? range() : change.range);
  if (first) cache()->reclaimer().note_invalid(*this);
  if (first && cache()->setup().registers_as_asked) summary::count(summary::Count::kStaleEntries);
  return first && traced_domains_.load() != 0;
}

// A region that was evicted or merged is not valid either, and still has its pages.
int Region::is_stale(Range bytes) {
  if (is_on_gpu() && source() != nullptr) notifier::gpu::check(bytes);
  if (!notifier::is_valid(*this)) {
    notifier::wait_for_events();
    notifier::EventLock events;
    const std::lock_guard guard(events);
    if (changed_.overlaps(bytes)) return 1;
  }
  return kind == PINWATCH_KIND_UNCACHED ? -EOPNOTSUPP : 0;
}

const char* Region::why_not_cached() const {
  if (cache() == nullptr || counts_against_limits()) return nullptr;  // the first in a child
  return kind == PINWATCH_KIND_PINNED ? word_for(trace::Reason::kTooLarge) : why_not_cached_;
}

bool Region::module_has_reported(Range bytes) const {
  if (valid()) return false;
  notifier::EventLock events;
  const std::lock_guard guard(events);
  return reported_.overlaps(bytes);
}

bool Region::follows_protection() const { return cache()->setup().follows_protection; }

bool Region::needs_only_unmaps(const notifier::MappingInfo& mapped) const {
  return cache()->planner().stays_only_while_leased(mapped, *being_planned_for);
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
          .kind = is_paged() ? trace::Kind::kOdp : trace::Kind::kPinned,
          .chunk = is_chunk,
          .domains = has_several ? shown : 0,
          .wide_key = key.rkey > UINT32_MAX ? key.rkey : 0,
          .memory = memory,
          .device = device};
}

trace::Registration Region::describe() const {
  trace::Registration shown = for_the_trace(traced_domains_.load());
  shown.in_use = has_counted_lease();
  for (auto* thread = first_thread(); thread != nullptr; thread = thread->next_in_stack) {
    thread->for_each([&](const Slot& slot) { shown.in_use |= slot.contents().region == this; });
  }
  return shown;
}

void withdraw_promise(const pinwatch_lease& lease) {
  Region* const region = region_of(lease);
  const bool is_counted = region != nullptr && lease.opaque[0] == 0;
  if (is_counted && region->kind == PINWATCH_KIND_UNCACHED && region->invalidate()) {
    region->cache()->reclaimer().note_invalid(*region);
  }
}

int arm_guard(notifier::Watch& watch, Range bytes, const pinwatch_region* leased,
              notifier::Sharing& sharing, bool is_pinned) {
  const auto* region = static_cast<const Region*>(leased);
  if (region == nullptr || region->kind == PINWATCH_KIND_UNCACHED || !region->valid() ||
      region->lifetime > Lifetime::kUntilPagesChange || region->is_on_gpu()) {
    return notifier::arm_guard(watch, bytes, sharing, is_pinned);
  }
  sharing = region->sharing();
  notifier::arm_guard_within(watch, bytes, *region);
  return 0;
}

}  // namespace pinwatch::cache
