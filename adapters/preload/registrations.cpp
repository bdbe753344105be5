#include "adapters/preload/registrations.h"

#include <pinwatch/pinwatch.h>

#include <mutex>

#include "adapters/preload/guard.h"
#include "adapters/preload/out_of_memory.h"
#include "adapters/preload/posts.h"
#include "adapters/preload/queues.h"
#include "adapters/preload/settings.h"
#include "base/arena.h"
#include "base/index.h"
#include "base/lock.h"
#include "base/saved_errno.h"
#include "base/threads.h"
#include "cache/fork_protection.h"
#include "cache/janitor.h"
#include "cache/libibverbs.h"
#include "cache/pin_budget.h"
#include "cache/region.h"
#include "notifier/companions.h"
#include "notifier/notifier.h"
#include "notifier/trace.h"

namespace pinwatch::preload {
namespace {

namespace janitor = cache::janitor;

constexpr unsigned kRemote =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
constexpr unsigned kCacheable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;

using Protect = notifier::Settings::Protect;

bool is_cacheable(const MemoryRequest& request) {
  // libibverbs refuses remote write without local write, where the cache would add it.
  const bool lingers =
      settings().linger && cache::rights::with_implied(request.access) == request.access;
  // To check its uses, each registration needs a key of its own.
  return settings().protect != Protect::kReport && !settings().check_keys &&
         (request.access & ~(kCacheable | (lingers ? kRemote : 0))) == 0 &&
         request.iova == address_of(request.address);
}

// A window is bound through the provider's own struct, so the program must hold that.
bool is_revocable(const MemoryRequest& request) {
  return settings().protect != Protect::kReport && (request.access & kRemote) != 0 &&
         (request.access & (IBV_ACCESS_MW_BIND | IBV_ACCESS_ON_DEMAND)) == 0;
}

Range key_of(const void* pointer) { return Range::clamped(address_of(pointer), 1); }

// What backs a region: a lease, or a registration of its own. With neither it has been revoked.
struct Backing {
  pinwatch_lease lease{};
  ibv_mr* own = nullptr;
  bool paged = false;  // though the program did not ask for that
  size_t surplus = 0;  // its part of State::surplus_bytes

  void end_lease();

  int end() {
    end_lease();
    const int error = own != nullptr ? -libibverbs::dereg_mr.get()(own) : 0;
    if (error == 0) own = nullptr;
    return error;
  }
};

struct ByKey;

struct Registration final : Guard, IntervalNode<Registration>, IntervalNode<ByKey> {
  // What the program holds where the real struct is shared, or may be freed by a revocation.
  // Providers keep more behind an ibv_mr, and find zeroes here.
  ibv_mr proxy{};
  std::array<uint64_t, 8> padding{};

  ibv_context* device = nullptr;
  MemoryRequest request;
  Backing backing;
  std::optional<trace::Registration> traced;
  bool pins = false;
  bool is_checked = false;
  Registration* next_doomed = nullptr;
  Registration* next_spare = nullptr;

  void all_gone() override;
};

struct Domain : IntervalNode<Domain> {
  ibv_context* device = nullptr;
  pinwatch_cache* cache = nullptr;
  size_t memlock = 0;  // the limit that is enforced, or SIZE_MAX
  Domain* next_spare = nullptr;
};

struct State {
  // No hook takes it. It is held around a revocation, so whoever gets it knows that none is half
  // done.
  Lock lock;
  IntervalTree<Registration> registrations;  // by the pointer that the program holds
  Index<Registration, ByKey> checked;        // by lkey
  IntervalTree<Domain> domains;
  Pool<Registration> spare_registrations{};
  Pool<Domain> spare_domains{};
  std::atomic<Registration*> doomed{nullptr};
  std::atomic<size_t> unrevoked{0};  // doomed, or being revoked
  std::atomic<bool> has_revoker{false};
  std::atomic<size_t> surplus_bytes{0};  // see lease_within_limit()
};
constinit ForkWiped<State> state;

// Under the lock. A child can still read the proxies of its parent, and know them for proxies.
constinit Arena arena(Arena::InChild::kInherited);

[[gnu::constructor]] void load() { state.arm_wipe(); }

PINWATCH_THREAD_LOCAL bool doomed_one = false;

void Backing::end_lease() {
  pinwatch_release(&lease);
  if (surplus != 0) state.surplus_bytes -= std::exchange(surplus, 0);
}

void Registration::all_gone() {
  doomed_one = true;
  state.unrevoked.fetch_add(1);
  next_doomed = state.doomed.load(std::memory_order_relaxed);
  while (!state.doomed.compare_exchange_weak(next_doomed, this)) {  // pairs with revoke_doomed()
  }
  janitor::wake();
}

// Under the lock. One that cannot be deregistered stays the program's to deregister.
void revoke_doomed() {
  for (Registration* doomed = state.doomed.exchange(nullptr); doomed != nullptr;
       doomed = doomed->next_doomed) {
    const bool leased = doomed->backing.own == nullptr;
    doomed->backing.end();
    if (const Domain* domain =
            leased ? state.domains.first(key_of(doomed->request.domain)) : nullptr) {
      pinwatch_fence(domain->cache);
    }
    state.unrevoked.fetch_sub(1);
  }
}

// So that a key is dead when the call that unmapped its memory returns. The hook cannot deregister,
// and the janitor may need a lock that its caller holds, so the wait has an end.
void wait_for_revocations() {
  if (!std::exchange(doomed_one, false) || janitor::is_this_thread()) return;
  janitor::hurry();
  sys::poll_until(500 * sys::kMillisecond, [] { return state.unrevoked.load() == 0; });
}

struct Revoker final : janitor::Chore {
  sys::Nanos tend() override {
    if (state.doomed.load() == nullptr) return sys::kNever;
    const std::lock_guard guard(state.lock);
    revoke_doomed();
    return sys::kNever;
  }
};

bool start_revoker() {
  static constinit Revoker revoker;
  static constinit notifier::Companion companion{.released = wait_for_revocations};
  if (state.has_revoker.load()) return true;
  if (!notifier_runs()) return false;
  notifier::companions::add(companion);
  const std::lock_guard guard(state.lock);
  if (!state.has_revoker.load()) state.has_revoker.store(janitor::add(revoker));
  return state.has_revoker.load();
}

// It stays as long as the protection domain does. Null if no cache can be opened.
const Domain* domain_of(ibv_pd* pd) {
  // These two take the loader's lock, which a caller of ours may hold.
  if (libibverbs::reg_mr.get() == nullptr || !notifier_runs()) return nullptr;
  const std::lock_guard guard(state.lock);
  if (const Domain* known = state.domains.first(key_of(pd))) return known;
  Domain* domain = state.spare_domains.take(arena);
  if (domain == nullptr) return nullptr;
  pinwatch_cache_options options{};
  options.size = sizeof(options);
  options.odp = PINWATCH_ODP_OFF;  // we cannot know which transports the program uses
  options.max_pinned_bytes = settings().max_pinned_bytes;
  domain->memlock = cache::pin_budget::enforced_memlock();
  if (domain->memlock != SIZE_MAX) options.flags = PINWATCH_NO_MERGING;
  if (pinwatch_cache_open_verbs(pd, &options, &domain->cache) != 0) {
    state.spare_domains.give_back(domain);
    return nullptr;
  }
  domain->key = key_of(pd);
  domain->device = pd->context;
  state.domains.insert(*domain);
  follow_queues_of(*pd->context);
  return domain;
}

// Under the lock.
int close(Domain& domain) {
  if (const int error = pinwatch_cache_close(domain.cache)) return error;
  state.domains.remove(domain);
  state.spare_domains.give_back(&domain);
  return 0;
}

int register_own(const MemoryRequest& request, ibv_mr*& region) {
  return janitor::retry_with_eviction(janitor::Eviction(request.length), [&] {
    return libibverbs::register_memory(request.domain, request.address, request.length,
                                       request.iova, request.access, region);
  });
}

// Paging would accept memory that pinning refuses, and fail only at the transfer.
bool can_page(const MemoryRequest& request) {
  const std::optional<Range> bytes = Range::checked(request.address, request.length);
  const auto memory = bytes ? notifier::Survey::of(bytes->pages()) : notifier::Survey{};
  const std::optional<uint64_t> transports = transports_in_use();
  return transports && memory.all_mapped && !memory.unknown && !memory.foreign &&
         !(memory.read_only && (request.access & IBV_ACCESS_LOCAL_WRITE) != 0) &&
         libibverbs::can_page(libibverbs::attributes_of(request.domain->context), *transports,
                              request.access);
}

// A small buffer that lies in a large cached region keeps all of that pinned for as long as the
// program holds it. Under a limit, such surplus pins may take a sixty-fourth of it in all.
bool lease_within_limit(const Domain& domain, const MemoryRequest& request, Backing& backing) {
  if (pinwatch_acquire(domain.cache, request.address, request.length, request.access,
                       &backing.lease) != 0) {
    return false;
  }
  if (domain.memlock == SIZE_MAX) return true;
  const Range asked = Range::clamped(address_of(request.address), request.length).pages();
  backing.surplus =
      static_cast<const cache::Region*>(backing.lease.region)->pinned_bytes() - asked.size();
  if (backing.surplus == 0 || (state.surplus_bytes += backing.surplus) <= domain.memlock / 64) {
    return true;
  }
  backing.end_lease();
  return false;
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
  const Domain* domain = is_cacheable(request) && !cache::fork_protection::is_on()
                             ? domain_of(request.domain)
                             : nullptr;
  if (domain != nullptr && lease_within_limit(*domain, request, backing)) return 0;
  return register_own(request, backing.own);
}

void activate(Registration& registration, const MemoryRequest& request, const Backing& backing,
              bool has_proxy) {
  registration.request = request;
  registration.backing = backing;
  ibv_mr& proxy = registration.proxy;
  const auto* cached = static_cast<const cache::Region*>(backing.lease.region);
  proxy = cached != nullptr ? *static_cast<ibv_mr*>(cached->handle) : *backing.own;
  if (cached != nullptr) {
    proxy.addr = request.address;
    proxy.length = request.length;
  }
  const trace::Registration shown{
      .range = Range::clamped(address_of(request.address), request.length),
      .lkey = proxy.lkey,
      .rkey = proxy.rkey,
      .kind = trace::Kind::kVerbs};
  const bool on_demand = (request.access & IBV_ACCESS_ON_DEMAND) != 0;
  registration.traced = trace::active() && notifier_runs() ? std::optional(shown) : std::nullopt;
  registration.pins = cached == nullptr && !on_demand && !backing.paged;
  if (registration.traced) trace::registered(shown, registration.pins);
  const bool revocable = has_proxy && is_revocable(request) && start_revoker();
  const bool reported = registration.traced && cached == nullptr;  // the cache reports its own
  if (on_demand || (!revocable && !reported)) return;
  registration.start(shown, revocable,
                     cached != nullptr && cached->kind == PINWATCH_KIND_PINNED ? cached : nullptr);
  if (!settings().check_keys || request.iova != address_of(request.address) ||
      (request.access & IBV_ACCESS_ZERO_BASED) != 0) {
    return;
  }
  const std::lock_guard guard(state.lock);
  check_posts_of(*request.domain->context);
  registration.is_checked = true;
  state.checked.insert(registration, proxy.lkey);
}

// Under the lock.
void stop_checking(Registration& registration) {
  if (std::exchange(registration.is_checked, false)) state.checked.remove(registration);
}

// Afterwards no revocation of it is under way or still to come.
void deactivate(Registration& registration) {
  registration.stop();
  if (registration.traced) trace::deregistered(*registration.traced, registration.pins);
  const std::lock_guard guard(state.lock);
  stop_checking(registration);
  revoke_doomed();
}

struct Found {
  Registration* registration;
  bool inherited;  // a proxy of the parent's, whose registration is not ours to touch
};

Found find(const ibv_mr* region) {
  const std::lock_guard guard(state.lock);
  Registration* registration = state.registrations.first(key_of(region));
  return {registration, registration == nullptr && arena.contains(region)};
}

MemoryRequest with_changes(MemoryRequest request, int flags, const MemoryRequest& changes) {
  if ((flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0) {
    request = {request.domain, changes.address, changes.length, changes.iova, request.access};
  }
  if ((flags & IBV_REREG_MR_CHANGE_PD) != 0) request.domain = changes.domain;
  if ((flags & IBV_REREG_MR_CHANGE_ACCESS) != 0) request.access = changes.access;
  return request;
}

int refuse_input(int error) {
  errno = error;
  return IBV_REREG_MR_ERR_INPUT;
}

int pass_on(ibv_mr* own, int flags, const MemoryRequest& changes) {
  return libibverbs::rereg_mr.get()(own, flags, changes.domain, changes.address, changes.length,
                                    static_cast<int>(changes.access));
}

// For a region with no registration of its own. The library changes one that is made for the
// purpose, so that the answer is the device's. On failure the region keeps what it had.
int reregister_anew(Backing& backing, const MemoryRequest& before, int flags,
                    const MemoryRequest& changes) {
  // The memory of a revoked region is gone, so only its new memory can be registered.
  const MemoryRequest start =
      with_changes(before, flags & IBV_REREG_MR_CHANGE_TRANSLATION, changes);
  Backing fresh;
  int error = backing.lease.region != nullptr ? register_own(before, fresh.own) : -EFAULT;
  if (error != 0 && (error = register_own(start, fresh.own)) != 0) return refuse_input(-error);
  const int result = pass_on(fresh.own, flags, changes);
  if (result == 0) std::swap(backing, fresh);
  const SavedErrno saved;
  fresh.end();
  return result;
}

}  // namespace

int register_memory(const MemoryRequest& request, ibv_mr*& region) {
  const NoCancellation no_cancellation;
  const OuterCallEvicts evicts;
  const trace::Stopwatch stopwatch;
  Backing backing;
  if (const int error = back(request, backing)) return error;
  const bool has_proxy = backing.own == nullptr || is_revocable(request);
  region = backing.own;
  if (!has_proxy && !trace::active()) return 0;

  std::unique_lock guard(state.lock);
  Registration* registration = state.spare_registrations.take(arena);
  if (registration == nullptr) {
    guard.unlock();
    backing.end_lease();
    return region != nullptr ? 0 : register_own(request, region);
  }
  registration->device = request.domain->context;
  if (has_proxy) region = &registration->proxy;
  registration->IntervalNode<Registration>::key = key_of(region);
  state.registrations.insert(*registration);
  guard.unlock();
  activate(*registration, request, backing, has_proxy);
  return 0;
}

int deregister_memory(ibv_mr* region) {
  const NoCancellation no_cancellation;
  const Found found = find(region);
  if (found.inherited) return 0;
  Registration* registration = found.registration;
  if (registration == nullptr) {
    Backing own{.own = region};
    return own.end();
  }
  deactivate(*registration);
  {
    // First, since the library may give the address of its struct to another thread at once.
    const std::lock_guard guard(state.lock);
    state.registrations.remove(*registration);
  }
  const int error = registration->backing.end();
  if (error != 0) {
    activate(*registration, registration->request, registration->backing,
             region == &registration->proxy);
  }
  const std::lock_guard guard(state.lock);
  if (error != 0) {
    state.registrations.insert(*registration);
  } else {
    state.spare_registrations.give_back(registration);
  }
  return error;
}

int reregister_memory(ibv_mr* region, int flags, const MemoryRequest& changes) {
  const NoCancellation no_cancellation;
  const Found found = find(region);
  if (found.inherited) return refuse_input(EACCES);
  Registration* registration = found.registration;
  if (registration == nullptr) return pass_on(region, flags, changes);
  deactivate(*registration);
  const MemoryRequest request = with_changes(registration->request, flags, changes);
  Backing backing = registration->backing;
  const int result = backing.own != nullptr
                         ? pass_on(backing.own, flags, changes)
                         : reregister_anew(backing, registration->request, flags, changes);
  if (backing.own == nullptr && backing.lease.region == nullptr) {
    registration->traced.reset();  // it stays revoked, and the trace has seen its end
    return result;
  }
  const int error = errno;
  activate(*registration, result == 0 ? request : registration->request, backing,
           region == &registration->proxy);
  errno = error;
  return result;
}

void check_use(const ibv_pd* domain, const ibv_sge& piece) {
  const std::lock_guard guard(state.lock);
  const Registration* registration = state.checked.find(
      piece.lkey, [&](const Registration& other) { return other.request.domain == domain; });
  if (registration != nullptr) registration->check_use(Range::clamped(piece.addr, piece.length));
}

int close_domain(ibv_pd* domain) {
  const NoCancellation no_cancellation;
  notifier::settle();
  const std::lock_guard guard(state.lock);
  revoke_doomed();
  Domain* known = state.domains.first(key_of(domain));
  return known != nullptr ? close(*known) : 0;
}

// A program may close a device with its regions still registered. Nothing may use them after that.
void close_device(ibv_context* device) {
  const NoCancellation no_cancellation;
  const std::lock_guard guard(state.lock);
  while (
      Registration* registration = state.registrations.find(
          Range::everything(), [&](const Registration& other) { return other.device == device; })) {
    registration->stop();
    stop_checking(*registration);
    revoke_doomed();
    registration->backing.end_lease();
    state.registrations.remove(*registration);
    state.spare_registrations.give_back(registration);
  }
  while (Domain* domain = state.domains.find(
             Range::everything(), [&](const Domain& other) { return other.device == device; })) {
    if (close(*domain) != 0) state.domains.remove(*domain);
  }
}

}  // namespace pinwatch::preload
