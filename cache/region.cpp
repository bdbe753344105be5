#include "cache/region.h"

#include "cache/cache.h"
#include "cache/lease_slots.h"

namespace pinwatch::cache {

bool Region::changed(const notifier::Change& /*change*/, bool first) {
  if (first) cache()->invalidated(*this);
  return first;
}

trace::Registration Region::describe() const {
  bool in_use = counted_leases.load(std::memory_order_relaxed) != 0;
  for_each_slot([&](const Slot& slot) { in_use |= slot.look().region == this; });
  return {.range = extent(),
          .lkey = lkey,
          .rkey = rkey,
          .kind = on_demand ? trace::Kind::kOdp : trace::Kind::kPinned,
          .in_use = in_use};
}

}  // namespace pinwatch::cache
