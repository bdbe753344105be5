#include "adapters/verbs/domains.h"

#include <mutex>

#include "adapters/guard.h"
#include "adapters/preload.h"
#include "adapters/verbs/queues.h"
#include "base/libibverbs.h"
#include "base/lock.h"
#include "cache/client.h"
#include "notifier/notifier.h"

namespace pinwatch::preload::domains {
namespace {

struct State {
  Lock<LockRank::kDomains> lock;  // no hook takes it; it comes after the lock of registrations.cpp
  Arena arena;
  uint64_t last_serial = 0;
};
PINWATCH_FORK_WIPED(State, state);

// Under the lock. Null if there is no memory.
Domain* find_or_add(const ibv_pd* pd, uint64_t serial = 0) {
  if (Domain* known = find(pd)) return known;
  Domain* domain = find_in(bucket_of(pd), nullptr);
  if (domain == nullptr) {
    if ((domain = state.arena.create<Domain>()) == nullptr) return nullptr;
    bucket_of(pd).push(*domain);
  }
  domain->device = pd->context;
  domain->serial = serial;
  domain->cache.store(nullptr);
  domain->binder.store(nullptr);
  domain->pd.store(pd);
  return domain;
}

int close(Domain& domain) {
  if (grants::Binder* binder = domain.binder.load()) {
    if (const int error = grants::close_binder(*binder)) return error;
    domain.binder.store(nullptr);
  }
  pinwatch_cache* const cache = domain.cache.load();
  const int error = cache != nullptr ? pinwatch_cache_close(cache) : 0;
  if (error == 0) domain.pd.store(nullptr);
  return error;
}

}  // namespace

PINWATCH_FORK_WIPED(Buckets, buckets);

void note_allocated(const ibv_pd* pd) {
  const std::lock_guard guard(state.lock);
  find_or_add(pd, ++state.last_serial);
}

pinwatch_cache* open_cache(ibv_pd* pd) {
  if (const Domain* known = find(pd); known != nullptr && known->cache.load() != nullptr) {
    return known->cache.load();
  }
  // These two come before our lock, since they may wait for the loader's list.
  if (libibverbs::reg_mr.get() == nullptr || !notifier_runs()) return nullptr;
  const std::lock_guard guard(state.lock);
  Domain* const domain = find_or_add(pd);
  if (domain == nullptr) return nullptr;
  if (pinwatch_cache* open = domain->cache.load()) return open;
  pinwatch_cache_options options{};
  options.size = sizeof(options);
  options.odp = PINWATCH_ODP_OFF;  // we cannot know which transports the program will use
  options.max_pinned_bytes = settings().max_pinned_bytes;
  options.flags = PINWATCH_FOLLOW_MPROTECT | PINWATCH_NO_MERGING;
  pinwatch_cache* cache = nullptr;
  if (cache::open_for_preload(pd, options, &cache) != 0) return nullptr;
  if (settings().linger) notifier::want_confirmations();  // before the first guard's miss
  follow_queues_of(*pd->context);
  domain->cache.store(cache);
  return cache;
}

// A device's trial runs outside the lock, since it takes a while.
grants::Binder* open_binder(ibv_pd* pd) {
  pinwatch_cache* const cache = open_cache(pd);
  if (cache == nullptr) return nullptr;
  std::atomic<grants::Binder*>& place = find(pd)->binder;
  if (grants::Binder* open = place.load()) return open;
  grants::Binder* const made = grants::open_binder(*cache);
  if (grants::Binder* none = nullptr;
      made != nullptr && !place.compare_exchange_strong(none, made)) {
    grants::close_binder(*made);
  }
  return place.load();
}

void fence(const ibv_pd* pd) {
  if (const Domain* known = find(pd)) pinwatch_fence(known->cache.load());
}

int close(const ibv_pd* pd) {
  const std::lock_guard guard(state.lock);
  Domain* const known = find(pd);
  return known != nullptr ? close(*known) : 0;
}

void close_all_of(const ibv_context* device) {
  const std::lock_guard guard(state.lock);
  for (const HandoffStack<Domain>& bucket : buckets) {
    for (Domain* domain = bucket.top(); domain != nullptr; domain = domain->next_in_stack) {
      if (domain->device != device || domain->pd.load() == nullptr) continue;
      close(*domain);
      domain->pd.store(nullptr);
    }
  }
}

}  // namespace pinwatch::preload::domains
