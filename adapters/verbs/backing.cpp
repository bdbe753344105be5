#include "adapters/verbs/backing.h"

#include "adapters/guard.h"
#include "adapters/preload.h"
#include "adapters/verbs/domains.h"
#include "adapters/verbs/queues.h"
#include "base/libibverbs.h"
#include "cache/client.h"
#include "cache/rights.h"
#include "notifier/notifier.h"
#include "trace/trace.h"

namespace pinwatch::preload {
namespace {

using cache::rights::kRemote;
constexpr unsigned kCacheable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;

using Protect = Settings::Protect;

// To check its uses, each registration needs a key of its own.
bool caches_at_all() { return settings().protect != Protect::kReport && !settings().check_keys; }

// libibverbs refuses remote write without local write, where the cache would add it.
bool is_plain(const MemoryRequest& request) {
  return (request.access & ~(kCacheable | kRemote)) == 0 &&
         request.iova == address_of(request.address) &&
         cache::rights::with_implied(request.access) == request.access;
}

bool is_cacheable(const MemoryRequest& request) {
  return is_plain(request) && (settings().linger || (request.access & kRemote) == 0);
}

// With fork protection, only a real deregistration gives the pages back to children.
const char* obstacle_to_caching() {
  if (settings().protect == Protect::kReport) return "PINWATCH_PROTECT is report";
  if (settings().check_keys) return "keys are being checked, so nothing is cached";
  return cache::fork_protection_is_on() ? "fork protection is on, so nothing is cached" : nullptr;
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
bool lease(pinwatch_cache* cache, const MemoryRequest& request, unsigned access, Backing& backing,
           bool may_register) {
  const std::optional<Range> bytes = Range::checked(request.address, request.length);
  return cache != nullptr && bytes &&
         cache::acquire_exclusive(cache, *bytes, access, may_register, backing.lease);
}

// Threads would fight over the count, so it is kept only if it will be shown.
bool count_as_saved() {
  if (wants_summary) summary::count(summary::Count::kSavedRegistrations);
  return true;
}

// Hashes of the buffers that were registered with remote rights, and deregistered with their pages
// intact. A newer one takes an older one's place. Relaxed, since a wrong answer costs only time.
constexpr unsigned kEarlierBits = 12;
using EarlierBuffers = std::array<std::atomic<uint64_t>, 1 << kEarlierBits>;
PINWATCH_FORK_WIPED(EarlierBuffers, earlier_buffers);

std::pair<std::atomic<uint64_t>&, uint64_t> entry_for(const Domain& domain,
                                                      const MemoryRequest& request) {
  const Range pages = Range::clamped(address_of(request.address), request.length).pages();
  const uint64_t hash =
      hash_to(63, hash_to(63, hash_to(63, domain.serial) ^ pages.start) ^ pages.end) + 1;
  return {earlier_buffers[hash_to(kEarlierBits, hash)], hash};
}

const char* obstacle_to_windows(const Domain& domain, const MemoryRequest& request) {
  if (!settings().windows) return "PINWATCH_WINDOWS is 0";
  if (domain.serial == 0) return "the protection domain is not from ibv_alloc_pd in this process";
  return request.length > grants::kLongestWindow ? "the buffer is larger than 2 GiB"
                                                 : obstacle_to_caching();
}

// The region has no remote right. It serves every set of them, because it is pinned for writing
// anyway.
bool back_by_a_window(const MemoryRequest& request, Backing& backing) {
  const Domain* const domain = domains::find(request.domain);
  if (domain == nullptr || !is_plain(request) || (request.access & kRemote) == 0) return false;
  const unsigned access = (request.access & ~kRemote) | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;
  const bool is_a_hit = request.length <= grants::kLongestWindow &&
                        lease(domain->cache.load(), request, access, backing, false);
  if (const auto [entry, hash] = entry_for(*domain, request);
      !is_a_hit && entry.load(std::memory_order_relaxed) != hash) {
    return false;
  }
  const auto pin = [&] {
    if (!is_a_hit) lease(domain->cache.load(), request, access, backing, true);
    return backing.lease.region;
  };
  const char* obstacle = obstacle_to_windows(*domain, request);
  if (obstacle == nullptr) {
    grants::Binder* const binder = domains::open_binder(request.domain);
    obstacle =
        binder == nullptr
            ? kCannotStart
            : grants::bind(*binder, Range::clamped(address_of(request.address), request.length),
                           request.access & kRemote, pin, backing.window);
  }
  if (summary::note(summary::Adapter::kWindows, obstacle)) return !is_a_hit || count_as_saved();
  cache::release_exclusive(backing.lease);
  return false;
}

}  // namespace

int Backing::end_lease() {
  if (const int error = window.window != nullptr ? grants::unbind(window) : 0) return error;
  cache::release_exclusive(lease);
  return 0;
}

int Backing::end() {
  const int error = own != nullptr ? -libibverbs::dereg_mr.get()(own) : end_lease();
  if (error == 0) own = nullptr;
  return error;
}

int Backing::revoke() {
  if (window.window == nullptr) return end();
  const int error = grants::revoke(window);
  if (error == 0) cache::release_exclusive(lease);
  return error;
}

// The other process may deregister the key at any time, so the cache must never serve it again.
void Backing::unimport(const ibv_pd* domain) {
  if (own != nullptr) libibverbs::unimport_mr.get()(std::exchange(own, nullptr));
  if (lease.region != nullptr) {
    if (const Domain* known = domains::find(domain)) pinwatch_flush(known->cache.load());
    libibverbs::disown(*static_cast<ibv_mr*>(lease.region->handle));
  }
  end_lease();  // a revoked window has no lease, and still has its record
}

// A window is bound through the provider's own struct, so the program must hold that.
bool is_revocable(const MemoryRequest& request) {
  return settings().protect != Protect::kReport && (request.access & kRemote) != 0 &&
         request.has_address && (request.access & (IBV_ACCESS_MW_BIND | IBV_ACCESS_ON_DEMAND)) == 0;
}

void expect_again(const MemoryRequest& request) {
  const Domain* const domain = domains::find(request.domain);
  if (domain == nullptr) return;
  const auto [entry, hash] = entry_for(*domain, request);
  entry.store(hash, std::memory_order_relaxed);
}

// Where the cache was asked, it has given its own reason.
void count_as_uncached(const MemoryRequest& request, bool is_of_another_call) {
  using trace::Reason;
  if (!caches_at_all()) return;
  if (is_of_another_call || !is_plain(request)) return trace::slowdown(Reason::kOtherRegistration);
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
  const bool may_cache = summary::note(summary::Adapter::kVerbs, obstacle_to_caching());
  if (settings().protect == Protect::kOdp && is_revocable(request) && can_page(request)) {
    MemoryRequest paged = request;
    paged.access |= IBV_ACCESS_ON_DEMAND;
    backing.paged = register_own(paged, backing.own) == 0;
    if (backing.paged) return 0;
  }
  if (!is_cacheable(request)) {
    return back_by_a_window(request, backing) ? 0 : register_own(request, backing.own);
  }
  pinwatch_cache* const cache = may_cache ? domains::open_cache(request.domain) : nullptr;
  const bool is_a_hit =
      wants_summary && lease(cache, request, request.access, backing, false) && count_as_saved();
  return is_a_hit || lease(cache, request, request.access, backing, true)
             ? 0
             : register_own(request, backing.own);
}

// A domain has a cache only if the settings allow it.
[[gnu::flatten]] bool back_by_a_hit(const MemoryRequest& request, Backing& backing) {
  const Domain* domain = domains::find(request.domain);
  return domain != nullptr && (request.access & ~kCacheable) == 0 &&
         request.iova == address_of(request.address) &&
         lease(domain->cache.load(), request, request.access, backing, false) && count_as_saved();
}

}  // namespace pinwatch::preload
