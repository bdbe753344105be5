#include "grants/grant.h"

#include "cache/client.h"

namespace pinwatch::grants {

// Its region's watch would not do: that also fires for a neighbour, and for a call that then fails.
void Grant::watch(Stack& unmapped) {
  set_owner(&unmapped);
  lost_ = false;
  cache::arm_guard(*this, bytes, lease.region, memory);
}

bool Grant::changed(const notifier::Change& change, bool /*first*/) {
  if (!change.takes_pages(memory.in_a_file) || std::exchange(lost_, true)) return false;
  in_stack.store(true);
  static_cast<Stack*>(Watch::owner())->push(*this);
  worker::wake();
  return true;
}

trace::Registration Grant::describe() const {
  return {.range = bytes, .rkey = rkey, .kind = trace::Kind::kGrant, .revoked = true};
}

}  // namespace pinwatch::grants
