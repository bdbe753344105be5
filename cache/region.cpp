#include "cache/region.h"

#include "cache/cache.h"
#include "cache/lease_slots.h"

namespace pinwatch::cache {

bool Region::changed(const notifier::Change& /*change*/, bool first) {
  if (first) cache()->invalidated(*this);
  return first;
}

bool Region::follows_protection() const { return cache()->follows_protection(); }

trace::Registration Region::describe() const {
  trace::Registration shown = for_the_trace();
  shown.in_use = counted_leases.load(std::memory_order_relaxed) != 0;
  for_each_slot([&](const Slot& slot) { shown.in_use |= slot.look().region == this; });
  return shown;
}

}  // namespace pinwatch::cache
