// Shows the sanitizer the keys of the caches that the program has opened itself. A cache reports
// its regions to the trace, so their guards only remember which bytes are lost.
#include <infiniband/verbs.h>

#include "adapters/preload.h"
#include "adapters/sanitizer/keys.h"
#include "adapters/sanitizer/lock.h"
#include "cache/client.h"
#include "trace/trace.h"

namespace pinwatch::sanitizer {
namespace {

struct CachedKey final : Key {
  struct Silent final : preload::Guard {
    [[nodiscard]] bool is_traced() const override { return false; }
  } losses;
};
// A backend may be called under a lock of malloc's.
struct State {
  Pool<CachedKey> pool{};
};
PINWATCH_FORK_WIPED(State, state);

void add(uintptr_t owner, const pinwatch_region& region, uint32_t writes) {
  CachedKey* const key = [] {
    const Locked locked;
    return state.pool.take(arena());
  }();
  if (key == nullptr) return;
  const trace::Registration shown{Range::clamped(address_of(region.address), region.length),
                                  region.lkey, region.rkey, trace::Kind::kPinned};
  key->losses.start(shown, false);
  add_key(*key, {owner, shown, shown.range.start, (region.access & writes) != 0,
                 trace::capture(trace::Caller::kMayWait).stack, &key->losses});
}

void remove(uintptr_t owner, uint32_t lkey, InFlight in_flight) {
  std::optional<Locked> locked(std::in_place);
  Key* const found = find_key(owner, lkey);
  locked.reset();
  if (found == nullptr || found->shown.kind != trace::Kind::kPinned) return;
  auto* const key = static_cast<CachedKey*>(found);
  remove_key(*key, in_flight);
  key->losses.stop();
  locked.emplace();
  state.pool.give_back(key);
}

// The kernel keeps a ring's buffer for as long as a request uses it, and writes with local rights.
void observe(const ibv_pd* domain, int ring, const pinwatch_region& region, bool is_made) {
  if (region.kind == PINWATCH_KIND_ODP || region.memory != PINWATCH_MEMORY_HOST ||
      !preload::settings().check_keys) {
    return;
  }
  constexpr uint32_t kByPeers =
      PINWATCH_REMOTE_WRITE | PINWATCH_REMOTE_ATOMIC | PINWATCH_WINDOW_BIND;
  const bool is_ring = domain == nullptr;
  const uintptr_t owner = is_ring ? static_cast<uintptr_t>(ring) : address_of(domain->context);
  if (is_made) return add(owner, region, is_ring ? uint32_t{PINWATCH_LOCAL_WRITE} : kByPeers);
  remove(owner, region.lkey, is_ring ? InFlight::kAllowed : InFlight::kError);
}

[[gnu::constructor]] void load() {
  if (trace::active()) cache::key_observer = observe;
}

}  // namespace
}  // namespace pinwatch::sanitizer
