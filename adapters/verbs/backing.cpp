#include "adapters/verbs/backing.h"

#include <mutex>

#include "adapters/guard.h"
#include "adapters/preload.h"
#include "adapters/verbs/queues.h"
#include "base/containers/handoff_stack.h"
#include "base/libibverbs.h"
#include "base/lock.h"
#include "cache/client.h"
#include "cache/rights.h"
#include "notifier/notifier.h"
#include "trace/trace.h"

namespace pinwatch::preload {
namespace {

constexpr unsigned kRemote =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
constexpr unsigned kCacheable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;

using Protect = Settings::Protect;

// To check its uses, each registration needs a key of its own.
bool caches_at_all() { return settings().protect != Protect::kReport && !settings().check_keys; }

bool is_cacheable(const MemoryRequest& request) {
  // libibverbs refuses remote write without local write, where the cache would add it.
  const bool lingers =
      settings().linger && cache::rights::with_implied(request.access) == request.access;
  return caches_at_all() && (request.access & ~(kCacheable | (lingers ? kRemote : 0))) == 0 &&
         request.iova == address_of(request.address);
}

// A record is never freed, so a look-up needs no lock. That of a closed domain is used again.
struct Domain {
  std::atomic<const ibv_pd*> pd{nullptr};  // null if it is closed; find_or_open() pairs with find()
  const ibv_context* device = nullptr;
  pinwatch_cache* cache = nullptr;
  Domain* next_in_stack = nullptr;
};

constexpr unsigned kBucketBits = 8;
struct State {
  Lock<LockRank::kDomains> lock;  // no hook takes it; it comes after the lock of registrations.cpp
  Arena arena;
  alignas(64) std::array<HandoffStack<Domain>, 1 << kBucketBits> buckets;
};
PINWATCH_FORK_WIPED(State, state);

HandoffStack<Domain>& bucket_of(const ibv_pd* pd) {
  return state.buckets[hash_to(kBucketBits, address_of(pd))];
}

Domain* find_in(const HandoffStack<Domain>& bucket, const ibv_pd* pd) {
  Domain* domain = bucket.top();
  while (domain != nullptr && domain->pd.load() != pd) domain = domain->next_in_stack;
  return domain;
}

Domain* find(const ibv_pd* pd) { return pd != nullptr ? find_in(bucket_of(pd), pd) : nullptr; }

// The cache lives as long as the protection domain. Returns null if none can be opened.
const Domain* find_or_open(ibv_pd* pd) {
  if (const Domain* known = find(pd)) return known;
  // These two come before our lock, since they may wait for the loader's list.
  if (libibverbs::reg_mr.get() == nullptr || !notifier_runs()) return nullptr;
  const std::lock_guard guard(state.lock);
  if (const Domain* known = find(pd)) return known;
  if (find_in(bucket_of(pd), nullptr) == nullptr) {
    auto* const added = state.arena.create<Domain>();
    if (added == nullptr) return nullptr;
    bucket_of(pd).push(*added);
  }
  Domain* const domain = find_in(bucket_of(pd), nullptr);
  pinwatch_cache_options options{};
  options.size = sizeof(options);
  options.odp = PINWATCH_ODP_OFF;  // we cannot know which transports the program will use
  options.max_pinned_bytes = settings().max_pinned_bytes;
  options.flags = PINWATCH_FOLLOW_MPROTECT | PINWATCH_NO_MERGING;
  if (cache::open_for_preload(pd, options, &domain->cache) != 0) return nullptr;
  if (settings().linger) notifier::want_confirmations();  // before the first guard's miss
  domain->device = pd->context;
  follow_queues_of(*pd->context);
  domain->pd.store(pd);
  return domain;
}

// ODP would accept memory that pinning refuses, and the error would come only at the transfer.
bool can_page(const MemoryRequest& request) {
  const std::optional<Range> bytes = Range::checked(request.address, request.length);
  const auto memory = bytes ? notifier::MappingInfo::of(bytes->pages()) : notifier::MappingInfo{};
  const std::optional<uint64_t> transports = transports_in_use();
  return transports && memory.all_mapped && !memory.unknown && !memory.device_memory &&
         !(memory.read_only && (request.access & IBV_ACCESS_LOCAL_WRITE) != 0) &&
         libibverbs::can_page(libibverbs::attributes_of(request.domain->context), *transports,
                              request.access);
}

// A program may hold a registration for good, and may look its own records up by the key. So the
// registration must pin no other page than it would alone, and share its key with no live one.
bool lease(const Domain& domain, const MemoryRequest& request, Backing& backing,
           bool may_register) {
  const std::optional<Range> bytes = Range::checked(request.address, request.length);
  return bytes && cache::acquire_exclusive(domain.cache, *bytes, request.access, may_register,
                                           backing.lease);
}

}  // namespace

int Backing::end() {
  cache::release_exclusive(lease);
  const int error = own != nullptr ? -libibverbs::dereg_mr.get()(own) : 0;
  if (error == 0) own = nullptr;
  return error;
}

// The other process may deregister the key at any time, so the cache must never serve it again.
void Backing::unimport(const ibv_pd* domain) {
  if (own != nullptr) libibverbs::unimport_mr.get()(std::exchange(own, nullptr));
  if (lease.region == nullptr) return;
  if (const Domain* known = find(domain)) pinwatch_flush(known->cache);
  libibverbs::disown(*static_cast<ibv_mr*>(lease.region->handle));
  cache::release_exclusive(lease);
}

// A window is bound through the provider's own struct, so the program must hold that.
bool is_revocable(const MemoryRequest& request) {
  return settings().protect != Protect::kReport && (request.access & kRemote) != 0 &&
         request.has_address && (request.access & (IBV_ACCESS_MW_BIND | IBV_ACCESS_ON_DEMAND)) == 0;
}

// Where the cache was asked, it has given its own reason.
void count_as_uncached(const MemoryRequest& request, bool is_of_another_call) {
  using trace::Reason;
  if (!caches_at_all()) return;
  MemoryRequest local = request;
  local.access &= ~kRemote;
  if (is_of_another_call || !is_cacheable(local)) {
    return trace::slowdown(Reason::kOtherRegistration);
  }
  if (cache::fork_protection_is_on()) return trace::slowdown(Reason::kForkProtection);
  if (!is_cacheable(request)) trace::slowdown(Reason::kRemoteRights);
}

notifier::gpu::Memory gpu_memory_of(const MemoryRequest& request) {
  if (!request.has_address) return {};
  return gpu_memory_at(Range::clamped(address_of(request.address), request.length));
}

int register_own(const MemoryRequest& request, ibv_mr*& region) {
  const bool is_on_gpu = gpu_memory_of(request).kind == PINWATCH_MEMORY_CUDA;
  return pin_budget::Eviction(request.length, is_on_gpu).retry([&] {
    return libibverbs::register_memory(request.domain, request.address, request.length,
                                       request.iova, request.access, region);
  });
}

// Whatever the cache refuses goes to the library, so that the program gets the library's answer.
int back(const MemoryRequest& request, Backing& backing) {
  if (settings().protect == Protect::kOdp && is_revocable(request) && can_page(request)) {
    MemoryRequest paged = request;
    paged.access |= IBV_ACCESS_ON_DEMAND;
    backing.paged = register_own(paged, backing.own) == 0;
    if (backing.paged) return 0;
  }
  // With fork protection, only a real deregistration gives the pages back to children.
  const Domain* domain = is_cacheable(request) && !cache::fork_protection_is_on()
                             ? find_or_open(request.domain)
                             : nullptr;
  if (domain != nullptr && lease(*domain, request, backing, true)) return 0;
  return register_own(request, backing.own);
}

// A domain has a cache only if the settings allow it.
[[gnu::flatten]] bool back_by_a_hit(const MemoryRequest& request, Backing& backing) {
  const Domain* domain = find(request.domain);
  return domain != nullptr && (request.access & ~kCacheable) == 0 &&
         request.iova == address_of(request.address) && lease(*domain, request, backing, false);
}

void fence_cache_of(const ibv_pd* domain) {
  if (const Domain* known = find(domain)) pinwatch_fence(known->cache);
}

int close_cache_of(const ibv_pd* domain) {
  const std::lock_guard guard(state.lock);
  Domain* const known = find(domain);
  const int error = known != nullptr ? pinwatch_cache_close(known->cache) : 0;
  if (known != nullptr && error == 0) known->pd.store(nullptr);
  return error;
}

void close_caches_of(const ibv_context* device) {
  const std::lock_guard guard(state.lock);
  for (const HandoffStack<Domain>& bucket : state.buckets) {
    for (Domain* domain = bucket.top(); domain != nullptr; domain = domain->next_in_stack) {
      if (domain->device != device) continue;
      if (domain->pd.exchange(nullptr) != nullptr) pinwatch_cache_close(domain->cache);
    }
  }
}

}  // namespace pinwatch::preload
