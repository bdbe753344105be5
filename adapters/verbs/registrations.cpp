#include "adapters/verbs/registrations.h"

#include <pinwatch/pinwatch.h>

#include <mutex>

#include "adapters/guard.h"
#include "adapters/preload.h"
#include "adapters/verbs/backing.h"
#include "adapters/verbs/queues.h"
#include "base/handoff_stack.h"
#include "base/index.h"
#include "base/libibverbs.h"
#include "base/lock.h"
#include "notifier/notifier.h"
#include "runtime/worker.h"
#include "trace/trace.h"

namespace pinwatch::preload {
namespace {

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
  Registration* next_in_stack = nullptr;

  void all_gone() override;
};

struct State {
  // No hook takes it. It is held around a revocation, so whoever gets it knows that none is half
  // done.
  Lock<LockRank::kRegistrations> lock;
  Index<Registration> registrations;   // by the pointer that the program holds
  Index<Registration, ByKey> checked;  // by lkey
  Pool<Registration> spare_registrations{};
  HandoffStack<Registration> pending_revocation;
  std::atomic<size_t> unrevoked{0};      // revoke_pending() pairs with wait_for_revocations()
  std::atomic<bool> has_revoker{false};  // start_revoker() pairs with itself
};
PINWATCH_FORK_WIPED(State, state);

// Under the lock. A child can still read the proxies of its parent, and know them for proxies.
constinit Arena arena(Arena::InChild::kInherited);

PINWATCH_THREAD_LOCAL bool queued_a_revocation = false;

void Registration::all_gone() {
  queued_a_revocation = true;
  state.unrevoked.fetch_add(1);
  state.pending_revocation.push(*this);
  worker::wake();
}

// Under the lock. One that cannot be deregistered stays the program's to deregister.
void revoke_pending() {
  state.pending_revocation.drain([](Registration& registration) {
    const bool leased = registration.backing.own == nullptr;
    registration.backing.end();
    if (leased) fence_cache_of(registration.request.domain);
    state.unrevoked.fetch_sub(1);
  });
}

// Makes a key stop working before the call that unmapped its memory returns. A hook cannot
// deregister, so it waits for the worker. The wait has a timeout, because the worker may need a
// lock that the hook's caller holds.
void wait_for_revocations() {
  if (!std::exchange(queued_a_revocation, false) || worker::is_this_thread()) return;
  worker::wake_now();
  sys::poll_until(500 * sys::kMillisecond, [] { return state.unrevoked.load() == 0; });
}

struct Revoker final : worker::Task {
  sys::Nanos run() override {
    if (state.pending_revocation.top() == nullptr) return sys::kNever;
    const std::lock_guard guard(state.lock);
    revoke_pending();
    return sys::kNever;
  }
};

bool start_revoker() {
  static constinit Revoker revoker;
  static constinit notifier::HookCallbacks callbacks{.after_call = wait_for_revocations};
  if (state.has_revoker.load()) return true;
  if (!notifier_runs()) return false;
  notifier::hook_callbacks::add(callbacks);
  const std::lock_guard guard(state.lock);
  if (!state.has_revoker.load()) state.has_revoker.store(worker::add(revoker));
  return state.has_revoker.load();
}

void activate(Registration& registration, const MemoryRequest& request, const Backing& backing,
              bool has_proxy) {
  registration.request = request;
  registration.backing = backing;
  ibv_mr& proxy = registration.proxy;
  const pinwatch_region* cached = backing.lease.region;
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
  revoke_pending();
}

struct Found {
  Registration* registration;
  bool inherited;  // a proxy of the parent's, whose registration is not ours to touch
};

Found find(const ibv_mr* region) {
  const std::lock_guard guard(state.lock);
  Registration* registration = state.registrations.find(address_of(region));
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
    pinwatch_release(&backing.lease);
    return region != nullptr ? 0 : register_own(request, region);
  }
  registration->device = request.domain->context;
  if (has_proxy) region = &registration->proxy;
  state.registrations.insert(*registration, address_of(region));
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
    state.registrations.insert(*registration, address_of(region));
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
  notifier::wait_for_events();
  const std::lock_guard guard(state.lock);
  revoke_pending();
  return close_cache_of(domain);
}

// A program may close a device with its regions still registered. Nothing may use them after that.
void close_device(ibv_context* device) {
  const NoCancellation no_cancellation;
  const std::lock_guard guard(state.lock);
  const auto is_of_device = [&](const Registration& other) { return other.device == device; };
  while (Registration* registration = state.registrations.find_if(is_of_device)) {
    registration->stop();
    stop_checking(*registration);
    revoke_pending();
    pinwatch_release(&registration->backing.lease);
    state.registrations.remove(*registration);
    state.spare_registrations.give_back(registration);
  }
  close_caches_of(device);
}

}  // namespace pinwatch::preload
