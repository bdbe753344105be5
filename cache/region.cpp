#include "cache/cache.h"

namespace pinwatch::cache {

bool Region::changed(const notifier::Change& /*change*/, bool first) {
  if (first) cache()->invalidated(*this);
  return first;
}

bool Region::follows_protection() const { return cache()->setup().follows_protection; }

trace::Registration Region::describe() const {
  trace::Registration shown = for_the_trace();
  shown.in_use = has_counted_lease();
  for_each_slot([&](const Slot& slot) { shown.in_use |= slot.look().region == this; });
  return shown;
}

size_t pinned_bytes(const pinwatch_region& region) {
  return static_cast<const Region&>(region).pinned_bytes();
}

void arm_guard(notifier::Watch& watch, Range bytes, const pinwatch_region* leased,
               notifier::Sharing& sharing, bool is_pinned) {
  const auto* region = static_cast<const Region*>(leased);
  if (region == nullptr || region->kind == PINWATCH_KIND_UNCACHED || region->unwatched ||
      region->covers) {
    return notifier::arm_guard(watch, bytes, sharing, is_pinned);
  }
  sharing = region->sharing();
  notifier::arm_guard_within(watch, bytes, *region);
}

}  // namespace pinwatch::cache
