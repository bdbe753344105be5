#include "cache/grants/grant.h"

#include "cache/janitor.h"
#include "cache/region.h"
#include "notifier/notifier.h"

namespace pinwatch::cache::grants {

// Its region's watch would not do: that also fires for a neighbour, and for a call that then fails.
void Grant::watch(Stack& unmapped) {
  set_owner(&unmapped);
  lost_ = false;
  const auto& region = static_cast<const Region&>(*lease.region);
  if (region.kind == PINWATCH_KIND_UNCACHED || region.unwatched || region.covers) {
    notifier::arm_guard(*this, bytes, memory);
  } else {
    memory = region.sharing();
    notifier::arm_guard_within(*this, bytes);
  }
}

bool Grant::changed(const notifier::Change& change, bool /*first*/) {
  if (!change.takes_pages(memory.in_a_file) || std::exchange(lost_, true)) return false;
  auto& unmapped = *static_cast<Stack*>(Watch::owner());
  in_stack.store(true);
  next_unmapped = unmapped.load(std::memory_order_relaxed);
  while (!unmapped.compare_exchange_weak(next_unmapped, this)) {  // pairs with collect_unmapped()
  }
  janitor::wake();
  return true;
}

trace::Registration Grant::describe() const {
  return {.range = bytes, .rkey = rkey, .kind = trace::Kind::kGrant, .revoked = true};
}

}  // namespace pinwatch::cache::grants
