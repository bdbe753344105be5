// What the preload keeps for each protection domain. Errors are negative errno values.
#pragma once

#include <infiniband/verbs.h>
#include <pinwatch/pinwatch.h>

#include <atomic>

#include "base/containers/arena.h"
#include "base/containers/handoff_stack.h"
#include "base/containers/per_thread.h"
#include "grants/client.h"

namespace pinwatch::preload {

// A record is never freed, so a look-up needs no lock. That of a closed domain is used again.
struct Domain {
  std::atomic<const ibv_pd*> pd{nullptr};       // null if it is closed; its store pairs with find()
  std::atomic<pinwatch_cache*> cache{nullptr};  // open_cache() pairs with the loads
  std::atomic<grants::Binder*> binder{nullptr};  // open_binder() pairs with the loads
  const ibv_context* device = nullptr;
  // Nonzero if this process has got it from ibv_alloc_pd. Our queue pair must not be made in a
  // parent domain, whose allocator and doorbell are the program's, or in another process's.
  uint64_t serial = 0;
  Domain* next_in_stack = nullptr;
};

namespace domains {

inline constexpr unsigned kBucketBits = 8;
using Buckets = std::array<HandoffStack<Domain>, 1 << kBucketBits>;
[[gnu::visibility("hidden")]] extern ForkWiped<Buckets> buckets;

inline HandoffStack<Domain>& bucket_of(const ibv_pd* pd) {
  return buckets[hash_to(kBucketBits, address_of(pd))];
}

inline Domain* find_in(const HandoffStack<Domain>& bucket, const ibv_pd* pd) {
  Domain* domain = bucket.top();
  while (domain != nullptr && domain->pd.load() != pd) domain = domain->next_in_stack;
  return domain;
}

inline Domain* find(const ibv_pd* pd) {
  return pd != nullptr ? find_in(bucket_of(pd), pd) : nullptr;
}

void note_allocated(const ibv_pd* pd);

// Both live as long as the protection domain, and give null if they cannot be opened.
pinwatch_cache* open_cache(ibv_pd* pd);
grants::Binder* open_binder(ibv_pd* pd);

// These do nothing where there is no cache. No two of them may run at once.
void fence(const ibv_pd* pd);
int close(const ibv_pd* pd);
void close_all_of(const ibv_context* device);

}  // namespace domains
}  // namespace pinwatch::preload
