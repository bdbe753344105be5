#include "adapters/sanitizer/keys.h"

#include "adapters/preload.h"
#include "adapters/sanitizer/quarantine.h"
#include "adapters/sanitizer/transfers.h"
#include "base/containers/index.h"
#include "trace/trace.h"

namespace pinwatch::sanitizer {
namespace {

struct State {
  Index<Key, ByNumber> by_lkey;
  IntervalTree<Key> by_address;
  size_t bytes = 0;  // of the pages of those that are guarded
};
PINWATCH_FORK_WIPED(State, state);

size_t pinned_bytes(const Key& key) {
  return key.guard != nullptr ? key.shown.range.pages().size() : 0;
}

}  // namespace

void add_key(Key& key, const KeyFacts& facts) {
  if (!preload::settings().check_keys) return;
  const size_t memlock = preload::sanitizes() ? pin_budget::enforced_memlock() : 0;
  const Locked locked;
  static_cast<KeyFacts&>(key) = facts;
  key.serial = next_serial();
  key.IntervalNode<Key>::key = key.host_bytes();
  state.by_address.insert(key);
  state.by_lkey.insert(key, facts.shown.lkey);
  if (facts.peers_can_write) note_interest(key.host_bytes());
  state.bytes += pinned_bytes(key);
  quarantine::set_room_to_pin(memlock - std::min(memlock, state.bytes));
}

void remove_key(Key& key, InFlight in_flight) {
  if (key.serial == 0) return;
  std::optional<trace::Event> error;
  {
    const Locked locked;
    if (in_flight == InFlight::kError) error = release_transfers_of(key);
    while (Transfer* transfer = key.transfers.take_first()) transfer->local_key = nullptr;
    state.bytes -= pinned_bytes(key);
    quarantine::check_writes_through(key);
    state.by_address.remove(key);
    state.by_lkey.remove(key);
    key.serial = 0;
  }
  report_release(error, trace::kDeregistered);
}

// A device may have given the number of a revoked key to a later one.
Key* find_key(uintptr_t owner, uint32_t lkey) {
  Key* latest = nullptr;
  state.by_lkey.find(lkey, [&](Key& key) {
    if (key.owner == owner && (latest == nullptr || key.serial > latest->serial)) latest = &key;
    return false;
  });
  return latest;
}

void for_each_key(Range bytes, FunctionRef<void(Key&)> visit) {
  state.by_address.for_each(bytes, visit);
}

}  // namespace pinwatch::sanitizer
