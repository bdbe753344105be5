#include "adapters/verbs/registrations.h"

#include <pinwatch/pinwatch.h>

#include <mutex>

#include "adapters/guard.h"
#include "adapters/preload.h"
#include "adapters/sanitizer/keys.h"
#include "adapters/verbs/backing.h"
#include "adapters/verbs/domains.h"
#include "adapters/verbs/failures.h"
#include "adapters/verbs/queues.h"
#include "adapters/verbs/spares.h"
#include "base/containers/handoff_stack.h"
#include "base/containers/index.h"
#include "base/libibverbs.h"
#include "base/lock.h"
#include "cache/client.h"
#include "notifier/failed_registration.h"
#include "notifier/notifier.h"
#include "runtime/worker.h"
#include "trace/trace.h"

namespace pinwatch::preload {
namespace {

// What the program holds where the real struct is the cache's, or may be freed by a revocation.
// Providers keep more behind an ibv_mr, and find zeroes here.
struct Proxy : ibv_mr {
  std::array<uint64_t, 8> padding{};
};

struct Registration final : Proxy, Guard, IntervalNode<Registration> {
  Registration() : Proxy{} {}

  ibv_mr& proxy() { return *this; }

  std::atomic<ibv_context*> device{nullptr};  // null in a spare; relaxed
  MemoryRequest request;
  Backing backing;
  std::optional<trace::Registration> traced;
  sanitizer::Key checked;
  failures::RevokedKey revoked;
  bool pins = false;
  bool has_proxy = false;
  bool is_guarded = false;
  bool was_queued = false;  // for revocation
  Registration* next_in_stack = nullptr;
  bool was_unguarded = false;  // so it may be in the list of those
  bool is_unguarded = false;   // under the lock
  ListLink<Registration> unguarded_link;

  // For Spares.
  Registration* next_spare = nullptr;
  Registration* next_made = nullptr;
  uint32_t process = 0;

  void all_gone() override;
};

struct State {
  // No hook takes it. It is held around a revocation, so whoever gets it knows that none is half
  // done.
  Lock<LockRank::kRegistrations> lock;
  Index<Registration> without_proxy;  // by the pointer that the program holds
  std::atomic<bool> ever_without_proxy{false};
  List<Registration, &Registration::unguarded_link> unguarded;
  std::atomic<bool> has_unguarded{false};
  HandoffStack<Registration> pending_revocation;
  std::atomic<size_t> unrevoked{0};      // revoke_pending() pairs with wait_for_revocations()
  std::atomic<bool> is_revoking{false};  // said of the worker thread
  std::atomic<bool> has_revoker{false};  // start_revoker() pairs with itself
};
PINWATCH_FORK_WIPED(State, state);

PINWATCH_FORK_WIPED(Spares<Registration>, spares);

PINWATCH_THREAD_LOCAL bool queued_a_revocation = false;

// A signal handler that cleans up and exits may have interrupted one of our calls, and so the
// holder of any lock. Its deregistrations are left to the end of that call.
PINWATCH_THREAD_LOCAL bool is_in_a_call = false;
PINWATCH_THREAD_LOCAL Registration* deferred = nullptr;

class Call : OurWork {
 public:
  ~Call() {
    is_in_a_call = was_in_a_call_;
    while (!is_in_a_call && deferred != nullptr) {
      const SavedErrno saved;
      deregister_memory(&std::exchange(deferred, deferred->next_spare)->proxy());
    }
  }

 private:
  const bool was_in_a_call_ = std::exchange(is_in_a_call, true);
};

void Registration::all_gone() {
  queued_a_revocation = was_queued = true;
  state.unrevoked.fetch_add(1);
  state.pending_revocation.push(*this);
  worker::wake();
}

// Under the lock. One that cannot be deregistered stays the program's to deregister.
void revoke_pending() {
  state.pending_revocation.drain([](Registration& registration) {
    const bool leased = registration.backing.own == nullptr;
    state.is_revoking.store(worker::is_this_thread());
    failures::add(registration.revoked, registration.proxy(), registration.call_that_took_pages());
    if (registration.backing.revoke() == 0) summary::count(summary::Count::kRevokedKeys);
    if (leased) domains::fence(registration.request.domain);
    state.is_revoking.store(false);
    state.unrevoked.fetch_sub(1);
  });
}

// Makes a key stop working before the call that unmapped its memory returns. A hook cannot
// deregister, so it waits for the worker. But the hook may run under a lock of malloc's, which
// ibv_dereg_mr needs to free its struct once the key has ended. So the wait is over when the worker
// has stood at such a lock there for some time.
void wait_for_revocations() {
  if (!std::exchange(queued_a_revocation, false) || worker::is_this_thread()) return;
  worker::wake_now();
  const auto is_done = [] { return state.unrevoked.load() == 0; };
  int rounds_at_a_lock = 0;
  sys::poll_until(500 * sys::kMillisecond, [&] {
    if (sys::poll_until(sys::kMillisecond, is_done)) return true;
    const bool is_at_a_lock = state.is_revoking.load() && worker::may_wait_for_this_thread();
    rounds_at_a_lock = is_at_a_lock ? rounds_at_a_lock + 1 : 0;
    return rounds_at_a_lock == 3;
  });
}

// A registration must not fail for our sake, so the worker thread arms its guard as soon as it can.
void guard_later(Registration& registration) {
  const std::lock_guard guard(state.lock);
  registration.was_unguarded = registration.is_unguarded = true;
  state.unguarded.append(registration);
  state.has_unguarded.store(true);
  worker::wake();
}

// Under the lock. Each failure takes a while, so it ends the round. Returns whether any is left.
bool try_guards_again() {
  while (Registration* registration = state.unguarded.take_first()) {
    registration->is_unguarded = !registration->try_again();
    if (!registration->is_unguarded) continue;
    state.unguarded.append(*registration);
    return true;
  }
  return false;
}

struct Revoker final : worker::Task {
  sys::Nanos run() override {
    if (state.pending_revocation.top() == nullptr && !state.has_unguarded.load()) {
      return failures::look();
    }
    const std::lock_guard guard(state.lock);
    state.has_unguarded.store(try_guards_again());
    revoke_pending();
    return sys::now() +
           10 * sys::kMillisecond;  // for the next try of a guard, and look at failures
  }
  [[nodiscard]] bool runs_during_exit() const override { return true; }
};

bool start_revoker() {
  static constinit Revoker revoker;
  static constinit notifier::HookCallbacks callbacks{.after_call = wait_for_revocations};
  if (state.has_revoker.load()) return true;
  if (!notifier_runs() || !worker::start()) return false;
  notifier::hook_callbacks::add(callbacks);
  const std::lock_guard guard(state.lock);
  if (!state.has_revoker.load()) worker::add(revoker);
  state.has_revoker.store(true);
  return true;
}

// All that a cached registration needs, if it is neither revocable nor traced.
void fill(Registration& registration, const MemoryRequest& request, const Backing& backing) {
  registration.request = request;
  registration.backing = backing;
  ibv_mr& proxy = registration.proxy();
  const pinwatch_region* cached = backing.lease.region;
  proxy = cached != nullptr ? *static_cast<ibv_mr*>(cached->handle) : *backing.own;
  if (cached != nullptr) {
    proxy.addr = request.address;
    proxy.length = request.length;
  }
  if (backing.window.window != nullptr) proxy.rkey = backing.window.rkey;
}

void activate(Registration& registration, const MemoryRequest& request, const Backing& backing) {
  fill(registration, request, backing);
  const ibv_mr& proxy = registration.proxy();
  const pinwatch_region* cached = backing.lease.region;
  const notifier::gpu::Memory gpu =
      trace::active() ? gpu_memory_of(request) : notifier::gpu::Memory{};
  const trace::Registration shown{
      .range = Range::clamped(address_of(request.address), request.length),
      .lkey = proxy.lkey,
      .rkey = proxy.rkey,
      .kind = request.is_dmabuf ? trace::Kind::kDmaBuf : trace::Kind::kVerbs,
      .memory = gpu.kind,
      .device = gpu.device};
  const bool on_demand = (request.access & IBV_ACCESS_ON_DEMAND) != 0;
  registration.traced = trace::active() && notifier_runs() ? std::optional(shown) : std::nullopt;
  const bool holds_memory = !on_demand && request.has_address;
  registration.pins = cached == nullptr && holds_memory && !request.is_dmabuf && !backing.paged;
  const trace::Stack stack =
      registration.traced ? trace::registered(shown, registration.pins) : trace::Stack::kNone;
  const bool revocable = registration.has_proxy && is_revocable(request) && start_revoker();
  const bool reported = registration.traced && cached == nullptr;  // the cache reports its own
  registration.is_guarded = holds_memory && (revocable || reported);
  if (registration.is_guarded) {
    const bool is_armed = registration.start(
        shown, revocable,
        cached != nullptr && cached->kind == PINWATCH_KIND_PINNED ? cached : nullptr,
        !backing.paged);
    if (!is_armed && start_revoker()) guard_later(registration);
  }
  if (reported && !request.has_address) trace::count_registration();
  if (!reported || !settings().check_keys) return;
  follow_queues_of(*request.domain->context);
  constexpr unsigned kWrites =
      IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND;
  sanitizer::add_key(registration.checked,
                     {.owner = address_of(request.domain->context),
                      .shown = shown,
                      .iova = (request.access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : request.iova,
                      .peers_can_write = (request.access & kWrites) != 0,
                      .registered_at = stack,
                      .guard = registration.is_guarded ? &registration : nullptr});
}

// Afterwards no revocation of it is under way or still to come.
void deactivate(Registration& registration) {
  sanitizer::remove_key(registration.checked, sanitizer::InFlight::kError);
  if (std::exchange(registration.was_unguarded, false)) {
    const std::lock_guard guard(state.lock);
    if (std::exchange(registration.is_unguarded, false)) state.unguarded.remove(registration);
  }
  registration.stop();
  registration.is_guarded = false;
  if (const auto traced = std::exchange(registration.traced, {})) {
    trace::deregistered(*traced, registration.pins);
  }
  if (!std::exchange(registration.was_queued, false)) return;
  const std::lock_guard guard(state.lock);
  revoke_pending();
  failures::remove(registration.revoked);
}

// Before the library frees its struct, since it may give that address to another thread at once.
void withdraw(Registration& registration) {
  deactivate(registration);
  if (registration.has_proxy) return;
  const std::lock_guard guard(state.lock);
  state.without_proxy.remove(registration);
}

// A proxy of the parent's, whose registration is not ours to touch.
bool is_inherited(ibv_mr* region) {
  return Spares<Registration>::has(region) &&
         spares.is_inherited(*static_cast<Registration*>(region));
}

Registration* find(ibv_mr* region) {
  if (Spares<Registration>::has(region)) return static_cast<Registration*>(region);
  if (!state.ever_without_proxy.load()) return nullptr;
  const std::lock_guard guard(state.lock);
  return state.without_proxy.find(address_of(region));
}

Registration* take_spare(const MemoryRequest& request, bool has_proxy) {
  Registration* registration = spares.take();
  if (registration == nullptr) return nullptr;
  registration->device.store(request.domain->context, std::memory_order_relaxed);
  registration->has_proxy = has_proxy;
  return registration;
}

void give_back(Registration& registration) {
  registration.device.store(nullptr, std::memory_order_relaxed);
  spares.give_back(registration);
}

void index_by_pointer(Registration& registration, const ibv_mr* own) {
  const std::lock_guard guard(state.lock);
  state.ever_without_proxy.store(true);
  state.without_proxy.insert(registration, address_of(own));
}

// Gives the program its region. Returns false if there is no memory for our record of it.
bool hand_out(const MemoryRequest& request, const Backing& backing, ibv_mr*& region) {
  const bool has_proxy = backing.own == nullptr || is_revocable(request);
  region = backing.own;
  if (!has_proxy && !trace::active()) return true;
  Registration* registration = take_spare(request, has_proxy);
  if (registration == nullptr) return false;
  if (has_proxy) {
    // The worker thread may deregister after the program has closed libibverbs and the provider.
    for (const link_map* object : {object_of(libibverbs::dereg_mr.get()),
                                   object_of(request.domain->context->ops.req_notify_cq)}) {
      if (object != nullptr) keep_loaded(*object);
    }
    region = &registration->proxy();
  } else {
    index_by_pointer(*registration, region);
  }
  activate(*registration, request, backing);
  return true;
}

MemoryRequest with_changes(MemoryRequest request, int flags, const MemoryRequest& changes) {
  if ((flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0) {
    request = {request.domain, changes.address, changes.length, changes.iova, request.access};
  }
  if ((flags & IBV_REREG_MR_CHANGE_PD) != 0) request.domain = changes.domain;
  if ((flags & IBV_REREG_MR_CHANGE_ACCESS) != 0) request.access = changes.access;
  return request;
}

int reported(const MemoryRequest& request, int error) {
  if (!trace::active()) return error;
  const iovec buffer{request.address, request.length};
  const int keys = libibverbs::attributes_of(request.domain->context).orig_attr.max_mr;
  notifier::report({request.is_dmabuf ? trace::Kind::kDmaBuf : trace::Kind::kVerbs, error,
                    (request.access & IBV_ACCESS_LOCAL_WRITE) != 0, static_cast<uint64_t>(keys)},
                   {&buffer, 1});
  return error;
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

[[gnu::flatten]] ibv_mr* register_from_cache(const MemoryRequest& request) {
  Backing backing;
  if (trace::active() || !back_by_a_hit(request, backing)) return nullptr;
  Registration* registration = take_spare(request, true);
  if (registration == nullptr) {
    backing.end();
    return nullptr;
  }
  fill(*registration, request, backing);
  return &registration->proxy();
}

[[gnu::flatten]] bool deregister_to_cache(ibv_mr* region) {
  if (!Spares<Registration>::has(region)) return false;
  auto& registration = static_cast<Registration&>(*region);
  if (spares.is_inherited(registration) || registration.is_guarded || registration.traced ||
      registration.backing.own != nullptr || registration.backing.window.window != nullptr) {
    return false;
  }
  cache::release_exclusive(registration.backing.lease);
  give_back(registration);
  return true;
}

int register_memory(const MemoryRequest& request, ibv_mr*& region) {
  const Call call;
  const OuterCallEvicts evicts;
  const trace::Stopwatch stopwatch;
  Backing backing;
  if (const int error = back(request, backing)) return reported(request, error);
  if (!hand_out(request, backing, region)) {
    backing.end_lease();
    return region != nullptr ? 0 : register_own(request, region);
  }
  if (backing.own != nullptr) count_as_uncached(request, false);
  return 0;
}

int register_with(const MemoryRequest& request, FunctionRef<ibv_mr*()> make, ibv_mr*& region) {
  const NoCancellation no_cancellation;
  const trace::Stopwatch stopwatch;
  errno = 0;
  summary::note(summary::Adapter::kVerbs, "calls other than ibv_reg_mr are never cached");
  const Backing backing{.own = until_it_is_registered(
                            make, Range::clamped(address_of(request.address), request.length))};
  if (backing.own == nullptr) return reported(request, errno > 0 ? -errno : -EIO);
  hand_out(request, backing, region);
  count_as_uncached(request, true);
  return 0;
}

int deregister_memory(ibv_mr* region) {
  if (is_inherited(region)) return 0;
  if (is_in_a_call && Spares<Registration>::has(region)) {
    auto* const later = static_cast<Registration*>(region);
    later->next_spare = std::exchange(deferred, later);
    return 0;
  }
  Registration* const registration = find(region);
  const Call call;
  if (registration == nullptr) return -libibverbs::dereg_mr.get()(region);
  const bool has_its_pages = registration->valid();
  withdraw(*registration);  // until then the worker thread may change the rest of it
  if (has_its_pages && registration->backing.own != nullptr &&
      registration->is_of_private_pages()) {
    expect_again(registration->request);
  }
  const int error = registration->backing.end();
  if (error == 0) {
    give_back(*registration);
  } else {
    activate(*registration, registration->request, registration->backing);
    if (!registration->has_proxy) index_by_pointer(*registration, region);
  }
  return error;
}

void unimport_memory(ibv_mr* region) {
  const NoCancellation no_cancellation;
  if (is_inherited(region)) return;
  Registration* const registration = find(region);
  if (registration == nullptr) return libibverbs::unimport_mr.get()(region);
  withdraw(*registration);
  registration->backing.unimport(registration->request.domain);
  give_back(*registration);
}

int reregister_memory(ibv_mr* region, int flags, const MemoryRequest& changes) {
  const OurWork work;
  if (is_inherited(region)) return refuse_input(EACCES);
  Registration* const registration = find(region);
  if (registration == nullptr) return pass_on(region, flags, changes);
  deactivate(*registration);
  const MemoryRequest request = with_changes(registration->request, flags, changes);
  Backing backing = registration->backing;
  const int result = backing.own != nullptr
                         ? pass_on(backing.own, flags, changes)
                         : reregister_anew(backing, registration->request, flags, changes);
  if (backing.own == nullptr && backing.lease.region == nullptr) return result;  // it stays revoked
  const SavedErrno saved;
  activate(*registration, result == 0 ? request : registration->request, backing);
  return result;
}

bool has_interrupted_a_call() { return is_in_a_call; }

int close_domain(ibv_pd* domain) {
  const NoCancellation no_cancellation;
  notifier::wait_for_events();
  const std::lock_guard guard(state.lock);
  revoke_pending();
  return domains::close(domain);
}

// A program may close a device with its regions still registered, which ends them.
void close_device(ibv_context* device) {
  const NoCancellation no_cancellation;
  spares.for_each([&](Registration& registration) {
    if (registration.device.load(std::memory_order_relaxed) != device) return;
    sanitizer::remove_key(registration.checked, sanitizer::InFlight::kAllowed);
    withdraw(registration);
    registration.backing.end_lease();
    give_back(registration);
  });
  const std::lock_guard guard(state.lock);
  domains::close_all_of(device);
  failures::forget_all_of(*device);
}

}  // namespace pinwatch::preload
